"""The `expected_value` rule: which of all the requests' drafts are worth a row of the next pass.

A draft's worth is the chance that it and all before it are accepted. Drafts are taken in order of
worth, up to the count that gives the most tokens a second. Every count is scored, since costs have
cliffs and dips. This is the rule of TurboSpec (arXiv 2406.14066).
"""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from mtplxd.controller.costs import Curve, Work


class Bid(NamedTuple):
    """The drafts that one request could add to a step."""

    chances: Sequence[float] = ()  # of each, given that those before it are accepted
    copied: bool = False  # from the context, so the drafter has no part in them
    fixed: bool = False  # all of them are taken, whatever they cost
    hope: float = 1.0  # a factor by which their odds may well be higher

    @property
    def asks_the_drafter(self) -> bool:
        return bool(self.chances) and not (self.copied or self.fixed)

    def hopeful(self, share: float) -> "Bid":
        hope = self.hope**share
        return self._replace(chances=[p / (p + (1 - p) / hope) for p in self.chances])


class Shares(NamedTuple):
    """A number of drafts for each request, with the work and the tokens that they come to."""

    counts: list[int]  # of drafts, for each bid
    work: Work
    tokens: float  # expected

    def speed(self, curve: Curve) -> float:
        return self.tokens / curve.seconds(*self.work)


def fixed_shares(bids: Sequence[Bid]) -> Shares:
    nothing = Shares([0] * len(bids), Work(len(bids), len(bids)), len(bids))
    return _add(nothing, bids, [len(bid.chances) * bid.fixed for bid in bids])


def at_depth(base: Shares, bids: Sequence[Bid], depth: int) -> Shares:
    """`base`, with this many drafts for every bid that asks the drafter."""
    return _add(base, bids, [min(depth, len(bid.chances)) * bid.asks_the_drafter for bid in bids])


def each_depth(base: Shares, bids: Sequence[Bid], depths: Sequence[int]) -> dict[int, Shares]:
    """`at_depth` for each of these, which rise from 0."""
    asking = [
        (i, [*accumulate(bid.chances, mul)]) for i, bid in enumerate(bids) if bid.asks_the_drafter
    ]
    (sequences, rows, passes, draft_rows), tokens = base.work, base.tokens
    found, counts = {0: base}, base.counts
    for depth in range(1, depths[-1] + 1):
        counts = list(counts)
        for index, worths in asking:
            if depth <= len(worths):
                counts[index], tokens, passes = (
                    depth,
                    tokens + worths[depth - 1],
                    max(passes, depth),
                )
                rows, draft_rows = rows + 1, draft_rows + 1
        if depth in depths:
            found[depth] = Shares(counts, Work(sequences, rows, passes, draft_rows), tokens)
    return found


def best_shares(base: Shares, bids: Sequence[Bid], curve: Curve, most_passes: int) -> Shares:
    """`base`, with the open drafts that are worth their rows, within so many drafter passes."""
    drafts = sorted(
        (-worth, depth, index)
        for index, bid in enumerate(bids)
        if not bid.fixed
        for depth, worth in enumerate(
            accumulate(bid.chances[: None if bid.copied else most_passes], mul), 1
        )
    )
    (sequences, rows, passes, draft_rows), tokens = base.work, base.tokens
    best_speed, best_count = base.speed(curve), 0
    for count, (minus_worth, depth, index) in enumerate(drafts, 1):
        tokens -= minus_worth
        if not bids[index].copied:
            passes, draft_rows = max(passes, depth), draft_rows + 1
        speed = tokens / curve.seconds(sequences, rows + count, passes, draft_rows)
        if speed > best_speed:
            best_speed, best_count = speed, count
    counts = [0] * len(bids)
    for _, depth, index in drafts[:best_count]:
        counts[index] = depth
    return _add(base, bids, counts)


def _add(base: Shares, bids: Sequence[Bid], counts: Sequence[int]) -> Shares:
    (sequences, rows, passes, draft_rows), tokens = base.work, base.tokens
    total = list(base.counts)
    for index, count in enumerate(counts):
        if count:
            bid, total[index] = bids[index], count
            rows += count
            tokens += sum(accumulate(bid.chances[:count], mul))
            if not bid.copied:
                passes, draft_rows = max(passes, count), draft_rows + count
    return Shares(total, Work(sequences, rows, passes, draft_rows), tokens)
