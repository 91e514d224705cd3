"""What outlives a request: the allocator with its costs, and the drafters' records."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field

from mtplxd.controller.acceptance import Record
from mtplxd.controller.allocator import Allocator, Source, Start
from mtplxd.controller.copying import COPY_CHANCES, COPY_WIDTHS, EARLIER_CHANCES
from mtplxd.controller.costs import Work, at_depths, size_band
from mtplxd.controller.cutoff import MARGIN_CHANCES
from mtplxd.controller.policy import Policy, Records
from mtplxd.controller.value import accepted_share, break_even, expected_tokens
from mtplxd.settings import Settings

Chance = Annotated[float, Field(ge=0, le=1)]
Cost = Annotated[float, Field(gt=1e-30, lt=1e30)]

GUESSED_ACCEPTANCE = 0.7


class Learned(BaseModel):
    """What a controller needs to resume."""

    # By band of context: a lone request's round at each depth, then at each width of copy.
    seconds: dict[Annotated[int, Field(ge=0, le=32)], list[Cost]]
    head_acceptance: list[Chance]
    copy_acceptance: list[Chance]
    margin_acceptance: list[Chance] = []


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
        self.max_depth = max_depth
        self.store: Callable[[Learned], None] | None = None
        start = start or Start()
        self.allocator = Allocator(max_depth, settings or Settings(), start, depth_cap)
        known = [*start.acceptance] or [GUESSED_ACCEPTANCE]
        self._records = Records(
            Record(_for_depths(known, max_depth), measured=start.source == "tuned"),
            Record(MARGIN_CHANCES, measured=False),
            Record(COPY_CHANCES, measured=False),
            Record(EARLIER_CHANCES, measured=False),
        )
        self._saved_steps = 0
        self._latest: Policy | None = None

    @property
    def start_depth(self) -> int:
        return self.allocator.start_depth

    @property
    def depth(self) -> int:
        """The depth on which batches of the latest size have settled, probes aside."""
        return self.allocator.depth(self.allocator.sequences)

    @property
    def source(self) -> Source:
        """Where the starting depth came from."""
        return self.allocator.source

    @property
    def adaptive(self) -> bool:
        """Whether the depth may leave its start. After an AR verdict, only if the user asks."""
        return self.allocator.adaptive

    def configure(self, settings: Settings) -> None:
        """Apply changed settings from the next round on."""
        self.allocator.settings = settings

    def start_request(self) -> Policy:
        self._latest = Policy(self.allocator, self._records)
        return self._latest

    def estimates(self) -> list[Estimate]:
        """Each depth from 0, for the latest size of batch and the latest request's text.

        Any thread may ask.
        """
        allocator, policy = self.allocator, self._latest
        size, learns = allocator.sequences, allocator.settings.adaptive_verify_cost_feedback
        costs, start = allocator.costs, allocator.start
        curve = (
            costs.nearest(size_band(size), policy.context_tokens if policy else 0)
            if learns
            else costs.fixed
        )
        known = len(start.round_cost) if start.source == "tuned" else 0
        known = self.max_depth + 1 if learns and allocator.resumed else known
        chances = policy.head.chances() if policy else self._records.by_depth.chances()
        seconds = [curve.seconds(*Work.at_depth(depth, size)) for depth in range(len(chances) + 1)]
        return [
            Estimate(
                depth,
                seconds[depth],
                (size == 1 and depth < known) or (learns and allocator.has_timed(size, depth)),
                size * tokens / seconds[depth],
                accepted_share(tokens, depth) if depth else None,
                break_even(seconds[depth] / seconds[0], depth) if depth else None,
            )
            for depth, tokens in enumerate(expected_tokens(chances))
        ]

    def save(self) -> None:
        """Hand what has been learned to the store, if there is one and anything is new."""
        if self.store and self.allocator.steps != self._saved_steps:
            self._saved_steps = self.allocator.steps
            self.store(self.learned())

    def learned(self) -> Learned:
        records = self._records
        return Learned(
            seconds=self.allocator.costs.export(self.max_depth),
            head_acceptance=records.by_depth.chances(),
            copy_acceptance=records.by_match.chances(),
            margin_acceptance=records.by_margin.chances(),
        )

    def resume(self, learned: Learned) -> None:
        """Go on from an earlier run. Raises ValueError if its figures do not fit together.

        It may have had another limit to the depth.
        """
        depths, records = len(learned.head_acceptance), self._records
        kinds = depths + 1 + len(COPY_WIDTHS)
        if (
            bool(depths) != bool(self.max_depth)
            or len(learned.copy_acceptance) != len(COPY_CHANCES)
            or any(len(seconds) != kinds for seconds in learned.seconds.values())
        ):
            raise ValueError("it was learned for other depths")
        self.allocator.costs.restore(
            {
                band: at_depths(seconds[: depths + 1], self.max_depth) + seconds[depths + 1 :]
                for band, seconds in learned.seconds.items()
            }
        )
        chances = _for_depths(learned.head_acceptance, self.max_depth)
        records.by_depth = Record(chances, measured=True)
        records.by_match = Record(learned.copy_acceptance, measured=True)
        if len(learned.margin_acceptance) == len(MARGIN_CHANCES):
            records.by_margin = Record(learned.margin_acceptance, measured=True)
        self.allocator.resumed = True


def _for_depths(chances: list[float], max_depth: int) -> list[float]:
    """Deeper drafts are taken to fare as the deepest that is known."""
    return (chances + chances[-1:] * max_depth)[:max_depth]
