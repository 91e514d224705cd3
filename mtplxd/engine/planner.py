"""What each decoding sequence drafts in a step: the engine's side of the controller."""

from collections.abc import Sequence
from typing import NamedTuple

import structlog

from mtplxd.controller.costs import Work
from mtplxd.controller.cutoff import Cutoff
from mtplxd.controller.lengths import ReplyLengths
from mtplxd.controller.sharing import Bid
from mtplxd.drafters.ngram import Match, ReplyIndex, continuation
from mtplxd.engine.batch import RunnerOutput
from mtplxd.engine.sequence import SequenceState
from mtplxd.schema.model import MAX_DRAFTS
from mtplxd.schema.stats import DepthReason
from mtplxd.settings import Settings

# At a fixed depth, whether to copy depends on its own text alone, so that runs can be repeated.
_MATCH_THAT_BEATS_A_HEAD = 8
_MATCH_THAT_BEATS_PLAIN = 4
# A backlog up to this long rides in the drafter's first pass.
_SHORT_BACKLOG = 20
# The share of the running time that may go to catching up a drafter that is not expected to pay.
_CATCH_UP_PROBES = 0.005
# Bidding takes time for each request. So a large batch that won no draft rests for some steps.
_LARGE_BATCH, _RESTING_STEPS = 4, 5

log = structlog.get_logger()


class DraftChoice(NamedTuple):
    """What one sequence drafts in one step."""

    why: DepthReason
    depth: int = 0  # the most drafts to ask of the drafter
    cutoff: Cutoff | None = None
    ngram_drafts: tuple[int, ...] = ()
    match: Match | None = None

    @property
    def has_drafts(self) -> bool:
        return bool(self.depth or self.ngram_drafts)


