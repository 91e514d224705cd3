"""One request's side of the controller: what its drafts are worth, learned from its own text."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp

from mtplxd.controller.acceptance import Acceptance, Record
from mtplxd.controller.allocator import START_ROUNDS, Allocation, Allocator, Decision
from mtplxd.controller.copying import copy_classes
from mtplxd.controller.costs import NEW_REQUEST, Work
from mtplxd.controller.cutoff import Cutoff, margin_class
from mtplxd.controller.sharing import Bid
from mtplxd.controller.value import expected_tokens
from mtplxd.schema.model import MAX_DRAFTS

COPY_GAIN = 1.03
CLOSE_CALL = 1.25  # a ratio of speeds
COPY_SIGMAS = 0.5  # standard deviations of a copy's cost
TEXT_SIGMAS = 0.5  # how much of the doubt about the text a probe is credited with settling


@dataclass
class Records:
    """Long-run acceptance, which all requests share."""

    by_depth: Record
    by_margin: Record
    by_match: Record
    by_earlier_match: Record  # in an earlier reply


class Policy:
    """One request's view of the controller: it chooses depths, and learns from their rounds."""

    def __init__(self, allocator: Allocator, records: Records) -> None:
        self.depth = allocator.depth(1)  # on which it has settled, probes aside
        self.context_tokens = 0
        self.head = Acceptance(records.by_depth)
        self._margin = Acceptance(records.by_margin)
        self._copies = Acceptance(records.by_match), Acceptance(records.by_earlier_match)
        self._allocator = allocator
        self._rounds = 0
        self._is_probing = False  # in the round of the latest `choose`
        self._decision: Decision | None = None

    # A caller with one request in each pass needs only these.

    def choose(self, context_tokens: int) -> int:
        """The number of tokens that the head should draft in this round."""
        bid = self.head_bid(context_tokens, self._allocator.max_depth)
        allocation = self._allocator.allocate([bid], context_tokens)
        self.settle(allocation, 0)
        self._is_probing = allocation.reason == "probe"
        return allocation.shares.counts[0]

    def observe(
        self, *, depth: int, accepted: int, seconds: float | None, context_tokens: int
    ) -> None:
        """Note a round of the head, or a plain step. `seconds` is its own time, if known."""
        self.learn_head(depth, accepted)
        self.advance(accepted + 1, context_tokens)
        self._allocator.observe(Work.at_depth(depth), accepted, seconds, context_tokens)

    def choose_copy(
        self,
        *,
        context_tokens: int,
        head_depth: int,
        available: int,
        match_length: int,
        earlier: bool = False,
    ) -> int:
        """How many of `available` drafts from the context to use instead of the head's, or 0."""
        allocator = self._allocator
        curve = allocator.curve(1, context_tokens)
        most = allocator.cap(context_tokens, min(available, MAX_DRAFTS))
        tokens = expected_tokens(self._copy_chances(match_length, most, earlier))
        speed, width = max(
            ((tokens[width] / curve.seconds(1, width + 1), width) for width in range(1, most + 1)),
            default=(0.0, 0),
        )
        # A copy must beat the best depth, not a probe of a worse one.
        head_depth = self.depth if self._is_probing else head_depth
        rival = Work.at_depth(head_depth)
        rival_speed = expected_tokens(self.head.chances()[:head_depth])[-1] / curve.seconds(*rival)
        if not 1 / CLOSE_CALL < speed / rival_speed < CLOSE_CALL:
            return width if speed > rival_speed else 0
        # Copies cannot be probed at will. Instead, the side that was not timed last gets the
        # benefit of the doubt, so that a close call is tried both ways until it is settled.
        copied_last = curve.last_timed.rows > 1 and not curve.last_timed.passes
        favour = -COPY_SIGMAS if copied_last else COPY_SIGMAS
        speed *= exp(favour * curve.doubt(Work(1, width + 1), rival))
        return width if speed > COPY_GAIN * rival_speed else 0

    def observe_unused_copy(
        self,
        *,
        proposed: Sequence[int],
        written: Sequence[int],
        match_length: int,
        earlier: bool = False,
    ) -> None:
        """Note how a copy that was turned down would have fared. This costs no probe."""
        agrees = [guess == token for guess, token in zip(proposed, written, strict=False)]
        self.learn_copy(len(agrees), [*agrees, False].index(False), match_length, earlier=earlier)

    def take_decision(self) -> Decision | None:
        """The latest change of depth, once."""
        decision, self._decision = self._decision, None
        return decision

    # The engine uses the parts, as its requests share their steps.

    def head_bid(self, context_tokens: int, room: int) -> Bid:
        allocator = self._allocator
        chances = self.head.chances()[:room]
        starting = 0 <= min(self._rounds, allocator.warm_steps) < START_ROUNDS
        if starting and allocator.source == "setting":
            depth = allocator.cap(context_tokens, allocator.start_depth)
            return Bid(chances[:depth], fixed=True)
        return Bid(chances, hope=self.head.factor(TEXT_SIGMAS))

    def copy_bid(self, width: int, match_length: int, earlier: bool, *, fixed: bool) -> Bid:
        return Bid(self._copy_chances(match_length, width, earlier), copied=True, fixed=fixed)

    def settle(self, allocation: Allocation, index: int) -> None:
        """Note the outcome of this request's bid for the head, at `index` among all."""
        count = allocation.shares.counts[index]
        self.depth = count if allocation.is_free else allocation.depth
        self._decision = allocation.decision or self._decision

    def cutoff(self, allocation: Allocation, depth: int) -> Cutoff:
        """The terms on which a round that was allocated drafts may make up to `depth`."""
        sequences, rows, passes, draft_rows = work = allocation.shares.work
        speed, seconds = allocation.shares.speed(allocation.curve), allocation.curve.seconds
        if sequences == 1:
            prices = [speed * (seconds(1, n + 2) - seconds(1, 1)) for n in range(depth)]
        else:
            fewer = max(sequences, rows - 2)
            row = (seconds(sequences, rows + 2) - seconds(sequences, fewer)) / (rows + 2 - fewer)
            prices = [speed * row * (n + 1) for n in range(depth)]
        is_free = not passes or allocation.curve.in_blocks
        draft = 0.0 if is_free else (seconds(*work) - seconds(sequences, rows)) / draft_rows
        return Cutoff(self._margin.chances(), self.head.chances(), prices, speed * draft)

    def gain_from_drafter(self, sequences: int, context_tokens: int, left: int) -> float:
        """The seconds that the drafter may well save in `left` more tokens of this reply."""
        allocator = self._allocator
        curve = allocator.curve(sequences, context_tokens)
        tokens = expected_tokens(self.head.chances(TEXT_SIGMAS))
        each = [
            curve.seconds(*Work.at_depth(depth, sequences)) / (sequences * tokens[depth])
            for depth in allocator.depths(context_tokens)
        ]
        return (each[0] - min(each)) * left

    def learn_head(self, judged: int, right: int, margins: Sequence[float] = ()) -> None:
        """Of the drafter's first `judged` drafts, the first `right` were."""
        if judged:
            self.head.observe(range(judged), right)
        if margins:
            self._margin.observe([margin_class(margin) for margin in margins[:judged]], right)

    def learn_copy(
        self, judged: int, right: int, match_length: int, *, earlier: bool = False
    ) -> None:
        self._copies[earlier].observe(copy_classes(match_length, judged), right)

    def advance(self, tokens: int, context_tokens: int) -> None:
        """Count a round of any kind."""
        if not self._rounds:
            self._allocator.curve(self._allocator.sequences, context_tokens).loosen(NEW_REQUEST)
        for acceptance in self.head, self._margin, *self._copies:
            acceptance.advance(tokens)
        self._rounds += 1
        self.context_tokens = context_tokens

    def _copy_chances(self, match_length: int, width: int, earlier: bool) -> list[float]:
        chances = self._copies[earlier].chances()
        return [chances[index] for index in copy_classes(match_length, width)]
