"""What a step costs on this machine: an extended Kalman filter over the logs of a few prices.

    seconds = target[rows] + passes of the drafter + their further rows + further sequences

The target has a price for each number of rows, since it has cliffs and dips. Most error is shared:
heat, load and a growing context slow all work alike. So one timing moves every price, and only
different work, timed close together, changes their ratios. The filter also knows how doubtful each
ratio is, which tells what to probe.

A block drafter makes all its drafts in one pass, with one more block for each further sequence.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import lru_cache
from itertools import groupby
from math import log, sqrt
from operator import itemgetter
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtplxd.controller.copying import COPY_WIDTHS

# Variances of log seconds: 0.1**2 is an error of about 10%.
TIMING_NOISE = 0.1**2
SHARED_DRIFT, OWN_DRIFT = 0.03**2, 0.0015**2  # in each step
UNKNOWN_LEVEL, NEW_REQUEST = 3.0**2, 0.1**2  # shared
GUESSED, MEASURED, NEW_BAND = 0.35**2, 0.12**2, 0.08**2  # of ratios

SHORTEST, LONGEST = 1e-6, 1e3  # seconds; outside these, the clock is at fault
OUTLIER_SIGMAS = 2.5
RUN = 5  # timings that are taken in together; those of the same work by their median
SHORT_CONTEXT = 2048  # each doubling beyond this has a curve of its own

# The numbers of rows that have a price, with some just past a tile of eight. Others lie on the
# line through their neighbours.
ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 25, 32, 33, 48, 64, 128)
PASS, DRAFT_ROW, SEQUENCE = range(len(ROWS), len(ROWS) + 3)
# An error in the price of a row shows in every count above one, more so in the high ones.
_REACH = np.array([*(((rows - 1) / 2) ** 0.25 for rows in ROWS), 1, 1, 1])
# The small prices are known less well, as shares of themselves.
_OWN_DOUBT = np.array([0.25] * len(ROWS) + [1, 4, 4])


class Work(NamedTuple):
    """What one step does, apart from prefill."""

    sequences: int
    rows: int  # of the target's pass
    passes: int = 0  # the most drafts that the drafter makes for one sequence
    draft_rows: int = 0  # and for all

    @classmethod
    def at_depth(cls, depth: int, sequences: int = 1) -> "Work":
        return cls(sequences, sequences * (depth + 1), depth, sequences * depth)


def _drafting(sequences: int, passes: int, draft_rows: int, in_blocks: bool) -> tuple[int, int]:
    """How often the drafter runs, and the further rows, or blocks, that share those runs."""
    return (1, sequences - 1) if in_blocks and passes else (passes, draft_rows - passes)


@lru_cache(maxsize=4096)
def _amounts(work: Work, in_blocks: bool) -> NDArray[np.float64]:
    """How often some work pays each price."""
    amounts = np.zeros(SEQUENCE + 1)
    above = min(max(bisect_left(ROWS, work.rows), 1), len(ROWS) - 1)
    share = (work.rows - ROWS[above - 1]) / (ROWS[above] - ROWS[above - 1])
    amounts[above - 1 : above + 1] = (1 - share, share) if share <= 1 else (0, work.rows / ROWS[-1])
    amounts[PASS:SEQUENCE] = _drafting(work.sequences, work.passes, work.draft_rows, in_blocks)
    amounts[SEQUENCE] = work.sequences - 1
    return amounts


class Curve:
    """The cost of any work, for batches of about one size and length of context."""

    def __init__(self, rounds: Sequence[float], doubt: float, in_blocks: bool = False) -> None:
        """`rounds` are a lone request's seconds at each depth from 0, then at each COPY_WIDTH."""
        self._target: list[float] = []  # by rows, as far as has been asked for
        self.in_blocks = in_blocks
        self._set_prices(_prices_of(rounds, in_blocks))
        self._covariance = np.zeros((len(self._prices),) * 2)
        self._shared = 0.0  # still to be added to every entry of it
        self.last_timed = self._last_updated = Work(1, 1)
        self._timings: list[tuple[Work, float]] = []
        self._is_unsure = True  # so that the next timing is taken in at once
        self.forget(doubt)

    def seconds(self, sequences: int, rows: int, passes: int = 0, draft_rows: int = 0) -> float:
        target, (each_pass, each_row, each_sequence) = self._target, self._others
        if rows >= len(target):
            counts = range(len(target), rows + 1)
            target = target + [_on_line(self._listed, count) for count in counts]
            self._target = target
        runs, further = _drafting(sequences, passes, draft_rows, self.in_blocks)
        return (
            target[rows] + runs * each_pass + further * each_row + (sequences - 1) * each_sequence
        )

    def rounds(self, max_depth: int) -> list[float]:
        """As the constructor takes them."""
        head = [self.seconds(*Work.at_depth(depth)) for depth in range(max_depth + 1)]
        return head + [self.seconds(1, width + 1) for width in COPY_WIDTHS]

    def doubt(self, work: Work, other: Work) -> float:
        """The standard deviation of the log of the ratio between two costs."""
        difference = self._shares(work) - self._shares(other)
        return sqrt(max(0.0, float(difference @ self._covariance @ difference)))

    def observe(self, work: Work, seconds: float) -> None:
        self.last_timed = work
        self._timings.append((work, seconds))
        # Several updates at once find the processor's caches warm.
        if len(self._timings) == RUN or self._is_unsure:
            timings, self._timings = self._timings, []
            for same, run in groupby(timings, key=itemgetter(0)):
                self._update(same, [seconds for _, seconds in run])
            self._is_unsure = self._variance(work) > TIMING_NOISE

    def forget(self, doubt: float) -> None:
        """Allow that the prices are at any level, and that their ratios are off by `doubt`."""
        self.loosen(UNKNOWN_LEVEL)
        self._covariance += doubt * (np.outer(_REACH, _REACH) + np.diag(_OWN_DOUBT))

    def loosen(self, shared: float, own: float = 0.0) -> None:
        """Allow that all prices have moved together, and each by itself."""
        self._shared += shared
        self._is_unsure = self._shared > TIMING_NOISE
        if own:
            self._covariance.flat[:: len(self._prices) + 1] += own

    def _set_prices(self, prices: NDArray[np.float64]) -> None:
        self._prices, self._listed = prices, prices.tolist()
        self._target = [0.0, *self._listed[:9]]
        self._others: list[float] = self._listed[PASS:]

    def _shares(self, work: Work) -> NDArray[np.float64]:
        """Each price's share of some work's cost, which is also the slope between their logs."""
        costs: NDArray[np.float64] = _amounts(work, self.in_blocks) * self._prices
        return costs / self.seconds(*work)

    def _variance(self, work: Work) -> float:
        shares = self._shares(work)
        return float(shares @ self._covariance @ shares) + self._shared

    def _update(self, work: Work, run: list[float]) -> None:
        self.loosen(len(run) * SHARED_DRIFT, len(run) * OWN_DRIFT)
        expected, shares = self.seconds(*work), self._shares(work)
        error, noise = log(median(run) / expected), TIMING_NOISE / len(run)
        # The variance under which this error would be no outlier.
        needed = (error / OUTLIER_SIGMAS) ** 2
        # A stall makes a few steps slow. It never makes one fast, nor a whole run slow.
        lasting = len(run) == RUN and log(min(run) / expected) > error / 2
        if (error < 0 or lasting) and needed > 2 * (self._variance(work) + noise):
            self.loosen(error**2, min(error**2 / 100, NEW_BAND))
            if work != self._last_updated:  # it came with a switch, so it may be this work's alone
                rows = np.where(np.arange(len(shares)) < PASS, shares, 0)
                self._covariance += error**2 * np.diag(rows / rows.max())
        covariance = self._covariance + self._shared
        column = covariance @ shares
        gains = column / max(float(column @ shares) + noise, needed)
        prices = self._prices * np.exp(gains * error)
        # Half of a step's rows cannot cost more than all of it. Nearer counts can, by tiles.
        fewer = prices[: bisect_right(ROWS, max(1, work.rows // 2))]
        fewer.clip(None, _amounts(work, self.in_blocks) @ prices, out=fewer)
        self._set_prices(prices.clip(SHORTEST * 1e-6, LONGEST * 1e3))
        self._covariance, self._shared = covariance - np.outer(gains, column), 0.0
        self._last_updated = work


def _on_line(prices: Sequence[float], rows: int) -> float:
    if rows > ROWS[-1]:
        return prices[len(ROWS) - 1] * rows / ROWS[-1]
    above = bisect_left(ROWS, rows)
    share = (rows - ROWS[above - 1]) / (ROWS[above] - ROWS[above - 1])
    return prices[above - 1] + share * (prices[above] - prices[above - 1])


def _prices_of(rounds: Sequence[float], in_blocks: bool) -> NDArray[np.float64]:
    """A head's round differs from a copy of its width by the drafter's passes."""
    head, copies = rounds[: -len(COPY_WIDTHS)], rounds[-len(COPY_WIDTHS) :]
    runs = [_drafting(1, depth, depth, in_blocks)[0] for depth in range(len(head))]
    plain, drafted = head[0], list(enumerate(head))[1:]
    target = dict(zip((width + 1 for width in COPY_WIDTHS), copies, strict=True))
    passes = [(cost - target[d + 1]) / runs[d] for d, cost in drafted if d + 1 in target]
    most = min((cost / runs[depth] / 2 for depth, cost in drafted), default=plain)
    each_pass = min(max(median(passes or [0]), plain / 200), most)
    target |= {depth + 1: cost - runs[depth] * each_pass for depth, cost in enumerate(head)}
    counts = sorted(target)
    each_row = max(target[counts[-1]] - plain, plain / 10) / (counts[-1] - 1)
    target[ROWS[-1]] = target[counts[-1]] + each_row * (ROWS[-1] - counts[-1])
    known = np.interp(ROWS, sorted(target), [target[rows] for rows in sorted(target)])
    further = min(1.0, (len(head) if in_blocks else 1) * each_row / plain)
    return np.array([*known, each_pass, each_pass * further, plain / 30])


class Costs:
    """A curve for each band of batch size and context, so that no band spoils another's.

    A new band starts from the nearest.
    """

    def __init__(self, rounds: Sequence[float], *, measured: bool, in_blocks: bool) -> None:
        self.fixed = Curve(rounds, 0.0, in_blocks)  # for when costs are not to be learned
        self._initial = Curve(rounds, MEASURED if measured else GUESSED, in_blocks)
        self._bands: dict[tuple[int, int], Curve] = {}
        self._used: set[tuple[int, int]] = set()

    def at(self, size: int, context_tokens: int) -> Curve:
        """`size` is from `size_band`."""
        band = (size, context_band(context_tokens))
        if band not in self._bands:
            curve = deepcopy(self.nearest(size, context_tokens))
            curve.forget(NEW_BAND * min((_distance(band, each) for each in self._bands), default=0))
            self._bands = {**self._bands, band: curve}  # another thread may be reading the old
        return self._bands[band]

    def nearest(self, size: int, context_tokens: int) -> Curve:
        bands, band = self._bands, (size, context_band(context_tokens))
        return bands[min(bands, key=lambda each: _distance(band, each))] if bands else self._initial

    def observe(self, work: Work, seconds: float | None, size: int, context_tokens: int) -> bool:
        """Says whether the time counted. A shape's first does not: it may have compiled kernels."""
        shape = work.rows, min(work.passes, 1)
        first_use = shape not in self._used
        self._used.add(shape)
        if first_use or seconds is None or not SHORTEST < seconds < LONGEST:
            return False
        self.at(size, context_tokens).observe(work, seconds)
        return True

    def export(self, max_depth: int) -> dict[int, list[float]]:
        """A lone request's rounds, by band of context. Batches are soon learned from those."""
        bands = self._bands.items()
        return {context: curve.rounds(max_depth) for (size, context), curve in bands if not size}

    def restore(self, bands: Mapping[int, Sequence[float]]) -> None:
        self._bands = {
            (0, context): Curve(rounds, MEASURED, self.fixed.in_blocks)
            for context, rounds in bands.items()
        }


def at_depths(rounds: Sequence[float], max_depth: int) -> list[float]:
    """The cost of each depth from 0 to this, with those beyond `rounds` on a line."""
    last = len(rounds) - 1
    step = max(rounds[0] / 50, (rounds[last] - rounds[0]) / last) if last else rounds[0] / 5
    return [rounds[min(d, last)] + step * max(0, d - last) for d in range(max_depth + 1)]


def size_band(sequences: int, masked: bool = False) -> int:
    """Even for 1, 2, 3 to 4, 5 to 8 sequences and so on, and odd for the same under a grammar."""
    return 2 * (sequences - 1).bit_length() + masked


def context_band(context_tokens: int) -> int:
    return (context_tokens // SHORT_CONTEXT).bit_length()


def _distance(band: tuple[int, int], other: tuple[int, int]) -> int:
    # The price of rows is less sure in another size of batch than at another length.
    return 2 * abs(band[0] - other[0]) + abs(band[1] - other[1])