class Planner:
    """Asks the controller for each step's drafts, and tells it how they did."""

    def __init__(self, max_depth: int, replies: ReplyIndex, *, has_margins: bool) -> None:
        self._max_depth = max_depth
        self._replies = replies
        self._has_margins = has_margins
        self._catch_up_seconds: float | None = None  # for each token
        self._credit = 0.0  # seconds
        self._lengths = ReplyLengths()
        self._resting: tuple[list[int], Settings] | None = None  # the sequences' numbers
        self._rests: list[list[DraftChoice]] = []

    def plan(
        self, batch: Sequence[SequenceState], settings: Settings, *, timed: bool
    ) -> list[DraftChoice]:
        """`timed` says that the step will show what its work costs, so that it may be a probe."""
        situation = [sequence.number for sequence in batch], settings
        if self._rests and situation == self._resting:
            return self._rests.pop()
        try:
            plans = self._plan(batch, settings, timed)
        except Exception:  # Drafting is only ever a gain, so no request fails for it.
            log.exception("planning failed, so this step is plain")
            return [DraftChoice("nothing to draft")] * len(batch)
        rests = len(batch) >= _LARGE_BATCH and all(
            not plan.has_drafts and plan.why != "probe" and not _fixed_depth(sequence, settings)
            for sequence, plan in zip(batch, plans, strict=True)
        )
        self._resting, self._rests = situation, [plans] * _RESTING_STEPS * rests
        return plans

    def _plan(
        self, batch: Sequence[SequenceState], settings: Settings, timed: bool
    ) -> list[DraftChoice]:
        bids = [self._bid(sequence, settings, alone=len(batch) == 1) for sequence in batch]
        allocation = batch[0].controller.allocator.allocate(
            bids, _mean_context(batch), masked=_is_masked(batch), probing=timed
        )
        plans = []
        for index, (sequence, bid) in enumerate(zip(batch, bids, strict=True)):
            count, match = allocation.shares.counts[index], sequence.unused_match
            if bid.copied and count and match:
                plans.append(
                    DraftChoice("copy", ngram_drafts=tuple(continuation(match, count)), match=match)
                )
            elif not bid.asks_the_drafter:
                plans.append(DraftChoice(self._why_no_choice(sequence, settings, bid), count))
            else:
                sequence.policy.settle(allocation, index)
                allocation = allocation._replace(decision=None)  # One request tells for them all.
                plan = DraftChoice(
                    allocation.reason if count else _without_drafts(allocation.reason), count
                )
                if count and allocation.is_free and self._has_margins and allocation.is_slow:
                    # Alone, a round may go deeper than expected. In a batch, only less deep.
                    depth = min(len(bid.chances), allocation.deepest) if len(batch) == 1 else count
                    plan = DraftChoice(plan.why, depth, sequence.policy.cutoff(allocation, depth))
                plans.append(plan)
        return plans

    def may_overlap(self, sequence: SequenceState, settings: Settings) -> bool:
        """Whether its next step can be planned before the host has seen its latest token."""
        # Overlap can delay n-gram drafts by one step, which would make a run at a fixed depth
        # depend on what else is running.
        repeatable = not (_fixed_depth(sequence, settings) and settings.context_drafts)
        return repeatable and not sequence.request.is_masked and sequence.remaining > 1

    def should_catch_up(self, sequence: SequenceState, settings: Settings, batch_size: int) -> bool:
        """Whether the drafter should read this sequence's backlog, which takes time of its own."""
        if (
            sequence.backlog <= _SHORT_BACKLOG
            or sequence.remaining < 2
            or not sequence.drafter_fits
        ):
            return False
        if (fixed := _fixed_depth(sequence, settings)) is not None:
            return fixed > 0
        if not sequence.controller.adaptive:
            return sequence.controller.start_depth > 0
        cost = sequence.backlog * (self._catch_up_seconds or 0.0)
        left = min(
            sequence.remaining, self._lengths.left(len(sequence.prompt), sequence.num_output_tokens)
        )
        gain = sequence.policy.gain_from_drafter(batch_size, len(sequence.token_ids), left)
        return cost <= max(self._credit, gain)

    def caught_up(self, tokens: int, seconds: float) -> None:
        # Only another catch-up can correct a timing, so a stall must not count for much. The first
        # may have compiled kernels, and does not count at all.
        each, before = seconds / tokens, self._catch_up_seconds
        self._catch_up_seconds = 0.0 if before is None else min(each, 1.5 * before or each)
        self._credit = max(0.0, self._credit - seconds)

    def learn(
        self, sequence: SequenceState, plan: DraftChoice, output: RunnerOutput, new_ids: list[int]
    ) -> None:
        """Tell a sequence's policy how its round went. `new_ids` has joined its tokens."""
        policy, unused, sequence.unused_match = sequence.policy, sequence.unused_match, None
        # The token sampled after the last verified draft also judges the next, at no cost.
        judged = min(len(output.drafts), len(output.sampled))
        if plan.match:
            policy.learn_copy(
                judged, output.num_accepted, plan.match.length, earlier=plan.match.earlier
            )
        else:
            policy.learn_head(judged, output.num_accepted, output.margins)
            if unused:
                policy.observe_unused_copy(
                    proposed=unused.text[unused.source : unused.source + len(new_ids)],
                    written=new_ids,
                    match_length=unused.length,
                    earlier=unused.earlier,
                )
        policy.advance(len(new_ids), len(sequence.token_ids) - len(new_ids))
        if sequence.finish_reason:
            self._lengths.observe(len(sequence.prompt), sequence.num_output_tokens)

    def learn_cost(
        self,
        rounds: Sequence[tuple[SequenceState, DraftChoice, RunnerOutput]],
        seconds: float,
        *,
        timed: bool,
    ) -> None:
        batch = [sequence for sequence, _, _ in rounds]
        drafted = [output for _, plan, output in rounds if plan.depth]
        made = [len(output.drafts) for output in drafted]
        rows = sum(output.num_verified + 1 for _, _, output in rounds)
        batch[0].controller.allocator.observe(
            Work(len(batch), rows, max(made, default=0), sum(made)),
            sum(output.num_accepted for output in drafted),
            seconds if timed else None,
            _mean_context(batch),
            masked=_is_masked(batch),
        )
        self._credit += _CATCH_UP_PROBES * seconds

    def _bid(self, sequence: SequenceState, settings: Settings, *, alone: bool) -> Bid:
        fixed, policy = _fixed_depth(sequence, settings), sequence.policy
        left = sequence.remaining - 1  # a round also yields the target's own token
        if fixed == 0 or left == 0:
            return Bid()
        ready = sequence.backlog <= _SHORT_BACKLOG
        reach = min(self._max_depth, left, fixed or left) if ready else 0
        length = len(sequence.token_ids)
        match = sequence.unused_match = (
            sequence.ngrams.match(None if fixed else self._replies)
            if settings.context_drafts
            else None
        )
        if match:
            available = len(continuation(match, min(left, MAX_DRAFTS)))
            if fixed:
                least = _MATCH_THAT_BEATS_A_HEAD if reach else _MATCH_THAT_BEATS_PLAIN
                width = min(reach or fixed, available) if match.length >= least else 0
            else:
                width = policy.choose_copy(
                    context_tokens=length,
                    head_depth=min(reach, sequence.controller.allocator.depth(1)),
                    available=available,
                    match_length=match.length,
                    earlier=match.earlier,
                )
            if width:
                return policy.copy_bid(
                    width, match.length, match.earlier, fixed=alone or bool(fixed)
                )
        if fixed:
            return Bid(policy.head.chances()[:reach], fixed=True)
        return policy.head_bid(length, reach)

    def _why_no_choice(self, sequence: SequenceState, settings: Settings, bid: Bid) -> DepthReason:
        if bid.fixed or _fixed_depth(sequence, settings) == 0:
            return "fixed"
        if bid.copied:
            return "too dear"
        return "drafter behind" if sequence.backlog > _SHORT_BACKLOG else "nothing to draft"


def _without_drafts(reason: DepthReason) -> DepthReason:
    return "too dear" if reason == "pays" else reason


def _fixed_depth(sequence: SequenceState, settings: Settings) -> int | None:
    asked = sequence.request.draft_block_size
    return settings.draft_block_size if asked is None else asked


def _mean_context(batch: Sequence[SequenceState]) -> int:
    return sum(sequence.num_computed_tokens for sequence in batch) // len(batch)


def _is_masked(batch: Sequence[SequenceState]) -> bool:
    return any(sequence.request.is_masked for sequence in batch)
