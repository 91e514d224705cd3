"""Shares out each step's rows: the rule, with a start, some steadiness and probes around it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mtplxd.controller.copying import COPY_WIDTHS
from mtplxd.controller.costs import Costs, Curve, Work, at_depths, context_band, size_band
from mtplxd.controller.probes import Probe, Schedule
from mtplxd.controller.sharing import Bid, Shares, at_depth, best_shares, each_depth, fixed_shares
from mtplxd.settings import Settings

Source = Literal["setting", "tuned", "hardware", "model"]

START_ROUNDS = 4  # at the starting depth, before the estimates take over
STEADY_STEPS = 4  # for which a clear choice stands, as choosing takes time too
# Waiting for a draft's margin takes some 0.3 ms on a CPU. Stopping a round early wins that back
# only in a step that takes this long.
SLOW_SECONDS = 0.025
SWITCH_GAIN = 1.01  # a smaller gain is not worth a change of depth
COPY_SHARE = 0.7  # of a draft's cost is the target's, which a copied draft pays too
BLOCK_COST = 0.25  # a guess at a block drafter's pass, in plain steps


@dataclass(frozen=True)
class Start:
    """What is known before the first round, from a tuned profile or the hardware table."""

    depth: int = 2
    source: Source = "model"
    plain_seconds: float = 0.02
    round_cost: Sequence[float] = (1.0, 1.2)  # by depth, in plain steps; continued in a line
    acceptance: Sequence[float] = ()
    ruled_out: frozenset[int] = frozenset()
    head_pays: bool = True
    in_blocks: bool = False  # The drafter costs the same at any depth.


@dataclass(frozen=True)
class Decision:
    """A change of depth, such as "D3 → D1: 31% accepted, break-even 42%". Probes are none."""

    previous: int
    depth: int
    reason: str


class Allocation(NamedTuple):
    """The drafts that each request gets in one step, and why."""

    shares: Shares
    curve: Curve
    reason: Literal["pays", "probe", "fixed"]
    depth: int  # the best for all of the requests alike
    deepest: int = 0  # up to which every depth is allowed
    decision: Decision | None = None

    @property
    def is_free(self) -> bool:
        """Whether the counts are a best guess. A probe's or a setting's are run as they are."""
        return self.reason == "pays"

    @property
    def is_slow(self) -> bool:
        """Whether the step takes long enough to be worth watching its drafts one by one."""
        return self.curve.seconds(*self.shares.work) >= SLOW_SECONDS


@dataclass
class _Regime:
    """The state for batches of about one size."""

    depth: int | None = None  # the best for all of their requests alike
    stands: tuple[range, int] = range(0), 0  # for these steps, in this band of context
    probe: Probe | None = None
    # By band of context, since each has its own costs to find out.
    schedules: defaultdict[int, Schedule] = field(default_factory=lambda: defaultdict(Schedule))
    timed: set[int] = field(default_factory=set)


class Allocator:
    """Decides in each step how many drafts each request gets, from costs and acceptance."""

    def __init__(
        self,
        max_depth: int,
        settings: Settings,
        start: Start,
        depth_cap: Callable[[int], int] | None,
    ) -> None:
        self.max_depth = max_depth
        self.settings = settings
        self.start = start
        self.costs = Costs(
            _initial_rounds(start, max_depth),
            measured=start.source == "tuned",
            in_blocks=start.in_blocks,
        )
        self.steps = 0
        self.resumed = False
        self.sequences = 1  # in the latest step
        self._depth_cap = depth_cap
        self._regimes: defaultdict[int, _Regime] = defaultdict(_Regime)
        self._last_work: Work | None = None

    @property
    def start_depth(self) -> int:
        chosen = self.settings.adaptive_ev_base_depth
        wanted = self.start.depth if chosen is None else chosen
        return max(depth for depth in self.depths(0) if depth <= wanted)

    @property
    def source(self) -> Source:
        return self.start.source if self.settings.adaptive_ev_base_depth is None else "setting"

    @property
    def adaptive(self) -> bool:
        if self.settings.adaptive_policy is None:
            return self.start.head_pays or self.source == "setting"
        return self.settings.adaptive_policy == "expected_value"

    @property
    def warm_steps(self) -> int:
        """Steps since the warm-up ended; negative during it."""
        return self.steps - self.settings.adaptive_ev_warmup_full_depth_cycles

    def depth(self, sequences: int, masked: bool = False) -> int:
        """The depth on which batches of this size have settled, probes aside."""
        regime = self._regimes.get(size_band(sequences, masked))
        return self.start_depth if regime is None or regime.depth is None else regime.depth

    def has_timed(self, sequences: int, depth: int) -> bool:
        regime = self._regimes.get(size_band(sequences))
        return regime is not None and depth in regime.timed

    def cap(self, context_tokens: int, most: int) -> int:
        """`most`, or as many drafts as memory allows."""
        return min(most, self._depth_cap(context_tokens)) if self._depth_cap else most

    def depths(self, context_tokens: int) -> list[int]:
        """The depths that may be chosen."""
        deepest = self.cap(context_tokens, self.max_depth)
        return [depth for depth in range(deepest + 1) if depth not in self.start.ruled_out]

    def curve(self, sequences: int, context_tokens: int, masked: bool = False) -> Curve:
        if self.settings.adaptive_verify_cost_feedback:
            return self.costs.at(size_band(sequences, masked), context_tokens)
        return self.costs.fixed

    def plain_seconds(self, sequences: int) -> float:
        return self.costs.nearest(size_band(sequences), 0).seconds(sequences, sequences)

    def scripted_depth(self, context_tokens: int) -> int | None:
        """The depth that the settings or the start dictate, if they do."""
        if self.adaptive and self.warm_steps < 0:
            return self.depths(context_tokens)[-1]
        if self.adaptive and (self.resumed or self.warm_steps >= START_ROUNDS):
            return None
        return max(depth for depth in self.depths(context_tokens) if depth <= self.start_depth)

    def allocate(
        self,
        bids: Sequence[Bid],
        context_tokens: int,
        *,
        masked: bool = False,
        probing: bool = True,
    ) -> Allocation:
        """How many drafts each bid gets in the next step. `context_tokens` is their mean."""
        curve, base = self.curve(len(bids), context_tokens, masked), fixed_shares(bids)
        copying = any(bid.copied and not bid.fixed for bid in bids)
        copies = best_shares(base, bids, curve, 0) if copying else base
        if not any(bid.asks_the_drafter for bid in bids):
            return Allocation(copies, curve, "fixed", self.depth(len(bids), masked))
        if (scripted := self.scripted_depth(context_tokens)) is not None:
            return Allocation(at_depth(copies, bids, scripted), curve, "fixed", self.start_depth)

        regime, depths = self._regimes[size_band(len(bids), masked)], self.depths(context_tokens)
        depth, decision = self.depth(len(bids), masked), None
        band = context_band(context_tokens)
        if self.steps in regime.stands[0] and band == regime.stands[1] and depth in depths:
            shares = at_depth(copies, bids, depth)
        else:
            alike = each_depth(copies, bids, depths)
            depth, decision = self._follow_best(depth, alike, curve)
            regime.depth = depth
            if probing and (probe := self._probe(regime, context_tokens, bids, alike, curve)):
                return Allocation(alike[probe.depth], curve, "probe", depth, decision=decision)
            shares = alike[depth]
            uneven = shares
            if len(bids) > 1:  # A further pass of the drafter is dear if few requests share it.
                limits = {depths[-1]} if curve.in_blocks else {depth or 1, depth + 1}
                options = (best_shares(base, bids, curve, most) for most in limits)
                uneven = max(options, key=lambda option: option.speed(curve))
            counts = {n for n, bid in zip(uneven.counts, bids, strict=True) if bid.asks_the_drafter}
            if uneven.speed(curve) > SWITCH_GAIN * shares.speed(curve) and counts <= {*depths}:
                shares = uneven
            elif depth if len(bids) == 1 else not any(counts):
                regime.stands = range(self.steps, self.steps + STEADY_STEPS), band
        deepest = next(each for each in depths if each + 1 not in depths)
        # A round that may stop anywhere could verify a depth that is ruled out.
        reason: Literal["pays", "fixed"] = "pays" if shares.work.passes <= deepest else "fixed"
        return Allocation(shares, curve, reason, depth, deepest, decision)

    def observe(
        self,
        work: Work,
        accepted: int,
        seconds: float | None,
        context_tokens: int,
        *,
        masked: bool = False,
    ) -> None:
        """Note a step. `accepted` counts the drafter's drafts; `seconds` is None if unknown."""
        last, self._last_work, self.sequences = self._last_work, work, work.sequences
        self.steps += 1
        copied = not work.passes and work.rows > work.sequences
        # The first of a run of plain steps is not pipelined, and the first to draft again pays for
        # the head's catching up. Neither shows what its work costs.
        settled = last and (last.passes if work.passes else last.rows == last.sequences)
        size = size_band(work.sequences, masked)
        timed = self.costs.observe(
            work, seconds if settled or copied else None, size, context_tokens
        )
        regime = self._regimes[size]
        if copied and work.sequences == 1:
            regime.probe = None
            return
        depth = round(work.draft_rows / work.sequences)
        if regime.probe and work.passes == regime.probe.depth:
            depth = work.passes
        if timed:
            regime.timed.add(depth)
        schedule = regime.schedules[context_band(context_tokens)]
        schedule.ran(depth, timed=timed, probing=regime.probe is not None)
        if regime.probe and regime.depth == 0 and work.sequences > 1 and seconds:
            plain = self.curve(work.sequences, context_tokens, masked).seconds(
                *Work.at_depth(0, work.sequences)
            )
            schedule.repay(seconds / plain - 1 - accepted / work.sequences)
        if regime.probe and not regime.probe.goes_on(depth, accepted // work.sequences, timed):
            regime.probe = None

    def _follow_best(
        self, old: int, alike: dict[int, Shares], curve: Curve
    ) -> tuple[int, Decision | None]:
        speeds = {depth: shares.speed(curve) for depth, shares in alike.items()}
        best = max(speeds, key=speeds.__getitem__)
        if old in speeds and speeds[best] < SWITCH_GAIN * speeds[old]:
            return old, None
        sequences = alike[0].work.sequences
        why = "too little memory at this length of context"
        if old in speeds:
            share, needed = acceptance_and_break_even(alike[max(old, best)], alike[0], curve)
            why = f"{share:.0%} accepted, break-even {needed:.0%}"
            if best < old and share > needed:
                why += f", but D{best} is {speeds[best] / speeds[old] - 1:.0%} faster"
        batch = f" for {sequences} requests" if sequences > 1 else ""
        return best, Decision(old, best, f"D{old} → D{best}{batch}: {why}")

    def _probe(
        self,
        regime: _Regime,
        context_tokens: int,
        bids: Sequence[Bid],
        alike: dict[int, Shares],
        curve: Curve,
    ) -> Probe | None:
        interval = self.settings.adaptive_ev_exploration_interval
        schedule = regime.schedules[context_band(context_tokens)]
        if regime.probe is None and schedule.due(interval):
            regime.probe = schedule.pick(regime.depth or 0, bids, alike, curve)
        if regime.probe and regime.probe.depth not in alike:
            regime.probe = None
        return regime.probe


def acceptance_and_break_even(shares: Shares, without: Shares, curve: Curve) -> tuple[float, float]:
    """The share of the drafter's drafts that is accepted, and that at which they gain nothing."""
    drafts = max(1, shares.work.rows - without.work.rows)
    needed = without.speed(curve) * curve.seconds(*shares.work) - without.tokens
    return (shares.tokens - without.tokens) / drafts, max(0.0, needed / drafts)


def _initial_rounds(start: Start, max_depth: int) -> list[float]:
    known = start.round_cost
    *_, last, beyond = at_depths(known, len(known))
    row, head = COPY_SHARE * (beyond - last), at_depths(known, max_depth)
    if start.in_blocks and start.source == "tuned":
        head[1:] = at_depths(known[1:], max_depth - 1)
        row = max(0.02, (head[-1] - head[1]) / max(1, max_depth - 1))
    elif start.in_blocks:  # The table's costs are those of a head.
        head[1:] = [1 + BLOCK_COST + row * depth for depth in range(1, max_depth + 1)]
    copies = [1 + row * width for width in COPY_WIDTHS]
    return [start.plain_seconds * cost for cost in head + copies]
