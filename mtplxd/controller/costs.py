"""What each kind of round costs on this machine: a Kalman filter over log seconds.

Most error is shared. Heat, load and a growing context slow every kind of round alike, so timing
one kind moves the estimates of all, and only rounds of different kinds, timed close together,
change their ratios. The filter also knows how stale each ratio is, which tells what to probe.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from math import exp, log, sqrt
from statistics import median

# Variances of log seconds: 0.1**2 is an error of about 10%.
TIMING_NOISE = 0.1**2
SHARED_DRIFT = 0.008**2  # each round
OWN_DRIFT = 0.001**2  # each round
UNKNOWN_LEVEL = 3.0**2
NEW_REQUEST = 0.1**2
GUESSED = 0.25**2
MEASURED = 0.05**2

OUTLIER_SIGMAS = 2.5
BATCH = 4  # rounds of one kind whose median makes one update
SHORT_CONTEXT = 1024  # each doubling beyond this has a curve of its own


class Curve:
    """The cost of every kind of round, at one length of context."""

    def __init__(self, seconds: Sequence[float], rows: Sequence[int], doubt: float) -> None:
        self.seconds = list(seconds)
        # An error in the price of a draft shows in every kind that drafts, more so in deep ones.
        reach = [min(1.5, sqrt(count / 3)) for count in rows]
        self._covariance = [
            [
                UNKNOWN_LEVEL + doubt * (mine * theirs + (i == j) / 3)
                for j, theirs in enumerate(reach)
            ]
            for i, mine in enumerate(reach)
        ]
        self._kind = 0
        self._batch: list[float] = []

    def at_best(self, kind: int, other: int, sigmas: float) -> float:
        """A cost, lowered by `sigmas` standard deviations of its ratio to another."""
        mine, theirs = self._covariance[kind], self._covariance[other]
        variance = max(0.0, mine[kind] + theirs[other] - 2 * mine[other])
        return self.seconds[kind] * exp(-sigmas * sqrt(variance))

    def observe(self, kind: int, seconds: float) -> None:
        if kind != self._kind:
            self._update()
        self._kind = kind
        self._batch.append(seconds)
        if len(self._batch) == BATCH or self._covariance[kind][kind] > TIMING_NOISE:
            self._update()

    def loosen(self, shared: float, own: float = 0.0) -> None:
        """Allow that all costs have moved together, and each a little by itself."""
        self._covariance = [[value + shared for value in row] for row in self._covariance]
        for kind, row in enumerate(self._covariance):
            row[kind] += own

    def _update(self) -> None:
        kind, count = self._kind, len(self._batch)
        if not count:
            return
        error = log(median(self._batch) / self.seconds[kind])
        self._batch = []
        self.loosen(count * SHARED_DRIFT, count * OWN_DRIFT)
        noise = TIMING_NOISE / count
        tolerated = (error / OUTLIER_SIGMAS) ** 2
        if count == BATCH and tolerated > 2 * (self._covariance[kind][kind] + noise):
            # A whole batch is no stall. The machine has changed, and the ratios may have too.
            self.loosen(error**2, min(error**2 / 50, GUESSED))
        column = self._covariance[kind]
        # An outlier counts as a measurement so noisy that it is no longer one.
        spread = max(column[kind] + noise, tolerated)
        gains = [value / spread for value in column]
        self.seconds = [
            cost * exp(gain * error) for cost, gain in zip(self.seconds, gains, strict=True)
        ]
        self._covariance = [
            [value - gain * shared for value, shared in zip(row, column, strict=True)]
            for row, gain in zip(self._covariance, gains, strict=True)
        ]


class Costs:
    """One curve for each band of context lengths. A new band starts from the nearest."""

    def __init__(self, seconds: Sequence[float], rows: Sequence[int], *, measured: bool) -> None:
        self._rows = rows
        self.initial = Curve(seconds, rows, MEASURED if measured else GUESSED)
        self._bands: dict[int, Curve] = {}

    def at(self, context_tokens: int) -> Curve:
        band = (context_tokens // SHORT_CONTEXT).bit_length()
        if band not in self._bands:
            nearest = min(self._bands, key=lambda known: abs(known - band), default=None)
            if nearest is None:
                self._bands[band] = deepcopy(self.initial)
            else:
                self._bands[band] = Curve(self._bands[nearest].seconds, self._rows, GUESSED / 4)
        return self._bands[band]

    def export(self) -> dict[int, list[float]]:
        return {band: curve.seconds for band, curve in self._bands.items()}

    def restore(self, bands: Mapping[int, Sequence[float]]) -> None:
        self._bands = {band: Curve(costs, self._rows, MEASURED) for band, costs in bands.items()}
