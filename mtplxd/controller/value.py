"""The arithmetic of speculation, shared by the controller, tune and the dashboard."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul


@dataclass(frozen=True)
class Estimate:
    """What the controller expects of one depth. Shares are of all the drafts in a round."""

    depth: int
    seconds: float
    measured: bool  # whether the seconds are more than a guess
    tokens_per_second: float
    acceptance: float | None
    break_even: float | None
    pays: bool | None = None  # None while it or plain decoding has too few timings


def expected_tokens(acceptance: Iterable[float]) -> list[float]:
    """Tokens a round yields at depths 0, 1, ..., from each draft's chance given those before."""
    return list(accumulate(accumulate(acceptance, mul), initial=1.0))


def accepted_share(tokens: float, depth: float) -> float:
    """The share of drafts accepted when a round yields this many tokens."""
    return (tokens - 1) / depth


def break_even(relative_cost: float, depth: int) -> float:
    """The accepted share at which a round costing this many plain steps equals plain decoding."""
    return max(0.0, (relative_cost - 1) / depth)


def thresholds(chances: Sequence[float], seconds: Sequence[float], speed: float) -> list[float]:
    """After each draft, the least chance that all so far are right at which more drafts pay."""
    return [
        min(
            speed * (seconds[made + more] - seconds[made]) / (tokens - 1)
            for more, tokens in enumerate(expected_tokens(chances[made:]))
            if more
        )
        for made in range(1, len(chances))
    ]
