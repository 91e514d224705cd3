"""The rule within a round: drafting stops once the drafter's margins say that it will not pay."""

from bisect import bisect_right
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

# A draft's margin is its lead over the drafter's runner-up, after temperature and noise. Margins
# of at least each size form a class. The chances are first guesses.
MARGINS = (0, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6)
MARGIN_CHANCES = (0.3, 0.34, 0.4, 0.5, 0.58, 0.68, 0.82, 0.92, 0.98)


def margin_class(margin: float) -> int:
    return bisect_right(MARGINS, margin, lo=1) - 1


def margin_for(log_odds: float) -> float:
    """The margin that stands for a drafter's own estimate that a draft will be accepted."""
    return float(np.interp((1 + np.tanh(log_odds / 2)) / 2, MARGIN_CHANCES, MARGINS))


class Cutoff(NamedTuple):
    """The terms on which one round goes on drafting."""

    chances: Sequence[float]  # of a draft, by its class of margin
    thresholds: Sequence[float]  # after 1, 2, ... drafts, for the chance that all are right

    def goes_on(self, margins: Sequence[float]) -> bool:
        chance = prod(self.chances[margin_class(margin)] for margin in margins)
        least = self.thresholds[len(margins) - 1 : len(margins)] if margins else [0]
        return bool(least) and chance > least[0]
