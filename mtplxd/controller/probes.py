"""When to spend rounds on a depth other than the best guess.

Each depth earns time for its next probe while others run, faster the likelier it is to be the
best after all. It is probed once it has earned what the probe is expected to lose.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import erfc, hypot, inf, log, sqrt

from mtplxd.controller.costs import Curve
from mtplxd.controller.sharing import Bid, Shares, each_depth

# Shares of the running time that probing one depth may be expected to lose.
HOPELESS_BUDGET, TOSS_UP_BUDGET = 0.0001, 0.02
# Plain steps show nothing of the text, so one depth keeps a lookout for its turning easy.
LOOKOUT_BUDGET = 0.004
WORKING_HEAD = 0.08  # below this acceptance the head itself is suspect, and the lookout slackens

# A batch's probe also ends the overlap of plain steps and has the head catch up on every request,
# which no price foretells. So what it did lose is held to this share, with a limit for a stall.
BATCH_BUDGET, MOST_LOSS = 0.005, 2.0

LEAST_PRICE = 0.05  # in rounds
MOST_TIMINGS, MOST_ROUNDS = 3, 8  # in one probe


@dataclass
class Probe:
    """A few rounds at a depth other than the best guess, to time that depth.

    It ends when it has its timings. One that needs none ends when a first draft is wrong.
    """

    depth: int
    timings: int
    rounds: int = MOST_ROUNDS

    def goes_on(self, depth: int, accepted: int, timed: bool) -> bool:
        self.rounds -= 1
        if depth == self.depth:
            if not self.timings:
                return self.rounds > 0 and accepted > 0
            self.timings -= timed
            return self.rounds > 0 and self.timings > 0
        return self.rounds > 0


class Schedule:
    """Decides when to probe. All requests share it, so short ones probe no more than long ones."""

    def __init__(self) -> None:
        self._round = self._last_check = self._last_draft = 0
        self._repaid_at = 0.0  # the round
        # Every break-even rests on the plain step, so that is probed first.
        self._last_timed = {0: -inf}

    def ran(self, depth: int, *, timed: bool, probing: bool) -> None:
        self._round += 1
        if timed:
            self._last_timed[depth] = self._round
        if depth:
            self._last_draft = self._round
        if probing:
            self._last_check = self._round

    def repay(self, rounds: float) -> None:
        """A step of a batch's probe lost this much, so the next probe must wait."""
        wait = min(rounds, MOST_LOSS) / BATCH_BUDGET
        self._repaid_at = max(self._repaid_at, self._round) + wait

    def due(self, interval: int) -> bool:
        return self._round - self._last_check >= interval and self._round >= self._repaid_at

    def pick(
        self, best: int, bids: Sequence[Bid], alike: Mapping[int, Shares], curve: Curve
    ) -> Probe | None:
        """The most overdue of the probes that have been earned. `alike` has each depth's shares."""
        self._last_check = self._round
        # The texts differ independently, so the doubt about their mean is less.
        hopeful = [bid.hopeful(1 / sqrt(len(bids))) for bid in bids]
        hoped = each_depth(alike[0], hopeful, list(alike))
        first = max(bid.chances[0] for bid in bids if bid.asks_the_drafter)
        lookout = LOOKOUT_BUDGET * min(1.0, max(0.2, first / WORKING_HEAD))
        offers, usual = [], alike[best]
        for depth, shares in alike.items():
            if depth == best:
                continue
            cost = curve.seconds(*shares.work) / curve.seconds(*usual.work)
            gain = shares.tokens / usual.tokens
            price = max(cost - gain, LEAST_PRICE)
            # Only a probe that drafts further can settle a doubt about the text.
            hope = max(0.0, log(hoped[depth].tokens / hoped[best].tokens / gain))
            doubt = hypot(curve.doubt(shares.work, usual.work), hope) or 1e-9
            budget = HOPELESS_BUDGET + TOSS_UP_BUDGET * erfc(log(cost / gain) / (sqrt(2) * doubt))
            earned = budget * (self._round - self._last_timed.get(depth, 0)) / price
            # Between plain steps and drafting, the first round cannot be timed.
            earned /= 1 if depth and best else 2
            offers.append((earned, depth, int(min(earned, MOST_TIMINGS))))
            if best == 0 and cost < depth + 1:
                offers.append((lookout * (self._round - self._last_draft) / price, depth, 0))
        earned, depth, timings = max(offers, default=(0.0, 0, 0))
        return Probe(depth, timings) if earned >= 1 else None
