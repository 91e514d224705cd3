"""Sampling by keyed Gumbel noise: a token's noise depends only on the seed and its position.

So the trunk picks the same token at a position however many rows share the pass, and a drafter
that adds the same noise to its own logits tends to pick that token too.
"""

import math
import secrets
from collections.abc import Sequence

import mlx.core as mx

from mtplxd import cpu
from mtplxd.engine.messages import Sampling
from mtplxd.engine.penalties import Penalties
from mtplxd.models.protocols import Pick

_UINT64 = 2**64 - 1
# Below this, dividing by the temperature can overflow, and the pick is the greedy one anyway.
_LEAST_TEMPERATURE = 1e-5


class Sampler:
    """Picks the tokens of one reply. Position 0 is the reply's first token."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._seed = _mix64(seed & _UINT64)
        self._sampling = sampling
        self._sample = cpu.sample if cpu.active() else sample
        self._penalties = Penalties.asked_for(sampling, prompt)
        self._position = 0

    def commit(self, token: int) -> None:
        """Take the reply's next token."""
        self._position += 1
        if self._penalties:
            self._penalties.count(token)

    def pick(self, logits: mx.array, pending: mx.array | None = None) -> mx.array:
        """Pick a token from each row of logits [R, V], lazily.

        `pending` are uncommitted tokens after the reply so far. The last row follows all of
        them, the row before it all but one, and so on.
        """
        if self._penalties:
            logits = self._penalties.apply(logits, pending)
        end = self._position + 1 + (0 if pending is None else pending.size)
        return self._pick_at(logits, range(end - logits.shape[0], end), self._sampling.top_p)

    def drafter(self, draft_top_p: float) -> Pick:
        """How a head picks the drafts of one round: with the trunk's noise and penalties."""
        top_p = min(draft_top_p, self._sampling.top_p)
        drafts: list[mx.array] = []

        def pick_draft(index: int, logits: mx.array) -> mx.array:
            if self._penalties:
                logits = self._penalties.apply(logits, mx.concatenate(drafts) if drafts else None)
            drafts.append(self._pick_at(logits, [self._position + index], top_p))
            return drafts[-1]

        return pick_draft

    def _pick_at(self, logits: mx.array, positions: Sequence[int], top_p: float) -> mx.array:
        how = self._sampling
        temperature = how.temperature if how.temperature >= _LEAST_TEMPERATURE else 0.0
        keys = mx.array([_mix64(self._seed + position) >> 32 for position in positions], mx.uint32)
        return self._sample(logits, keys, temperature, how.top_k, top_p, how.min_p)


def sample(
    logits: mx.array, keys: mx.array, temperature: float, top_k: int, top_p: float, min_p: float
) -> mx.array:
    """Logits [R, V] and noise keys [R] to tokens [R]. `cpu.sample` is the same, as one kernel."""
    if temperature == 0:
        return mx.argmax(logits, axis=-1).astype(mx.int32)
    # As arrays, these values are inputs. As floats, each new one would be compiled anew.
    nucleus = mx.array(top_p, mx.float32) if top_p < 1 else None
    log_min_p = mx.array(math.log(min_p), mx.float32) if min_p > 0 else None
    top_k = top_k if 0 < top_k < logits.shape[-1] else 0
    return _sample(logits, keys, mx.array(temperature, mx.float32), top_k, nucleus, log_min_p)


# On a GPU, compiling makes the noise one pass over the vocabulary instead of thirty, and spares
# Python the building of this graph for every draft.
@mx.compile
def _sample(
    logits: mx.array,
    keys: mx.array,
    temperature: mx.array,
    top_k: int,
    top_p: mx.array | None,
    log_min_p: mx.array | None,
) -> mx.array:
    scores = logits / temperature
    noisy = scores + gumbel_noise(mx.arange(logits.shape[-1], dtype=mx.uint32), keys[:, None])
    if (floor := _least_survivor(scores, top_k, top_p, log_min_p)) is not None:
        noisy = mx.where(scores >= floor, noisy, -mx.inf)
    return mx.argmax(noisy, axis=-1).astype(mx.int32)


def gumbel_noise(ids: mx.array, keys: mx.array) -> mx.array:
    bits = _mix32(_mix32(ids + _uint32(0x9E3779B9)) ^ keys)
    # A division, since a compiled kernel spells its constants in decimal and 2**23 is exact there.
    uniform = ((bits >> 9).astype(mx.float32) + 0.5) / 2**23
    return -mx.log(-mx.log(uniform))


def _least_survivor(
    scores: mx.array, top_k: int, top_p: mx.array | None, log_min_p: mx.array | None
) -> mx.array | None:
    """Each row's lowest score that passes top-k, then top-p, then min-p. Ties survive."""
    floor = None
    best = scores
    if top_k:
        best = mx.topk(scores, top_k, axis=-1)
        floor = best.min(axis=-1, keepdims=True)
    if top_p is not None:
        survivors = scores if floor is None else mx.where(scores >= floor, scores, -mx.inf)
        best = -mx.sort(-best, axis=-1)
        shares = mx.exp(best - mx.logsumexp(survivors, axis=-1, keepdims=True))
        needed = mx.cumsum(shares, axis=-1, inclusive=False) < top_p
        floor = mx.where(needed, best, best[:, :1]).min(axis=-1, keepdims=True)
    if log_min_p is not None:
        relative = best.max(axis=-1, keepdims=True) + log_min_p
        floor = relative if floor is None else mx.maximum(floor, relative)
    return floor


def _uint32(value: int) -> mx.array:
    return mx.array(value, mx.uint32)


def _mix32(x: mx.array) -> mx.array:
    x = (x ^ (x >> 16)) * _uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * _uint32(0x846CA68B)
    return x ^ (x >> 16)


def _mix64(x: int) -> int:
    """SplitMix64's output function."""
    x = (x + 0x9E3779B97F4A7C15) & _UINT64
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _UINT64
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _UINT64
    return x ^ (x >> 31)
