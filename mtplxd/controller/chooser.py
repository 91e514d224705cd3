"""The `expected_value` rule: the depth with the most tokens a second, and probes of the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from mtplxd.controller.costs import FEW, MEMORY, NOISE, PLAIN, PLENTY, Costs, Work
from mtplxd.controller.defaults import Start
from mtplxd.controller.value import Estimate, accepted_share, break_even

RUN = 6  # steps from one choice to the next, and in a probe
_STEADY_SECONDS, _URGENT_GAIN = 5.0, 0.25  # This soon after a change, another must gain this much.
_LEAST_GAIN = 0.02
_HORIZON = 60  # steps of the gain that a probe may find, which count against its price
_PROBE_SHARE = 0.005  # of the running time may be lost to probes


@dataclass(frozen=True)
class Decision:
    """A change of depth, such as "D3 → D1: 31% accepted, break-even 42%". Probes are none."""

    previous: int
    depth: int
    reason: str


class Chooser:
    """The depth of batches of about one size and length of context."""

    def __init__(self, start: Start, depth: int) -> None:
        self.costs, self.depth = Costs(start, depth), depth
        self.probe: int | None = None  # the depth that is being tried instead
        self.steps = 0
        self.spare_seconds = -inf  # of credit, beyond the price of the next probe
        self.credit = 0.0  # seconds that probes may lose
        self._probed = -inf  # the step at which the latest probe began
        self._longest = inf  # A step that takes longer has stalled.
        self._is_brief = False  # whether it ends with its first loss
        self._steady_seconds, self._speed = inf, 1.0

    def estimates(self, tokens: Sequence[float], sequences: int) -> list[Estimate]:
        """Each depth's worth, from the tokens that a round yields at that depth."""
        costs, found = self.costs, []
        rounds = costs.rounds(len(tokens) - 1, sequences)
        plain, timed = rounds[0], {each.work for each in costs.recent.copy()}
        for depth, (each, seconds) in enumerate(zip(tokens, rounds, strict=True)):
            is_known = depth and min(costs.timings(Work(depth)), costs.timings(PLAIN)) >= FEW
            found.append(
                Estimate(
                    depth,
                    seconds,
                    Work(depth) in timed or costs.is_measured(Work(depth)),
                    sequences * each / seconds,
                    accepted_share(each, depth) if depth else None,
                    break_even(seconds / plain, depth) if depth else None,
                    each * plain > seconds if is_known else None,
                )
            )
        return found

    def decide(self, allowed: dict[int, Estimate], sequences: int) -> Decision | None:
        """Change to a faster depth. A deeper one must have been timed, and beat its doubt."""
        # One hard passage must not keep the next requests plain.
        old, held = self.depth, self.depth > 0 and self._steady_seconds < _STEADY_SECONDS

        def worth(depth: int) -> float:
            doubt = self.costs.doubt(Work(depth)) if depth > old else _LEAST_GAIN
            urgent = _URGENT_GAIN if depth else _URGENT_GAIN / 2
            margin = 0.0 if depth == old else max(doubt, urgent * held)
            return allowed[depth].tokens_per_second / (1 + margin)

        timed = [d for d in allowed if d <= old or self.costs.timings(Work(d)) >= FEW]
        self.depth = best = max(timed, key=worth)
        self._speed = allowed[best].tokens_per_second
        if best == old:
            return None
        self.costs.settle(best)
        self._steady_seconds, why = 0.0, "too little memory at this length of context"
        if old in allowed:
            deeper = allowed[max(old, best)]
            why = f"{deeper.acceptance:.0%} accepted, break-even {deeper.break_even:.0%}"
            if best < old and deeper.tokens_per_second > allowed[0].tokens_per_second:
                why += f", but D{best} is {self._speed / deeper.tokens_per_second - 1:.0%} faster"
        batch = f" for {sequences} requests" if sequences > 1 else ""
        return Decision(old, best, f"D{old} → D{best}{batch}: {why}")

    def plan_probe(
        self, allowed: dict[int, Estimate], interval: int, *, alone: bool, ready: bool
    ) -> None:
        """Try the depth that is likeliest to be faster after all, once the credit covers that."""
        costs, plain = self.costs, allowed[0].seconds
        self.spare_seconds, self._longest = -inf, 3 * max(e.seconds for e in allowed.values())
        self._probed = self.steps - interval if self._probed == -inf else self._probed
        if self.steps < self._probed + RUN + interval or not costs.can_compare():
            return

        def hope(depth: int) -> float:
            return allowed[depth].tokens_per_second * (1 + min(2 * costs.doubt(Work(depth)), NOISE))

        def is_open(depth: int) -> bool:
            if costs.timings(Work(depth)) < FEW and (alone or abs(depth - self.depth) == 1):
                return True
            if alone and not self.depth:  # Plain steps cannot show that the text has turned easy.
                return allowed[depth].seconds < (depth + 1) * plain
            return costs.timings(Work(depth)) < PLENTY and hope(depth) > self._speed

        if self.depth and costs.timings(PLAIN) < FEW:  # Every break-even rests on plain decoding.
            self.probe, self._probed, self._is_brief = 0, self.steps, False
        elif others := [depth for depth in allowed if depth != self.depth and is_open(depth)]:
            other = allowed[max(others, key=hope)]
            gain = hope(other.depth) / self._speed - 1
            # A depth that is known to be slower gets only a look at the text.
            is_brief = gain < 0 and costs.timings(Work(other.depth)) >= FEW
            loss = (1 if is_brief else RUN) * (1 - other.tokens_per_second / self._speed)
            self.spare_seconds = self.credit - other.seconds * (loss - _HORIZON * max(0, gain))
            if self.spare_seconds >= 0 and ready:
                self.probe, self._probed, self._is_brief = other.depth, self.steps, is_brief

    def spend(self, seconds: float) -> None:
        """Pay for a draft model's prefill, as far as it was done for a probe's sake."""
        seconds = min(seconds, max(0, self.spare_seconds))
        self.credit, self.spare_seconds = self.credit - seconds, self.spare_seconds - seconds

    def observe(self, tokens: int, seconds: float) -> None:
        """Count a step. A probe pays for what it really lost."""
        self.steps += 1
        self._steady_seconds += seconds
        self.credit += _PROBE_SHARE * seconds
        self.credit -= self.credit / (MEMORY if self.credit > 0 else 5 * _HORIZON)
        if self.probe is not None:
            usual = tokens / self._speed
            self.credit -= min(seconds, self._longest) - usual
            if self.steps >= self._probed + RUN or (self._is_brief and seconds > usual):
                self.probe = None
