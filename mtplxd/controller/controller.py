"""One model's depth controller, and each request's view of it."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

import structlog

from mtplxd.controller.acceptance import MATCH_CHANCES, Acceptance, RequestAcceptance
from mtplxd.controller.chooser import RUN, Chooser, Decision
from mtplxd.controller.costs import FEW, PLAIN, PLENTY, WIDTHS, Costs, Work
from mtplxd.controller.cutoff import MARGIN_CHANCES
from mtplxd.controller.defaults import Start
from mtplxd.controller.store import Learned, LearnedCosts
from mtplxd.controller.value import Estimate, expected_tokens
from mtplxd.schema.controls import DepthSource
from mtplxd.settings import Settings

_SHORT_CONTEXT = 2048  # Each doubling beyond this has costs of its own.
_START_ROUNDS = 4  # of each request, at a starting depth that the user has set

log = structlog.get_logger()


class Choice(NamedTuple):
    """The depth of one step, for all of its requests."""

    depth: int
    reason: Literal["pays", "too dear", "probe", "fixed"]


class _Kind(NamedTuple):
    """The batches that share a `Chooser`."""

    size: int = 0  # for 1, 2, 3 to 4, 5 to 8 requests and so on
    context: int = 0
    masked: bool = False  # by a grammar
    learns: bool = True


class Policy:
    """One request's view of the controller: its acceptance, and its rounds if it runs alone."""

    def __init__(self, controller: "DepthController") -> None:
        self.head, self.margin, *self.matches = map(RequestAcceptance, controller.acceptance)
        self.rounds = 0
        self._controller = controller

    def choose(self, context_tokens: int) -> int:
        """The number of tokens to draft in this round."""
        return self._controller.choose([self], context_tokens).depth

    def observe(
        self, *, depth: int, accepted: int, seconds: float | None, context_tokens: int
    ) -> None:
        """Note a round, or a plain step. `seconds` is its own time, if that is known."""
        self.head.observe(range(depth), accepted)
        self._controller.observe([self], context_tokens, Work(depth), accepted + 1, seconds or 0)


