"""What a step costs, for batches of about one size and length of context.

Heat, load and a growing context slow all work alike. So a timing says what its work costs only
beside other work in the steps around it, and corrects the first guess by that ratio.
"""

from collections import deque
from collections.abc import Mapping
from math import sqrt
from statistics import median
from typing import NamedTuple

import numpy as np

from mtplxd.controller.defaults import Start

WIDTHS = (1, 2, 3, 5, 7, 11, 15, 31, 63)  # the numbers of n-gram drafts whose costs are kept
MEMORY = 5000  # steps, after which a timing is forgotten
FEW, PLENTY = 3, 64  # timings: the least that count, and the most that are kept
NOISE = 0.15  # of one timing
_JUMP = 1.6  # When steps slow down or speed up this much, all timings are forgotten.
_NEAR = 6  # steps on each side


class Work(NamedTuple):
    """What a step does beyond plain decoding: a depth for all, or n-gram drafts in total."""

    depth: int = 0
    ngram_drafts: int = 0


PLAIN = Work()


class _Timing(NamedTuple):
    """One step's seconds, as a multiple of the first guess at them."""

    work: Work
    ratio: float
    situation: object  # Only timings in the same one are compared.


class Costs:
    """The seconds of each work, measured against the `usual` work. Any thread may read them."""

    def __init__(self, start: Start, depth: int) -> None:
        self._start, self._unit, self._step = start, start.plain_seconds, 0
        self._mean_level = 0.0  # of the usual work
        self._timings: dict[Work, deque[tuple[int, float]]] = {}  # a step, and its correction
        self.usual = Work(depth)
        self._measured, self._guesses = {self.usual: 1.0}, dict[Work, float]()
        self.recent: deque[_Timing] = deque(maxlen=2 * _NEAR + 1)

    def seconds(self, work: Work, sequences: int) -> float:
        """No work is cheaper than plain decoding."""
        guess, correction = self._start.cost, self._correction
        own = guess(*work, sequences) * correction(work)
        return self._unit * max(own, guess(0, 0, sequences) * correction(PLAIN))

    def rounds(self, max_depth: int, sequences: int) -> list[float]:
        """The seconds at each depth. Costs can fall with depth, but a small fall is noise."""
        found = [self.seconds(Work(depth), sequences) for depth in range(max_depth + 1)]
        for depth in range(2, max_depth + 1):
            less, more = sorted((depth - 1, depth), key=lambda each: self.timings(Work(each)))
            if 1 < found[depth - 1] / found[depth] < 1 + 3 * self.doubt(Work(less)):
                found[less] = found[more]
        return found

    def timings(self, work: Work) -> int:
        return PLENTY if work == self.usual else len(self._timings.get(_kept(work), ()))

    def is_measured(self, work: Work) -> bool:
        return len(self._timings.get(work, ())) >= FEW

    def can_compare(self) -> bool:
        """Whether steps of the usual kind, with known costs, have just run."""
        known = [each.work for each in self.recent if each.work in self._measured]
        return sum(bool(work.depth) == bool(self.usual.depth) for work in known) >= FEW

    def doubt(self, work: Work) -> float:
        """The likely error of a cost, as a share."""
        return NOISE / sqrt(max(1, self.timings(work)))

    def observe(self, work: Work, seconds: float, sequences: int, situation: object) -> None:
        recent, self._step = self.recent, self._step + 1
        recent.append(_Timing(_kept(work), seconds / self._start.cost(*work, sequences), situation))
        self._unit = self._level([*recent][-_NEAR:])
        if len(recent) > _NEAR and (middle := recent[-1 - _NEAR]).work != self.usual:
            near = [t for t in recent if t.work != middle.work and t.situation == middle.situation]
            # Two guesses would correct each other. N-gram drafts may have nothing else beside them.
            if near := [t for t in near if t.work in self._measured or middle.work.ngram_drafts]:
                self._add(middle.work, middle.ratio / self._level(near))
        if len(usual := [each for each in recent if each.work == self.usual]) >= FEW:
            level = self._level(usual)
            if not 1 / _JUMP < level / (self._mean_level or level) < _JUMP:
                self._timings, self._mean_level = {}, 0  # Perhaps no other work has changed.
            self._mean_level += (level - self._mean_level) / (PLENTY if self._mean_level else 1)
        for timings in self._timings.values():
            if timings and timings[0][0] < self._step - MEMORY:
                timings.popleft()

    def settle(self, depth: int) -> None:
        """Make another depth the usual work. The former is known as well as their ratio was."""
        former, timings = self.usual, self.timings(Work(depth))
        self._measured = {**self._measured, Work(depth): self._correction(Work(depth))}
        self._timings[former], self.usual = deque(maxlen=PLENTY), Work(depth)
        self._add(former, self._correction(former), timings)

    def seed(self, seconds: Mapping[Work, float], sequences: int, timings: int = 2 * FEW) -> None:
        """Begin with costs that were measured earlier."""
        if seconds:  # The usual work may not be among them.
            self._unit = median(
                each / self._start.cost(*w, sequences) for w, each in seconds.items()
            )
        for work, each in seconds.items():
            self._add(work, each / self._start.cost(*work, sequences) / self._unit, timings)

    def _add(self, work: Work, correction: float, times: int = 1) -> None:
        timings = self._timings.setdefault(work, deque(maxlen=PLENTY))
        timings.extend([(self._step, correction)] * times)
        if len(timings) >= FEW or not times:
            self._measured = {
                **self._measured,
                work: median([each for _, each in timings] or [correction]),
            }
            self._guesses = {}

    def _level(self, timings: list[_Timing]) -> float:
        return median(each.ratio / self._correction(each.work) for each in timings)

    def _correction(self, work: Work) -> float:
        """Work that is not measured is corrected as its neighbours of the same kind are."""
        measured, guesses = self._measured, self._guesses
        if work in measured:
            return measured[work]
        if work not in guesses:
            kind = int(work.ngram_drafts > 0)
            known = sorted((w[kind], each) for w, each in measured.items() if not w[1 - kind])
            known = known or [(0, median(measured.values()))]
            sizes, corrections = zip(*known, strict=True)
            guesses[work] = float(np.interp(work[kind], sizes, corrections))
        return guesses[work]


def _kept(work: Work) -> Work:
    drafts = work.ngram_drafts
    return Work(0, min(WIDTHS, key=lambda width: abs(width - drafts))) if drafts else work
