"""The arithmetic of speculation, shared by the controller, tune and the simulator."""

from collections.abc import Iterable
from itertools import accumulate
from operator import mul


def expected_tokens(acceptance: Iterable[float]) -> list[float]:
    """Tokens a round yields at depths 0, 1, ..., from each draft's chance given those before."""
    return list(accumulate(accumulate(acceptance, mul), initial=1.0))


def accepted_share(tokens: float, depth: float) -> float:
    """The share of drafts accepted when a round yields this many tokens."""
    return (tokens - 1) / depth


def break_even(relative_cost: float, depth: int) -> float:
    """The accepted share at which a round costing this many plain steps equals plain decoding."""
    return max(0.0, (relative_cost - 1) / depth)
