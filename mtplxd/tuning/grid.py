"""Speed at every depth and under the policy, for one kind of prompt and length of context."""

from collections.abc import Sequence
from itertools import pairwise

from pydantic import BaseModel

from mtplxd.tuning.harness import POLICY, Bench, Progress, fixed
from mtplxd.tuning.measurement import paired_ratio
from mtplxd.tuning.prompts import Prompt

WORTH_A_DRAFT = 1.05


class Cell(BaseModel):
    name: str
    depth: int | None  # None: the policy
    mean_depth: float
    speed: float
    spread: float | None
    speedup: float
    acceptance: float | None
    verify_ms: float  # a whole round: drafting, verifying, sampling and repair


class Grid(BaseModel):
    kind: str
    context_tokens: int  # the longest prompt
    cells: list[Cell]
    inflection: int | None
    policy_share_of_best: float


def inflection(speeds: Sequence[tuple[int, float]]) -> int | None:
    """The first depth from which one more draft gains under 5%. None: they all gain more."""
    for (depth, speed), (deeper, next_speed) in pairwise(speeds):
        if next_speed < speed * WORTH_A_DRAFT ** (deeper - depth):
            return depth
    return None


def depth_grid(
    bench: Bench,
    kind: str,
    prompts: Sequence[Prompt],
    depths: Sequence[int],
    *,
    repeats: int,
    max_tokens: int,
    progress: Progress | None = None,
) -> Grid:
    depths = sorted({0, *depths})
    variants = [*map(fixed, depths), POLICY]
    found = bench.measure(
        variants, prompts, repeats=repeats, max_tokens=max_tokens, progress=progress
    )
    plain = found[variants[0].name]
    cells = [
        Cell(
            name=name,
            depth=depth,
            mean_depth=each.mean_depth,
            speed=each.speed,
            spread=each.spread,
            speedup=paired_ratio(each.speeds, plain.speeds),
            acceptance=each.acceptance,
            verify_ms=1000 * each.round_seconds,
        )
        for depth, (name, each) in zip([*depths, None], found.items(), strict=True)
    ]
    best = max(cells[:-1], key=lambda cell: cell.speedup)
    return Grid(
        kind=kind,
        context_tokens=max(len(run.request.prompt) for run in plain.runs),
        cells=cells,
        inflection=inflection([(cell.depth or 0, cell.speedup) for cell in cells[:-1]]),
        policy_share_of_best=paired_ratio(found[POLICY.name].speeds, found[best.name].speeds),
    )
