"""Measures each depth beside plain decoding, and turns the verdict into a profile."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from mtplxd.controller.store import Profile
from mtplxd.controller.value import break_even
from mtplxd.host.hardware import detect
from mtplxd.tuning.harness import Bench, Progress, fixed
from mtplxd.tuning.measurement import (
    Measurement,
    acceptance_by_depth,
    noise_band,
    paired_ratio,
)
from mtplxd.tuning.prompts import Prompt
from mtplxd.tuning.quality import judge_quality
from mtplxd.tuning.verdict import Row


@dataclass(frozen=True)
class Comparison:
    rows: list[Row]  # plain decoding's first
    noise: float
    acceptance: list[float]  # of each draft, given those before it


def compare_depths(
    bench: Bench,
    depths: Sequence[int],
    prompts: Sequence[Prompt],
    *,
    repeats: int,
    max_tokens: int,
    progress: Progress | None = None,
) -> Comparison:
    """Needs at least one depth above 0, and two repeats."""
    depths = sorted({0, *depths})
    variants = [fixed(depth) for depth in depths]
    found = bench.measure(
        variants, prompts, repeats=repeats, max_tokens=max_tokens, progress=progress
    )
    measured = list(found.values())
    return Comparison(
        [_row(bench, *each, measured[0]) for each in zip(depths, measured, strict=True)],
        noise_band([each.speeds for each in measured]),
        acceptance_by_depth([one for each in measured for one in each.rounds]),
    )


def make_profile(bench: Bench, comparison: Comparison, depth: int) -> Profile:
    info, rows = bench.info, comparison.rows
    costs = [row.tokens_per_round / row.gain for row in rows]
    every_depth = np.interp(range(rows[-1].depth + 1), [row.depth for row in rows], costs)
    return Profile(
        created=datetime.now(UTC).isoformat(),
        model=info.id,
        head=info.head,
        quantization=info.quantization,
        hardware=str(detect(info.backend)),
        depth=depth,
        plain_seconds=1 / rows[0].speed,
        round_cost=every_depth.tolist(),
        acceptance=comparison.acceptance,
        ruled_out=[row.depth for row in rows if row.quality == "failed"],
    )


def _row(bench: Bench, depth: int, found: Measurement, plain: Measurement) -> Row:
    speedup = paired_ratio(found.speeds, plain.speeds)
    return Row(
        depth=depth,
        speed=found.speed,
        spread=found.spread,
        speedup=speedup,
        tokens_per_round=found.tokens_per_round,
        acceptance=found.acceptance,
        break_even=break_even(found.tokens_per_round / speedup, depth) if depth else None,
        quality=judge_quality(bench, found, plain),
    )
