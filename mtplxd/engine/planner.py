"""What each decoding sequence drafts in a step: the engine's side of the controller."""

from collections import deque
from collections.abc import Sequence
from operator import eq
from typing import NamedTuple

import structlog

from mtplxd.controller import DepthController
from mtplxd.controller.acceptance import match_classes
from mtplxd.controller.chooser import RUN, Chooser
from mtplxd.controller.costs import PLAIN, Costs, Work
from mtplxd.controller.cutoff import Cutoff, margin_class
from mtplxd.controller.value import expected_tokens, thresholds
from mtplxd.drafters.ngram import ReplyIndex, continuation
from mtplxd.engine.batch import RunnerOutput
from mtplxd.engine.sequence import SequenceState
from mtplxd.schema.model import MAX_DRAFTS
from mtplxd.schema.stats import DepthReason
from mtplxd.settings import Settings

# At a fixed depth, n-gram drafts depend on the text alone, so that runs can be repeated.
_MATCH_THAT_BEATS_A_HEAD, _MATCH_THAT_BEATS_PLAIN = 8, 4
_SHORT_BACKLOG = 20  # tokens, which ride in the drafter's first pass

log = structlog.get_logger()


class DraftChoice(NamedTuple):
    """What one sequence drafts in one step."""

    why: DepthReason
    depth: int = 0  # the most drafts to ask of the drafter
    cutoff: Cutoff | None = None
    ngram_drafts: tuple[int, ...] = ()

    @property
    def has_drafts(self) -> bool:
        return bool(self.depth or self.ngram_drafts)


