"""One memory budget for the weights and caches of all engines in a process.

Each engine has a reservation, which only its own thread changes. Nothing here blocks: an engine
that is refused asks again when it is woken. The oldest request goes first, and while it waits, no
engine starts a newer one. So busy engines become idle, and can be unloaded for it.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from time import monotonic

# The place in line of a reply that has begun, and cannot go on without more memory.
STALLED = -inf


class MemoryBudget:
    """The bytes that all engines may hold together."""

    def __init__(self, total: int | None = None) -> None:
        self.total = total or 0  # unless it is given, the first engine to run sets it
        self.lock = threading.Lock()
        self.reservations: list[Reservation] = []


class Reservation:
    """One engine's part of the budget. All sizes are in bytes, and include the weights."""

    def __init__(self, budget: MemoryBudget, wake: Callable[[], None]) -> None:
        self.budget = budget
        self.held = 0  # what the engine may use
        self.wanted = 0  # what it has asked for and not got
        self.needed = 0  # the part of `held` that it cannot give back
        self._since = inf  # when its oldest request that has not started arrived
        self._busy = False
        self._used_at = 0.0
        self._wake = wake
        with budget.lock:
            budget.reservations.append(self)

    def ask(self, nbytes: int, since: float) -> bool:
        """Reserve `nbytes` in all, or else wait in line with a request that arrived at `since`."""
        with self._changing():
            self.wanted, self._since = nbytes, since
            is_next = all(since <= other._since for other in self._others() if other.wanted)
            if not (is_next and self._fits()):
                return False
            self.held, self.needed = max(self.held, nbytes), nbytes
            self.wanted, self._since, self._busy = 0, inf, True
            return True

    def withdraw(self, since: float = inf) -> None:
        """Ask for nothing. A request that is on its way keeps its place in line, at `since`."""
        if self.wanted or self._since != since:
            with self._changing():
                self.wanted, self._since = 0, since

    def settle(self, needed: int, most: int, *, busy: bool) -> None:
        """Hold what is needed, and an equal part of what no engine needs."""
        with self._changing():
            if busy or self._busy:
                self._used_at = monotonic()
            self.needed, self._busy = needed, busy
            others = [other for other in self._others() if other.held or other.wanted]
            if self in self._evictions()[1]:
                most = self.held  # Its prefix cache is to be saved, and then all of it goes.
            elif others:
                free = self.budget.total - sum(other.held for other in others)
                most = min(most, free, needed + self._spare())
            self.held = max(needed, most)

    def must_unload(self) -> bool:
        with self.budget.lock:
            return self in self._evictions()[1]

    def breaks_deadlock(self) -> bool:
        """Detect a memory deadlock between models. True for only one, which then ends a reply."""
        with self._changing():
            holders = [each for each in self.budget.reservations if each.held]
            if all(s._since == STALLED and s.held == s.needed and not s._fits() for s in holders):
                self.wanted, self._since = 0, inf
                return True
            return False

    def release(self) -> None:
        """Give all back, once the model has been unloaded."""
        with self._changing():
            self.held, self.needed, self._busy = 0, 0, False

    def close(self) -> None:
        with self._changing():
            self.held = self.wanted = 0
            self.budget.reservations = self._others()

    def _others(self) -> list["Reservation"]:
        return [each for each in self.budget.reservations if each is not self]

    def _fits(self) -> bool:
        """A model that is larger than the budget may still run alone."""
        taken = sum(other.held for other in self._others())
        return not taken or taken + self.wanted <= self.budget.total

    def _evictions(self) -> tuple[int, list["Reservation"]]:
        """The bytes that the first engine in line lacks, and the idle engines to unload for it.

        Nothing is given up while that would not be enough, except for a reply that has stalled.
        """
        waiting = [each for each in self.budget.reservations if each.wanted]
        if not waiting:
            return 0, []
        first = min(waiting, key=lambda each: each._since)
        staying = [each for each in first._others() if each.held]
        idle = [each for each in staying if not each._busy and each._since > first._since]
        idle.sort(key=lambda each: (each._since < inf, each._used_at))
        evicted: list[Reservation] = []
        while staying and first.wanted + sum(s.needed for s in staying) > self.budget.total:
            if idle:
                evicted.append(idle.pop(0))
                staying.remove(evicted[-1])
            elif first._since == STALLED:
                break
            else:
                return 0, []
        return max(first.wanted - first.needed, 0), evicted

    def _spare(self) -> int:
        lacking, evicted = self._evictions()
        staying = [each for each in self.budget.reservations if each.needed and each not in evicted]
        spare = self.budget.total - lacking - sum(each.needed for each in staying)
        return max(spare, 0) // max(len(staying), 1)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Wake the other engines, if there is news for them."""
        with self.budget.lock:
            before = self.held, self.wanted, self.needed, self._since, self._busy
            yield
            if before != (self.held, self.wanted, self.needed, self._since, self._busy):
                for other in self._others():
                    other._wake()
