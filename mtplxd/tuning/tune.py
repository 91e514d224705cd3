"""Measures each depth beside plain decoding, picks the best, and makes a profile of it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
from pydantic import BaseModel

from mtplxd.controller.store import Profile
from mtplxd.controller.value import break_even
from mtplxd.host.hardware import detect
from mtplxd.host.terminal import percent, table
from mtplxd.telemetry import acceptance_by_depth
from mtplxd.tuning.harness import Bench, Measurement, depth_label, fixed
from mtplxd.tuning.prompts import Prompt
from mtplxd.tuning.quality import Quality, judge_quality
from mtplxd.tuning.timing import noise_band, paired_ratio

LEAST_NOISE = 0.01
# With more noise than the first, no result is believed. With more than the second, a gain that is
# worth having could hide.
TOO_NOISY, WORTH_HAVING = 0.15, 0.05


class Row(BaseModel):
    """The measurements of one depth. Acceptance and break-even are shares of all its drafts."""

    depth: int
    speed: float
    spread: float | None
    speedup: float
    tokens_per_round: float
    acceptance: float | None
    break_even: float | None
    quality: Quality

    @property
    def gain(self) -> float:
        """No round is cheaper than a plain step, so its tokens bound its speed-up."""
        return min(self.speedup, self.tokens_per_round)


@dataclass(frozen=True)
class Verdict:
    """The depth that `tune` picked, and the line that tells the user."""

    depth: int | None  # None: inconclusive
    line: str
    why_inconclusive: str | None = None


@dataclass(frozen=True)
class Comparison:
    """The measurements of several depths beside plain decoding."""

    rows: list[Row]  # plain decoding's first
    noise: float
    acceptance: list[float]  # of each draft, given those before it


def compare_depths(
    bench: Bench, depths: Sequence[int], prompts: Sequence[Prompt], title: str
) -> Comparison:
    """Needs at least one depth above 0, and a bench of two repeats or more."""
    depths = sorted({0, *depths})
    found = bench.measure([*map(fixed, depths)], prompts, title)
    rounds = Counter((round.depth, round.accepted) for each in found for round in each.rounds)
    positions = [row.position_acceptance for row in acceptance_by_depth(rounds, depths[-1])]
    return Comparison(
        [_row(bench, *each, found[0]) for each in zip(depths, found, strict=True)],
        noise_band([each.speeds for each in found]),
        [chance for chance in positions if chance is not None],
    )


def inconclusive(reason: str) -> Verdict:
    return Verdict(None, f"[tune] inconclusive, so nothing was stored: {reason}", reason)


def decide(rows: Sequence[Row], noise: float) -> Verdict:
    """The deepest depth that beats plain decoding and is within the noise of the fastest."""
    band = 1 + max(noise, LEAST_NOISE)
    passed = [row for row in rows if row.depth and row.quality != "failed"]
    for row in passed:
        if row.speedup > row.gain * band:
            return inconclusive(
                f"D{row.depth} ran {row.speedup:.2f}× as fast as AR, but its acceptance explains "
                f"only {row.tokens_per_round:.2f}×. Something else slowed AR; run it again."
            )
    winners = [row for row in passed if row.gain > band]
    could_win = any(
        min(row.speedup * band, row.tokens_per_round) > 1 + WORTH_HAVING for row in passed
    )
    if could_win and noise > (TOO_NOISY if winners else WORTH_HAVING):
        return inconclusive(
            f"timing noise of {noise:.0%} hides the differences. "
            "Close other programs, or run `mtplxd tune` with more --repeats."
        )
    if not winners:
        return Verdict(0, "No quality-passed MTP depth beat AR; falling back to AR")
    fastest = max(row.gain for row in winners)
    best = max((row for row in winners if row.gain * band >= fastest), key=lambda row: row.depth)
    figures = f"speed {best.speed:.1f} t/s, draft-accept {100 * (best.acceptance or 0):.0f} %"
    return Verdict(best.depth, f"[tune] best MTP depth: {best.depth} ({figures})")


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
        quality=judge_quality(bench, found.runs, plain.runs),
    )


def speed_cells(speed: float, spread: float | None, speedup: float) -> list[str]:
    return [f"{speed:.1f}", "-" if spread is None else f"±{spread:.1%}", f"{speedup:.2f}×"]


def depth_table(rows: Sequence[Row]) -> str:
    cells = [["depth", "t/s", "spread", "vs AR", "accepted", "break-even", "quality"]]
    for row in rows:
        speed = speed_cells(row.speed, row.spread, row.speedup)
        shares = percent(row.acceptance), percent(row.break_even)
        cells.append(
            [depth_label(row.depth), *speed, *shares, row.quality if row.depth else "reference"]
        )
    return table(cells, left=(0, 6))
