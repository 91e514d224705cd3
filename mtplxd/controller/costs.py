"""What each kind of round costs on this machine: a Kalman filter over log seconds.

Most error is shared. Heat, load and a growing context slow every kind of round alike, so timing
one kind moves the estimates of all, and only rounds of different kinds, timed close together,
change their ratios. The filter also knows how doubtful each ratio is, which tells what to probe.
Kind 0 is the plain step.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from math import exp, log, sqrt
from statistics import median

# Variances of log seconds: 0.1**2 is an error of about 10%.
TIMING_NOISE = 0.1**2
SHARED_DRIFT, OWN_DRIFT = 0.03**2, 0.0015**2  # in each round
UNKNOWN_LEVEL, NEW_REQUEST = 3.0**2, 0.1**2  # shared
GUESSED, MEASURED, NEW_BAND = 0.35**2, 0.12**2, 0.08**2  # of ratios


SHORTEST, LONGEST = 1e-6, 1e3  # seconds; outside these, the clock is at fault
OUTLIER_SIGMAS = 2.5
BATCH = 5  # rounds of one kind whose median makes one update
SHORT_CONTEXT = 2048  # each doubling beyond this has a curve of its own


class Curve:
    """The cost of every kind of round, at one length of context."""

    def __init__(self, seconds: Sequence[float], drafts: Sequence[int], doubt: float) -> None:
        self.seconds = list(seconds)
        # An error in the price of drafting shows in every kind that drafts, more so in deep ones.
        self._reach = [(count / 2) ** 0.25 for count in drafts]
        self._covariance = [[0.0] * len(seconds) for _ in seconds]
        self._shared = 0.0  # still to be added to every entry of it
        self.last_timed = self._updated_kind = 0
        self._batch: list[float] = []
        self.forget(doubt)

    def doubt(self, kind: int, other: int) -> float:
        """The standard deviation of the log of the ratio between two costs."""
        mine, theirs = self._covariance[kind], self._covariance[other]
        return sqrt(max(0.0, mine[kind] + theirs[other] - 2 * mine[other]))

    def observe(self, kind: int, seconds: float) -> None:
        if kind != self.last_timed and self._batch:
            self._update()
        self.last_timed = kind
        self._batch.append(seconds)
        if len(self._batch) == BATCH or self._variance(kind) > TIMING_NOISE:
            self._update()

    def forget(self, doubt: float) -> None:
        """Allow that the costs are at any level, and that their ratios are off by `doubt`."""
        self.loosen(UNKNOWN_LEVEL, doubt / 4)
        for row, mine in zip(self._covariance, self._reach, strict=True):
            for other, theirs in enumerate(self._reach):
                row[other] += doubt * mine * theirs

    def loosen(self, shared: float, own: float = 0.0) -> None:
        """Allow that all costs have moved together, and each by itself."""
        self._shared += shared
        for kind, row in enumerate(self._covariance):
            row[kind] += own

    def _variance(self, kind: int) -> float:
        return self._covariance[kind][kind] + self._shared

    def _update(self) -> None:
        kind, batch, self._batch = self.last_timed, self._batch, []
        self.loosen(len(batch) * SHARED_DRIFT, len(batch) * OWN_DRIFT)
        error = log(median(batch) / self.seconds[kind])
        noise = TIMING_NOISE / len(batch)
        # The variance under which this error would be no outlier.
        needed = (error / OUTLIER_SIGMAS) ** 2
        # A stall makes a few rounds slow. It never makes one fast, nor a whole batch slow.
        lasting = len(batch) == BATCH and log(min(batch) / self.seconds[kind]) > error / 2
        if needed > 2 * (self._variance(kind) + noise) and (error < 0 or lasting):
            self.loosen(error**2, min(error**2 / 100, NEW_BAND))
            if kind != self._updated_kind:  # it came with a switch, so it may be this kind's alone
                self._covariance[kind][kind] += error**2
        shared, self._shared = self._shared, 0.0
        column = [value + shared for value in self._covariance[kind]]
        spread = max(column[kind] + noise, needed)
        gains = [value / spread for value in column]
        costs = [cost * exp(gain * error) for cost, gain in zip(self.seconds, gains, strict=True)]
        costs[0] = min(costs[0], costs[kind])  # no round is cheaper than a plain step
        self.seconds, self._updated_kind = costs, kind
        self._covariance = [
            [value + shared - gain * tie for value, tie in zip(row, column, strict=True)]
            for row, gain in zip(self._covariance, gains, strict=True)
        ]


class Costs:
    """One curve for each band of context lengths. A new band starts from the nearest."""

    def __init__(self, seconds: Sequence[float], drafts: Sequence[int], *, measured: bool) -> None:
        self.fixed = Curve(seconds, drafts, 0.0)  # for when costs are not to be learned
        self._initial = Curve(seconds, drafts, MEASURED if measured else GUESSED)
        self._drafts = drafts
        self._bands: dict[int, Curve] = {}
        self._used: set[int] = set()
        self.timed: set[int] = set()

    def at(self, context_tokens: int) -> Curve:
        band = _band(context_tokens)
        if band not in self._bands:
            curve = deepcopy(self.nearest(context_tokens))
            curve.forget(NEW_BAND * min((abs(known - band) for known in self._bands), default=0))
            self._bands = {**self._bands, band: curve}  # another thread may be reading the old
        return self._bands[band]

    def nearest(self, context_tokens: int) -> Curve:
        bands, band = self._bands, _band(context_tokens)
        return bands[min(bands, key=lambda known: abs(known - band))] if bands else self._initial

    def observe(self, kind: int, seconds: float | None, context_tokens: int) -> bool:
        """Says whether the time counted. A kind's first does not: it may have compiled kernels."""
        first_use = kind not in self._used
        self._used.add(kind)
        if first_use or seconds is None or not SHORTEST < seconds < LONGEST:
            return False
        self.at(context_tokens).observe(kind, seconds)
        self.timed.add(kind)
        return True

    def export(self) -> dict[int, list[float]]:
        return {band: curve.seconds for band, curve in self._bands.items()}

    def restore(self, bands: Mapping[int, Sequence[float]]) -> None:
        self._bands = {band: Curve(costs, self._drafts, MEASURED) for band, costs in bands.items()}


def _band(context_tokens: int) -> int:
    return (context_tokens // SHORT_CONTEXT).bit_length()