class DepthController:
    """The chooser of one loaded model's depths. It learns across requests, each by a `Policy`."""

    def __init__(
        self,
        max_depth: int,
        settings: Settings | None = None,
        start: Start | None = None,
        *,
        depth_cap: Callable[[int], int] | None = None,
    ) -> None:
        """`depth_cap` gives the most drafts that fit in memory at a length of context."""
        self.max_depth, self.settings = max_depth, settings or Settings()
        self.cap = depth_cap or (lambda context_tokens: 1 << 30)
        self.store: Callable[[Learned], None] | None = None
        self.on_decision: Callable[[Decision], None] = lambda decision: None
        self.steps = self._saved_steps = 0
        self._start = start = start or Start()
        head = Acceptance(self._by_depth(start.acceptance), start.source == "tuned", in_line=True)
        # The last two are for matches in a request's own text, and in earlier replies.
        self.acceptance = [head, *map(Acceptance, (MARGIN_CHANCES, MATCH_CHANCES, MATCH_CHANCES))]
        self._choosers: dict[_Kind, Chooser] = {}
        self._latest: tuple[Chooser, Sequence[Policy]] | None = None
        self._decided: tuple[int, object] = (0, None)  # at which step, and for whom
        self._last: tuple[Work | None, float] = (None, 0.0)
        self._shapes: set[tuple[Work, int]] = set()  # The first use of each may compile kernels.
        self._has_told = False

    @property
    def start_depth(self) -> int:
        chosen = self.settings.adaptive_ev_base_depth
        wanted = self._start.depth if chosen is None else chosen
        return max(depth for depth in self.depths(0) if depth <= wanted)

    @property
    def source(self) -> DepthSource:
        """Where the starting depth came from."""
        return self._start.source if self.settings.adaptive_ev_base_depth is None else "setting"

    @property
    def adaptive(self) -> bool:
        """Whether the depth may leave its start. After an AR verdict, only if the user asks."""
        if self.settings.adaptive_policy is None:
            return self.source != "tuned" or self._start.depth > 0
        return self.settings.adaptive_policy == "expected_value"

    @property
    def depth(self) -> int:
        """The depth on which batches like the latest have settled, probes aside."""
        return self._latest[0].depth if self._latest and self.adaptive else self.start_depth

    def depths(self, context_tokens: int) -> list[int]:
        """The depths that may be chosen."""
        deepest = min(self.max_depth, self.cap(context_tokens))
        return [depth for depth in range(deepest + 1) if depth not in self._start.ruled_out]

    def start_request(self) -> Policy:
        return Policy(self)

    def chooser(self, sequences: int, context_tokens: int, masked: bool = False) -> Chooser:
        context = (context_tokens // _SHORT_CONTEXT).bit_length()
        learns = self.settings.adaptive_verify_cost_feedback
        kind = _Kind((sequences - 1).bit_length(), context, masked, learns)
        if kind not in self._choosers:
            self._choosers = {**self._choosers, kind: self._new_chooser(kind)}
        return self._choosers[kind]

    def choose(
        self,
        policies: Sequence[Policy],
        context_tokens: int,
        *,
        masked: bool = False,
        may_probe: bool = True,
    ) -> Choice:
        """The depth of the next step. `context_tokens` is the requests' mean."""
        chooser, settings = self.chooser(len(policies), context_tokens, masked), self.settings
        is_alone, depths = len(policies) == 1, self.depths(context_tokens)
        is_new = self.source == "setting" and is_alone and policies[0].rounds < _START_ROUNDS
        is_warm = self.steps >= settings.adaptive_ev_warmup_full_depth_cycles
        if self.adaptive and is_alone and not is_warm:
            return Choice(depths[-1], "fixed")
        if is_new or not self.adaptive:
            return Choice(max(depth for depth in depths if depth <= self.start_depth), "fixed")
        if chooser.probe not in depths:
            chooser.probe = None
        whom = chooser, policies, depths
        is_due = self.steps >= self._decided[0] + RUN or whom != self._decided[1]
        if is_due and chooser.probe is None:
            self._decided, every = (self.steps, whom), self.estimates_for(chooser, policies)
            allowed = {depth: every[depth] for depth in depths}
            if decision := chooser.decide(allowed, len(policies)):
                self._tell(decision, is_alone)
            interval = settings.adaptive_ev_exploration_interval
            chooser.plan_probe(allowed, interval, alone=is_alone, ready=may_probe)
        if chooser.probe is not None:
            return Choice(chooser.probe, "probe")
        return Choice(chooser.depth, "pays" if chooser.depth else "too dear")

    def observe(
        self,
        policies: Sequence[Policy],
        context_tokens: int,
        work: Work | None,
        tokens: int,
        seconds: float,
        *,
        masked: bool = False,
    ) -> None:
        """Note a step. `work` is None if its seconds do not show what one work costs."""
        sequences = len(policies)
        chooser = self.chooser(sequences, context_tokens, masked)
        (last, last_seconds), self._last = self._last, (work, seconds)
        self._latest, self.steps = (chooser, policies), self.steps + 1
        for policy in policies:
            policy.rounds += 1
            for acceptance in policy.head, policy.margin, *policy.matches:
                acceptance.fade()
        chooser.observe(tokens, seconds)
        if not (last and self.settings.adaptive_verify_cost_feedback):
            return
        if last.ngram_drafts:  # These end the overlap of plain steps, and the next one shows it.
            lost = seconds - chooser.costs.seconds(PLAIN, sequences) if work == PLAIN else 0
            work, seconds = last, last_seconds + lost
        elif not work or work.ngram_drafts or bool(work.depth) != bool(last.depth):
            return  # The first step after a switch overlaps no other, or wakes the drafter.
        if (work, sequences) in self._shapes and 1e-6 < seconds < 1e3:
            chooser.costs.observe(work, seconds, sequences, (sequences, context_tokens // 256))
        self._shapes.add((work, sequences))

    def estimates(self) -> list[Estimate]:
        """Each depth from 0, for the latest batch and its texts. Any thread may ask."""
        return self.estimates_for(*self._latest or (self.chooser(1, 0), [Policy(self)]))

    def estimates_for(self, chooser: Chooser, policies: Sequence[Policy]) -> list[Estimate]:
        tokens = (expected_tokens(policy.head.chances()) for policy in policies)
        return chooser.estimates([*map(fmean, zip(*tokens, strict=True))], len(policies))

    def save(self) -> None:
        """Hand what has been learned to the store, if there is one and anything is new."""
        if self.store and self.steps != self._saved_steps:
            self._saved_steps = self.steps
            self.store(self.learned())

    def learned(self) -> Learned:
        head, margin, match, _ = (each.chances for each in self.acceptance)
        costs = []
        for kind, chooser in self._choosers.items():
            if kind.learns and not kind.masked:
                known, sequences = self._measured(chooser.costs, 2**kind.size), 2**kind.size
                costs.append(
                    LearnedCosts(
                        sequences=sequences,
                        context=kind.context,
                        depth=chooser.depth,
                        by_depth=[known.get(Work(depth)) for depth in range(self.max_depth + 1)],
                        by_width=[known.get(Work(0, width)) for width in WIDTHS],
                    )
                )
        return Learned(
            costs=costs, head_acceptance=head, copy_acceptance=match, margin_acceptance=margin
        )

    def resume(self, learned: Learned) -> None:
        """Go on from an earlier run, which may have had another limit to the depth."""
        head = self._by_depth(learned.head_acceptance or self._start.acceptance)
        for index, known in enumerate((head, learned.margin_acceptance, learned.copy_acceptance)):
            if len(known) == len(self.acceptance[index].chances):
                self.acceptance[index] = Acceptance(known, measured=True)
        for each in learned.costs:
            works = [*map(Work, range(len(each.by_depth))), *(Work(0, width) for width in WIDTHS)]
            seconds = zip(works, each.by_depth + each.by_width, strict=False)
            depth = self.start_depth if each.depth is None else min(each.depth, self.max_depth)
            kind = _Kind((each.sequences - 1).bit_length(), each.context)
            self._choosers[kind] = chooser = Chooser(self._start, depth)
            chooser.costs.seed({work: cost for work, cost in seconds if cost}, each.sequences)

    def _new_chooser(self, kind: _Kind) -> Chooser:
        """Another context starts from what this size has shown. A new size starts plain."""
        start, sequences = self._start, 2**kind.size
        alike = [k for k in self._choosers if (k.size, k.learns) == (kind.size, kind.learns)]
        if alike and kind.learns:
            known = self._choosers[min(alike, key=lambda each: abs(each.context - kind.context))]
            chooser = Chooser(start, known.depth)
            chooser.costs.seed(self._measured(known.costs, sequences), sequences, timings=0)
            return chooser
        chooser = Chooser(start, 0 if kind.size else self.start_depth)
        if not kind.learns or (start.source == "tuned" and not kind.size):
            depths = range(len(start.round_cost) if kind.learns else self.max_depth + 1)
            given = {Work(d): chooser.costs.seconds(Work(d), 1) for d in depths}
            chooser.costs.seed(given, 1, 2 * FEW if kind.learns else PLENTY)
        return chooser

    def _measured(self, costs: Costs, sequences: int) -> dict[Work, float]:
        works = [*map(Work, range(self.max_depth + 1)), *(Work(0, width) for width in WIDTHS)]
        return {w: costs.seconds(w, sequences) for w in works if costs.timings(w) >= FEW}

    def _by_depth(self, chances: Sequence[float]) -> list[float]:
        """Deeper drafts are taken to fare as the deepest that is known."""
        return [*chances, *[chances[-1]] * self.max_depth][: self.max_depth]

    def _tell(self, decision: Decision, is_alone: bool) -> None:
        self.on_decision(decision)
        if is_alone and not decision.depth and not self._has_told:
            self._has_told = True
            log.info("drafting does not pay, so decoding is plain for now", why=decision.reason)
