"""The latest events, in one bounded ring that every reader follows at its own pace."""

import itertools
import threading
import time
from collections import deque

from mtplxd.schema.events import Event, RoundRecord, RoundsEvent
from mtplxd.telemetry.figures import RawRound

CAPACITY = 2048


class Feed:
    """Writing never waits for a reader. A reader that falls behind misses the oldest events."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ring: deque[RawRound | Event] = deque(maxlen=CAPACITY)
        self.position = 0

    def append(self, item: RawRound | Event) -> None:
        with self._lock:
            self._ring.append(item)
            self.position += 1

    def read(self, position: int) -> tuple[list[Event], int]:
        """The events after `position`, with runs of rounds batched, and the next position."""
        with self._lock:
            newest_first = list(itertools.islice(reversed(self._ring), self.position - position))
            position = self.position
        events: list[Event] = []
        for item in reversed(newest_first):
            if not isinstance(item, RawRound):
                events.append(item)
            elif events and isinstance(events[-1], RoundsEvent):
                events[-1].rounds.append(RoundRecord(**item._asdict()))
            else:
                events.append(RoundsEvent(time=time.time(), rounds=[RoundRecord(**item._asdict())]))
        return events, position
