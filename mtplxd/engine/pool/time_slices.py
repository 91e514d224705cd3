"""Time slices: engines that are busy at once alternate on the device, and get equal time.

Side by side, each would time the other's passes with its own, and learn wrong costs for its drafts.
"""

import threading
from collections.abc import Callable
from time import perf_counter

_SLICE_SECONDS = 0.05  # how far one may get ahead of another
_LOOK_SECONDS = 0.25


class DeviceQueue:
    """The engine that has the device, and those that wait for it."""

    def __init__(self) -> None:
        self.freed = threading.Condition()
        self.holder: TimeSlice | None = None
        self.waiting: list[TimeSlice] = []
        self.clock = 0.0  # the latest holder's `used`


class TimeSlice:
    """One engine's claim on the device. Only that engine's thread calls its methods."""

    def __init__(self, device: DeviceQueue) -> None:
        self.device = device
        self.used = 0.0  # seconds
        self._since = self._last_step = 0.0

    def acquire(self, give_up: Callable[[], bool]) -> bool:
        """Wait until this engine has the device. Returns False if `give_up` ended the wait."""
        device = self.device
        if device.holder is not self:
            with device.freed:
                self.used = max(self.used, device.clock - _SLICE_SECONDS)  # Idleness earns nothing.
                device.waiting.append(self)
                while not (self._is_next() or give_up()):
                    device.freed.wait(_LOOK_SECONDS)
                if self._is_next():
                    device.holder = self
                device.waiting.remove(self)
        self._since = perf_counter()
        return device.holder is self

    def is_ending(self) -> bool:
        """Whether the coming step must be the last of this slice."""
        ahead = self.used + self._last_step - _SLICE_SECONDS
        return any(other.used < ahead for other in list(self.device.waiting))

    def count_step(self) -> None:
        self._last_step = perf_counter() - self._since
        self.device.clock = self.used = self.used + self._last_step

    def release(self) -> None:
        if self.device.holder is self:
            with self.device.freed:
                self.device.holder = None
                self.device.freed.notify_all()

    def _is_next(self) -> bool:
        device = self.device
        return device.holder is None and self is min(device.waiting, key=lambda each: each.used)
