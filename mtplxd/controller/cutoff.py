"""Deciding within a round, from the drafter's margins, how far to draft and how much to verify."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# A draft's margin is its lead over the drafter's runner-up, after temperature and noise. Margins
# of at least each size form a class. The chances are first guesses.
MARGINS = (0, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6)
MARGIN_CHANCES = (0.3, 0.34, 0.4, 0.5, 0.58, 0.68, 0.82, 0.92, 0.98)
_LOG_ODDS = [np.log(chance / (1 - chance)) for chance in MARGIN_CHANCES]


def margin_class(margin: float) -> int:
    return bisect_right(MARGINS, margin, lo=1) - 1


def margin_for(log_odds: float) -> float:
    """The margin that stands for a drafter's own estimate that a draft will be accepted."""
    return float(np.interp(log_odds, _LOG_ODDS, MARGINS))


@dataclass(frozen=True)
class Cutoff:
    """One round's terms. A price is the tokens that the engine could write in the same time."""

    by_margin: Sequence[float]  # the chance of a draft that has been made
    by_depth: Sequence[float]  # that of one still to be made
    row_prices: Sequence[float]  # of verifying 1, 2, ... drafts
    draft_price: float  # of making one

    def judge(self, margins: Sequence[float]) -> tuple[int, bool]:
        """How many of these drafts to verify if no more are made, and whether to make more."""
        worth, tokens, best, verified = 1.0, 0.0, 0.0, 0
        for index, margin in enumerate(margins):
            worth *= self.by_margin[margin_class(margin)]
            tokens += worth
            if tokens - self.row_prices[index] > best:
                best, verified = tokens - self.row_prices[index], index + 1
        for index in range(len(margins), len(self.row_prices)):
            worth *= self.by_depth[index]
            tokens += worth - self.draft_price
            if tokens - self.row_prices[index] > best:
                return verified, True
        return verified, False