class Planner:
    """The go-between that asks the controller for each step's drafts, and says how they did."""

    def __init__(self, controller: DepthController, replies: ReplyIndex, has_margins: bool) -> None:
        self._controller, self._replies, self._has_margins = controller, replies, has_margins
        self._catch_ups: deque[float] = deque(maxlen=3)  # seconds for each token
        self._cutoff: tuple[object, Cutoff | None] = None, None  # stands for a run of steps
        self._reply_lengths: deque[int] = deque(maxlen=32)
        self._copying: set[int] = set()  # the sequences that the last plan gave n-gram drafts

    def plan(
        self, batch: Sequence[SequenceState], settings: Settings, *, timed: bool
    ) -> list[DraftChoice]:
        """`timed` says that the step will show what its work costs, so that it may be a probe."""
        try:
            return self._plan(batch, settings, timed)
        except Exception:  # Drafting is only ever a gain, so no request fails for it.
            log.exception("planning failed, so this step is plain")
            return [DraftChoice("nothing to draft")] * len(batch)

    def _plan(
        self, batch: Sequence[SequenceState], settings: Settings, timed: bool
    ) -> list[DraftChoice]:
        fixed = [self._fixed(each, settings) for each in batch]
        if all(fixed):
            return [*filter(None, fixed)]
        ready = timed and all(each.backlog <= _SHORT_BACKLOG for each in batch)
        context, masked = _situation(batch)
        policies = [each.policy for each in batch]
        depth, why = self._controller.choose(policies, context, masked=masked, may_probe=ready)
        chooser = self._controller.chooser(len(batch), context, masked)
        plans = [f or _within_reach(s, depth, why) for s, f in zip(batch, fixed, strict=True)]
        if settings.context_drafts and why != "probe":
            self._add_ngram_drafts(batch, plans, chooser.costs, settings)
        if self._has_margins and len(batch) == 1 and plans[0].depth and why == "pays":
            return [self._with_cutoff(batch[0], chooser.costs, plans[0])]
        return plans

    def _fixed(self, sequence: SequenceState, settings: Settings) -> DraftChoice | None:
        """The plan of a sequence whose depth is set."""
        if not (fixed := _fixed_depth(sequence, settings)):
            return None if fixed is None else DraftChoice("fixed")
        plan = _within_reach(sequence, min(fixed, self._controller.max_depth), "fixed")
        match = sequence.match = sequence.ngrams.match() if settings.context_drafts else None
        least = _MATCH_THAT_BEATS_A_HEAD if plan.depth else _MATCH_THAT_BEATS_PLAIN
        if match and match.length >= least and sequence.remaining > 1:
            width = min(plan.depth or fixed, sequence.remaining - 1, MAX_DRAFTS)
            return DraftChoice("copy", ngram_drafts=tuple(continuation(match, width)))
        return plan

    def _add_ngram_drafts(
        self,
        batch: Sequence[SequenceState],
        plans: list[DraftChoice],
        costs: Costs,
        settings: Settings,
    ) -> None:
        """Replace the plans of those sequences for which n-gram drafts are faster."""
        size, depth = len(batch), max(plan.depth for plan in plans)
        is_plain_batch, copying, self._copying = size > 1 and not depth, self._copying, set()
        # Only long matches pay in a plain batch, and looking for them at every step costs 2%.
        may_begin = not (is_plain_batch and self._controller.steps % RUN)
        if not (may_begin or copying):
            return
        seconds, rows = costs.seconds(Work(depth), size), size * depth
        if is_plain_batch and costs.seconds(Work(0, 7), size) * size > seconds * (size + 6):
            return  # Not even the longest match could pay.
        # The drafter's passes go on for the other sequences.
        drafting = seconds - costs.seconds(Work(0, rows), size) if size > 1 else 0
        yields = [
            expected_tokens(each.policy.head.chances()[: plan.depth])[-1] if plan.depth else 1
            for each, plan in zip(batch, plans, strict=True)
        ]
        tokens = sum(yields)
        speed = tokens / seconds
        for index, sequence in enumerate(batch):
            is_due = may_begin or sequence.number in copying
            if not is_due or _fixed_depth(sequence, settings) is not None:
                continue
            drafts, worth = self._ngram_drafts(sequence)
            if not drafts:
                continue
            others, base = tokens - yields[index], rows - depth
            speeds = [
                (others + worth[n]) / (drafting + costs.seconds(Work(0, base + n), size))
                for n in range(1, len(worth))
            ]
            width = speeds.index(max(speeds)) + 1
            # A wrong guess is soon corrected, but in a plain batch it costs every request.
            doubt = costs.doubt(Work(0, base + width)) if is_plain_batch else 0
            if speeds[width - 1] > speed * (1 + doubt):
                speed, tokens, rows = speeds[width - 1], others + worth[width], base + width
                plans[index] = DraftChoice("copy", ngram_drafts=tuple(drafts[:width]))
                self._copying.add(sequence.number)

    def _ngram_drafts(self, sequence: SequenceState) -> tuple[list[int], list[float]]:
        """The drafts on offer, and the tokens that a round yields with 0, 1, ... of them."""
        match = sequence.match = sequence.ngrams.match(self._replies)
        if not match:
            return [], []
        room = min(sequence.remaining - 1, self._controller.cap(len(sequence.token_ids)))
        drafts = continuation(match, min(room, MAX_DRAFTS))
        chances = sequence.policy.matches[match.earlier].chances()
        classes = match_classes(match.length)[: len(drafts)]
        return drafts, expected_tokens(chances[each] for each in classes)

    def _with_cutoff(self, sequence: SequenceState, costs: Costs, plan: DraftChoice) -> DraftChoice:
        """A lone round goes on for as long as the drafter is sure, at any depth that is allowed."""
        allowed = self._controller.depths(len(sequence.token_ids))
        deepest = min(next(d for d in allowed if d + 1 not in allowed), sequence.remaining - 1)
        if deepest < plan.depth or not costs.can_compare():
            return plan
        terms = sequence.number, plan.depth, deepest, self._controller.steps // RUN
        if terms != self._cutoff[0]:
            chances, seconds = sequence.policy.head.chances()[:deepest], costs.rounds(deepest, 1)
            speed = expected_tokens(chances)[plan.depth] / seconds[plan.depth]
            least = thresholds(chances, seconds, speed)
            self._cutoff = terms, Cutoff(sequence.policy.margin.chances(), least)
        return DraftChoice(plan.why, deepest, self._cutoff[1])

    def may_overlap(self, sequence: SequenceState, settings: Settings) -> bool:
        """Whether its next step can be planned before the host has seen its latest token."""
        # Overlap can delay n-gram drafts by one step, which would make a run at a fixed depth
        # depend on what else is running.
        repeatable = not (_fixed_depth(sequence, settings) and settings.context_drafts)
        return repeatable and not sequence.request.is_masked and sequence.remaining > 1

    def behind(self, batch: Sequence[SequenceState], settings: Settings) -> list[SequenceState]:
        """The sequences whose backlog the draft model should prefill, which takes time."""
        behind = [
            each
            for each in batch
            if each.backlog > _SHORT_BACKLOG and each.remaining > 1 and each.drafter_fits
        ]
        controller, fixed = self._controller, {s: _fixed_depth(s, settings) for s in behind}
        if None not in fixed.values():
            return [each for each in behind if fixed[each]]
        chooser = self._chooser(batch)
        every = controller.estimates_for(chooser, [each.policy for each in batch])
        best = max(
            every[depth].tokens_per_second / (1 + chooser.costs.doubt(Work(depth)))
            for depth in controller.depths(0)
        )
        saved, price = 1 / every[0].tokens_per_second - 1 / best, min(self._catch_ups, default=0)
        is_probe = price * sum(each.backlog for each in behind) <= chooser.spare_seconds

        def pays(sequence: SequenceState) -> bool:
            if fixed[sequence] is not None:
                return bool(fixed[sequence])
            if not controller.adaptive:
                return controller.start_depth > 0
            repays = price * sequence.backlog < saved * self._tokens_left(sequence)
            return (is_probe or repays) and sequence.drafter_knows_script

        return list(filter(pays, behind))

    def caught_up(self, batch: Sequence[SequenceState], tokens: int, seconds: float) -> None:
        self._catch_ups.append(seconds / tokens)
        self._chooser(batch).spend(seconds)

    def _tokens_left(self, sequence: SequenceState) -> int:
        """The further tokens that four in five replies get, once they have come this far."""
        written = sequence.num_output_tokens
        further = sorted(each - written for each in self._reply_lengths if each > written)
        likely = further[len(further) // 5] if len(further) > 3 else 8 + written // 4
        return min(sequence.remaining, likely)

    def plain_seconds(self, batch: Sequence[SequenceState]) -> float:
        return self._chooser(batch).costs.seconds(PLAIN, len(batch))

    def _chooser(self, batch: Sequence[SequenceState]) -> Chooser:
        return self._controller.chooser(len(batch), *_situation(batch))

    def learn(
        self, sequence: SequenceState, plan: DraftChoice, output: RunnerOutput, new_ids: list[int]
    ) -> None:
        """Count a round's drafts. `new_ids` has joined the sequence's tokens."""
        policy, match, sequence.match = sequence.policy, sequence.match, None
        if plan.depth:
            policy.head.observe(range(output.num_verified), output.num_accepted)
            policy.margin.observe(map(margin_class, output.margins), output.num_accepted)
        if match:  # The text judges n-gram drafts for nothing, also those that were not verified.
            agrees = [*map(eq, match.text[match.source : match.source + len(new_ids)], new_ids)]
            classes = match_classes(match.length)[: len(agrees)]
            policy.matches[match.earlier].observe(classes, [*agrees, False].index(False))
        if sequence.finish_reason:
            self._reply_lengths.append(sequence.num_output_tokens)

    def learn_cost(
        self,
        rounds: Sequence[tuple[SequenceState, DraftChoice, RunnerOutput]],
        seconds: float,
        *,
        timed: bool,
    ) -> None:
        """`timed` says that the step did nothing but its rounds."""
        batch = [sequence for sequence, _, _ in rounds]
        depths = {output.num_verified * bool(plan.depth) for _, plan, output in rounds}
        ngram_drafts = sum(len(plan.ngram_drafts) for _, plan, _ in rounds)
        work = Work(depths.pop(), ngram_drafts) if timed and len(depths) == 1 else None
        tokens = sum(output.num_accepted + 1 for _, _, output in rounds)
        context, masked = _situation(batch)
        policies = [each.policy for each in batch]
        self._controller.observe(policies, context, work, tokens, seconds * timed, masked=masked)


def _within_reach(sequence: SequenceState, depth: int, why: DepthReason) -> DraftChoice:
    if sequence.backlog > _SHORT_BACKLOG:
        return DraftChoice("drafter behind")
    if depth and why != "fixed" and not sequence.drafter_knows_script:
        return DraftChoice("nothing to draft")
    reach = min(depth, sequence.remaining - 1)  # A round also yields the target's own token.
    return DraftChoice(why if reach or not depth else "nothing to draft", reach)


def _fixed_depth(sequence: SequenceState, settings: Settings) -> int | None:
    asked = sequence.request.draft_block_size
    return settings.draft_block_size if asked is None else asked


def _situation(batch: Sequence[SequenceState]) -> tuple[int, bool]:
    """The batch's mean length of context, and whether a grammar masks any of it."""
    context = sum(sequence.num_computed_tokens for sequence in batch) // len(batch)
    return context, any(sequence.request.is_masked for sequence in batch)
