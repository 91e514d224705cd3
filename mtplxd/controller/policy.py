"""One request's choices: each round, whatever is expected to give the most tokens a second."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp
from typing import TYPE_CHECKING

from mtplxd.controller.acceptance import Acceptance
from mtplxd.controller.copying import COPY_WIDTHS, MAX_COPY_WIDTH, copy_classes
from mtplxd.controller.costs import NEW_REQUEST, Curve
from mtplxd.controller.probes import Probe
from mtplxd.controller.value import accepted_share, break_even, expected_tokens

if TYPE_CHECKING:
    from mtplxd.controller.controller import DepthController

START_ROUNDS = 4  # at the starting depth, before the estimates take over
COAST_ROUNDS = 8  # plain steps bring no news of the text, so a choice of them stands this long
SWITCH_GAIN = 1.01  # a smaller gain is not worth a change of depth
COPY_GAIN = 1.03
COPY_SIGMAS = 0.5  # standard deviations of a copy's cost


@dataclass(frozen=True)
class Decision:
    """A change of depth, such as "D3 → D1: 31% accepted, break-even 42%". Probes are none."""

    previous: int
    depth: int
    reason: str


class Policy:
    def __init__(self, controller: "DepthController", depth: int) -> None:
        self.depth = depth
        self.context_tokens = 0
        self.head = Acceptance(controller.head_record)
        self._copy = Acceptance(controller.copy_record)
        self._controller = controller
        self._rounds = 0
        self._coast_until, self._coast_settings = 0, controller.settings
        self._probe: Probe | None = None
        self._last_kind: int | None = None
        self._decision: Decision | None = None

    def choose(self, context_tokens: int) -> int:
        """The number of tokens that the head should draft in this round."""
        controller = self._controller
        if self._rounds < self._coast_until and self._coast_settings is controller.settings:
            return 0
        depths = controller.depths(context_tokens)
        if (scripted := self._scripted_depth(depths)) is not None:
            return scripted
        curve = controller.curve(context_tokens)
        self._follow_best(depths, curve)
        interval = controller.settings.adaptive_ev_exploration_interval
        if self._probe is None and controller.probes.due(interval):
            self._probe = controller.probes.pick(self.depth, depths, curve, self.head)
        if self._probe and self._probe.depth not in depths:
            self._probe = None
        if self._probe:
            return self._probe.depth
        if not self.depth:
            self._coast_until = self._rounds + min(COAST_ROUNDS, interval)
            self._coast_settings = controller.settings
        return self.depth

    def observe(
        self, *, depth: int, accepted: int, seconds: float | None, context_tokens: int
    ) -> None:
        """Note a round of the head, or a plain step. `seconds` is its own time, if known."""
        last, head_kinds = self._last_kind, range(1, self._controller.max_depth + 1)
        # The first round of plain steps is not pipelined, and the first to draft again pays for
        # the head's catching up. Neither shows what its depth costs.
        settled = last in head_kinds if depth else last == 0
        if depth:
            self.head.observe(range(depth), accepted)
        timed = self._finish(depth, accepted, seconds if settled else None, context_tokens)
        self._controller.probes.ran(depth, timed=timed, probing=self._probe is not None)
        if self._probe and not self._probe.goes_on(depth, accepted, timed):
            self._probe = None

    def choose_copy(
        self, *, context_tokens: int, head_depth: int, available: int, match_length: int
    ) -> int:
        """How many of `available` drafts from the context to use instead of the head's, or 0."""
        controller = self._controller
        curve, chances = controller.curve(context_tokens), self._copy.chances()
        most = controller.cap(context_tokens, min(available, MAX_COPY_WIDTH))
        tokens = expected_tokens([chances[index] for index in copy_classes(match_length, most)])
        speed, kind, width = max(
            (
                (tokens[width] / curve.seconds[kind], kind, width)
                for kind, width in enumerate(COPY_WIDTHS, controller.max_depth + 1)
                if width <= most
            ),
            default=(0.0, 0, 0),
        )
        # A copy must beat the best depth, not a probe of a worse one.
        rival = self.depth if self._probe else head_depth
        rival_speed = expected_tokens(self.head.chances()[:rival])[-1] / curve.seconds[rival]
        # Copies cannot be probed at will. Instead, the side that was not timed last gets the
        # benefit of the doubt, so that a close call is tried both ways until it is settled.
        favour = -COPY_SIGMAS if curve.last_timed > controller.max_depth else COPY_SIGMAS
        speed *= exp(favour * curve.doubt(kind, rival))
        return width if speed > COPY_GAIN * rival_speed else 0

    def observe_copy(
        self,
        *,
        drafted: int,
        accepted: int,
        seconds: float | None,
        match_length: int,
        context_tokens: int,
    ) -> None:
        """Note a round whose drafts came from the context."""
        self._copy.observe(copy_classes(match_length, drafted), accepted)
        # A grammar or the end of the reply may have cut the copy to a width that has no price.
        narrower = sum(width < drafted for width in COPY_WIDTHS[:-1])
        timed = seconds if drafted in COPY_WIDTHS else None
        self._probe = None
        self._finish(self._controller.max_depth + 1 + narrower, accepted, timed, context_tokens)

    def observe_unused_copy(
        self, *, proposed: Sequence[int], written: Sequence[int], match_length: int
    ) -> None:
        """Note how a copy that was turned down would have fared. This costs no probe."""
        agrees = [guess == token for guess, token in zip(proposed, written, strict=False)]
        accepted = [*agrees, False].index(False)
        self._copy.observe(copy_classes(match_length, len(agrees)), accepted)

    def take_decision(self) -> Decision | None:
        """The latest change of depth, once."""
        decision, self._decision = self._decision, None
        return decision

    def _scripted_depth(self, depths: Sequence[int]) -> int | None:
        controller = self._controller
        warmup = controller.settings.adaptive_ev_warmup_full_depth_cycles
        if controller.adaptive and controller.rounds < warmup:
            return depths[-1]
        if controller.source == "setting":
            starting = min(self._rounds, controller.rounds - warmup) < START_ROUNDS
        else:
            starting = not controller.resumed and controller.rounds - warmup < START_ROUNDS
        if starting or not controller.adaptive:
            self.depth = max(depth for depth in depths if depth <= controller.start_depth)
            return self.depth
        return None

    def _follow_best(self, depths: Sequence[int], curve: Curve) -> None:
        tokens, seconds = expected_tokens(self.head.chances()), curve.seconds
        speeds = [count / cost for count, cost in zip(tokens, seconds, strict=False)]
        best, old = max(depths, key=speeds.__getitem__), self.depth
        if old in depths and speeds[best] < SWITCH_GAIN * speeds[old]:
            return
        judged = max(old, best)
        share = accepted_share(tokens[judged], judged)
        needed = break_even(seconds[judged] / seconds[0], judged)
        why = f"{share:.0%} accepted, break-even {needed:.0%}"
        if old not in depths:
            why = "too little memory at this length of context"
        elif best < old and share > needed:
            why += f", but D{best} is {speeds[best] / speeds[old] - 1:.0%} faster"
        self.depth, self._decision = best, Decision(old, best, f"D{old} → D{best}: {why}")

    def _finish(self, kind: int, accepted: int, seconds: float | None, context_tokens: int) -> bool:
        """Count a round of any kind. Says whether its time was of use."""
        controller = self._controller
        if not self._rounds:
            controller.costs.at(context_tokens).loosen(NEW_REQUEST)
        self.head.advance(accepted + 1)
        self._copy.advance(accepted + 1)
        controller.rounds += 1
        self._rounds += 1
        self._last_kind, self.context_tokens = kind, context_tokens
        return controller.costs.observe(kind, seconds, context_tokens)
