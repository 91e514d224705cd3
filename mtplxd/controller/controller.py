"""What outlives a request: the costs, the drafters' records, the settings and the limits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from mtplxd.controller.acceptance import Record
from mtplxd.controller.copying import COPY_CHANCES, COPY_WIDTHS
from mtplxd.controller.costs import Costs, Curve
from mtplxd.controller.policy import Policy
from mtplxd.controller.probes import Schedule
from mtplxd.controller.value import accepted_share, break_even, expected_tokens
from mtplxd.settings import Settings

Source = Literal["setting", "tuned", "hardware", "model"]
Chance = Annotated[float, Field(ge=0, le=1)]
Cost = Annotated[float, Field(gt=1e-30, lt=1e30)]

GUESSED_ACCEPTANCE = 0.7
COPY_SHARE = 0.7  # of a draft's cost is the trunk's, which a copied draft pays too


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


class Learned(BaseModel):
    """What a controller needs to resume."""

    seconds: dict[Annotated[int, Field(ge=0, le=32)], list[Cost]]  # by band of context, then kind
    head_acceptance: list[Chance]
    copy_acceptance: list[Chance]


@dataclass(frozen=True)
class Estimate:
    """What the controller expects of one depth. Shares are of all the drafts in a round."""

    depth: int
    seconds: float
    measured: bool  # whether the seconds are more than a guess
    tokens_per_second: float
    acceptance: float | None
    break_even: float | None


class DepthController:
    """One for each loaded model. It learns across requests, and gives each a `Policy`."""

    def __init__(
        self,
        max_depth: int,
        settings: Settings | None = None,
        start: Start | None = None,
        *,
        depth_cap: Callable[[int], int] | None = None,
    ) -> None:
        """`depth_cap` gives the most drafts that fit in memory at a length of context."""
        self.max_depth = max_depth
        self.settings = settings or Settings()
        self._start = start = start or Start()
        self._depth_cap = depth_cap
        self.store: Callable[[Learned], None] | None = None
        # The kinds of round: the head at each depth from 0, then a copy of each width.
        drafts = [*range(max_depth + 1), *COPY_WIDTHS]
        measured = start.source == "tuned"
        self.costs = Costs(_initial_seconds(start, max_depth), drafts, measured=measured)
        known = [*start.acceptance] or [GUESSED_ACCEPTANCE]
        self.head_record = Record((known + known[-1:] * max_depth)[:max_depth], measured=measured)
        self.copy_record = Record(COPY_CHANCES, measured=False)
        self.probes = Schedule(max_depth)
        self.rounds = 0
        self.resumed = False
        self._saved_rounds = 0
        self._latest: Policy | None = None

    @property
    def start_depth(self) -> int:
        chosen = self.settings.adaptive_ev_base_depth
        wanted = self._start.depth if chosen is None else chosen
        return max(depth for depth in self.depths(0) if depth <= wanted)

    @property
    def depth(self) -> int:
        """The depth on which the latest request has settled, probes aside."""
        return self._latest.depth if self._latest else self.start_depth

    @property
    def source(self) -> Source:
        """Where the starting depth came from."""
        return self._start.source if self.settings.adaptive_ev_base_depth is None else "setting"

    @property
    def adaptive(self) -> bool:
        """Whether the depth may leave its start. After an AR verdict, only if the user asks."""
        if self.settings.adaptive_policy is None:
            return self._start.head_pays or self.source == "setting"
        return self.settings.adaptive_policy == "expected_value"

    def configure(self, settings: Settings) -> None:
        """Apply changed settings from the next round on."""
        self.settings = settings

    def start_request(self) -> Policy:
        self._latest = Policy(self, self.depth)
        return self._latest

    def cap(self, context_tokens: int, most: int) -> int:
        """`most`, or as many drafts as memory allows."""
        return min(most, self._depth_cap(context_tokens)) if self._depth_cap else most

    def depths(self, context_tokens: int) -> list[int]:
        """The depths that the policy may choose."""
        deepest = self.cap(context_tokens, self.max_depth)
        return [depth for depth in range(deepest + 1) if depth not in self._start.ruled_out]

    def curve(self, context_tokens: int) -> Curve:
        if self.settings.adaptive_verify_cost_feedback:
            return self.costs.at(context_tokens)
        return self.costs.fixed

    def estimates(self) -> list[Estimate]:
        """Each depth from 0, for the text and context of the latest request. Any thread may ask."""
        policy, learns = self._latest, self.settings.adaptive_verify_cost_feedback
        context_tokens = policy.context_tokens if policy else 0
        seconds = (self.costs.nearest(context_tokens) if learns else self.costs.fixed).seconds
        tuned = len(self._start.round_cost) if self._start.source == "tuned" else 0
        chances = policy.head.chances() if policy else self.head_record.chances()
        return [
            Estimate(
                depth,
                seconds[depth],
                depth < tuned or (learns and (self.resumed or depth in self.costs.timed)),
                tokens / seconds[depth],
                accepted_share(tokens, depth) if depth else None,
                break_even(seconds[depth] / seconds[0], depth) if depth else None,
            )
            for depth, tokens in enumerate(expected_tokens(chances))
        ]

    def save(self) -> None:
        """Hand what has been learned to the store, if there is one and anything is new."""
        if self.store and self.rounds != self._saved_rounds:
            self._saved_rounds = self.rounds
            self.store(self.learned())

    def learned(self) -> Learned:
        return Learned(
            seconds=self.costs.export(),
            head_acceptance=self.head_record.chances(),
            copy_acceptance=self.copy_record.chances(),
        )

    def resume(self, learned: Learned) -> None:
        """Go on from an earlier run. Raises ValueError if it had other depths or widths."""
        kinds = len(self.costs.fixed.seconds)
        if (
            len(learned.head_acceptance) != self.max_depth
            or len(learned.copy_acceptance) != len(COPY_CHANCES)
            or any(len(seconds) != kinds for seconds in learned.seconds.values())
        ):
            raise ValueError("it was learned for other depths")
        self.costs.restore(learned.seconds)
        self.head_record = Record(learned.head_acceptance, measured=True)
        self.copy_record = Record(learned.copy_acceptance, measured=True)
        self.resumed = True


def _initial_seconds(start: Start, max_depth: int) -> list[float]:
    known = start.round_cost
    last = len(known) - 1
    step = max(0.02, (known[last] - 1) / last) if last else 0.2
    head = [known[min(d, last)] + step * max(0, d - last) for d in range(max_depth + 1)]
    copies = [1 + COPY_SHARE * step * width for width in COPY_WIDTHS]
    return [start.plain_seconds * cost for cost in head + copies]
