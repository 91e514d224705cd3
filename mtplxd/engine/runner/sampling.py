"""Sampling by keyed Gumbel noise: a token's noise depends only on the seed and its position.

So the target samples the same token at a position however many rows share the pass, and a drafter
that adds the same noise to its own logits tends to sample that token too.
"""

import secrets
from collections.abc import Sequence

from mtplxd.engine.request import Request
from mtplxd.engine.runner.penalties import Penalties
from mtplxd.models.protocols import SamplingRow

_UINT64 = 2**64 - 1
_MOST_TOP_K = 2**31 - 1
# Below this, dividing by the temperature can overflow, and the token is the greedy one anyway.
_LEAST_TEMPERATURE = 1e-5


class Sampler:
    """How the tokens of one reply are sampled. Position 0 is the reply's first token."""

    def __init__(self, request: Request, *, compiled: bool = False) -> None:
        self._how = how = request.sampling
        self.penalties = Penalties.asked_for(how, request.prompt, compiled)
        self.grammar = request.grammar
        self.top_logprobs = request.top_logprobs
        self._seed = _mix64((secrets.randbits(64) if how.seed is None else how.seed) & _UINT64)
        self._temperature = how.temperature if how.temperature >= _LEAST_TEMPERATURE else 0.0
        self._position = 0

    def commit(self, token_ids: Sequence[int]) -> None:
        """Take the reply's next tokens."""
        self._position += len(token_ids)
        if self.penalties:
            for token in token_ids:
                self.penalties.count(token)

    def row(self, ahead: int, top_p: float = 1.0) -> SamplingRow:
        """How to sample the token that follows the reply so far and `ahead` more."""
        how, key = self._how, _mix64(self._seed + self._position + ahead) >> 32
        top_k = min(how.top_k, _MOST_TOP_K)
        return SamplingRow(key, self._temperature, top_k, min(top_p, how.top_p), how.min_p)


def _mix64(x: int) -> int:
    """SplitMix64's output function."""
    x = (x + 0x9E3779B97F4A7C15) & _UINT64
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _UINT64
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _UINT64
    return x ^ (x >> 31)
