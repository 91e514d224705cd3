"""One memory budget for the weights and caches of all engines in a process.

Each engine has a share, which only its own thread changes. Nothing here blocks: an engine that is
refused asks again when it is woken. The oldest request goes first, and while it waits, no engine
starts a newer one. So busy engines become idle, and can make room for it.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from time import monotonic

# The place in line of a reply that has begun, and cannot go on without more memory.
STALLED = -inf


class Budget:
    def __init__(self, total: int | None = None) -> None:
        self.total = total or 0  # unless it is given, the first engine to run sets it
        self.lock = threading.Lock()
        self.shares: list[Share] = []


class Share:
    """All sizes are in bytes, and include the weights."""

    def __init__(self, budget: Budget, wake: Callable[[], None]) -> None:
        self.budget = budget
        self.held = 0  # what the engine may use
        self.wanted = 0  # what it has asked for and not got
        self.needed = 0  # the part of `held` that it cannot give back
        self._since = inf  # when its oldest request that has not started arrived
        self._busy = False
        self._used_at = 0.0
        self._wake = wake
        with budget.lock:
            budget.shares.append(self)

    def ask(self, nbytes: int, since: float) -> bool:
        """Take this much in all, or else wait in line for it."""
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
            if self in self._room_to_make()[1]:
                most = self.held  # Its prefix cache is to be saved, and then all of it goes.
            elif others:
                free = self.budget.total - sum(other.held for other in others)
                most = min(most, free, needed + self._spare())
            self.held = max(needed, most)

    def must_leave(self) -> bool:
        with self.budget.lock:
            return self in self._room_to_make()[1]

    def gives_up(self) -> bool:
        """Whether every engine waits for another's memory. Only one of them is told so."""
        with self._changing():
            holders = [share for share in self.budget.shares if share.held]
            if all(s._since == STALLED and s.held == s.needed and not s._fits() for s in holders):
                self.wanted, self._since = 0, inf
                return True
            return False

    def leave(self) -> None:
        """The model is no longer in memory."""
        with self._changing():
            self.held, self.needed, self._busy = 0, 0, False

    def close(self) -> None:
        with self._changing():
            self.held = self.wanted = 0
            self.budget.shares = self._others()

    def _others(self) -> list["Share"]:
        return [share for share in self.budget.shares if share is not self]

    def _fits(self) -> bool:
        """A model that is larger than the budget may still run alone."""
        taken = sum(other.held for other in self._others())
        return not taken or taken + self.wanted <= self.budget.total

    def _room_to_make(self) -> tuple[int, list["Share"]]:
        """What the first in line lacks, and the idle engines that must unload for it.

        Nothing is given up while that would not be enough, except for a reply that has stalled.
        """
        waiting = [share for share in self.budget.shares if share.wanted]
        if not waiting:
            return 0, []
        first = min(waiting, key=lambda share: share._since)
        staying = [share for share in first._others() if share.held]
        idle = [share for share in staying if not share._busy and share._since > first._since]
        idle.sort(key=lambda share: (share._since < inf, share._used_at))
        leaving: list[Share] = []
        while staying and first.wanted + sum(s.needed for s in staying) > self.budget.total:
            if idle:
                leaving.append(idle.pop(0))
                staying.remove(leaving[-1])
            elif first._since == STALLED:
                break
            else:
                return 0, []
        return max(first.wanted - first.needed, 0), leaving

    def _spare(self) -> int:
        lacking, leaving = self._room_to_make()
        staying = [share for share in self.budget.shares if share.needed and share not in leaving]
        spare = self.budget.total - lacking - sum(share.needed for share in staying)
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
