"""From measured speeds to a depth, or to the reason why none can be given."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

Quality = Literal["exact", "near tie", "failed"]

LEAST_NOISE = 0.01
# Beyond the first, no result is believed. Beyond the second, a gain worth having could hide.
TOO_NOISY, WORTH_HAVING = 0.15, 0.05


class Row(BaseModel):
    """One depth. Acceptance and break-even are shares of all its drafts."""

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


class Verdict(BaseModel):
    depth: int | None  # None: inconclusive
    line: str
    doubt: str | None = None  # why it is inconclusive


def depth_label(depth: int) -> str:
    return f"D{depth}" if depth else "AR"


def inconclusive(reason: str) -> Verdict:
    return Verdict(
        depth=None, line=f"[tune] inconclusive, so nothing was stored: {reason}", doubt=reason
    )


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
        return Verdict(depth=0, line="No quality-passed MTP depth beat AR; falling back to AR")
    fastest = max(row.gain for row in winners)
    best = max((row for row in winners if row.gain * band >= fastest), key=lambda row: row.depth)
    figures = f"speed {best.speed:.1f} t/s, draft-accept {100 * (best.acceptance or 0):.0f} %"
    return Verdict(depth=best.depth, line=f"[tune] best MTP depth: {best.depth} ({figures})")
