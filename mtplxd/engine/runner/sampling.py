"""Sampling by keyed Gumbel noise: a token's noise depends only on the seed and its position.

So the target samples the same token at a position however many rows share the pass, and a drafter
that adds the same noise to its own logits tends to sample that token too.
"""

import secrets
from array import array
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mtplxd.engine.request import Grammar, Request, SamplingParams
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
        self._grammar = request.grammar
        self.top_logprobs = request.top_logprobs
        self._seed = _mix64((secrets.randbits(64) if how.seed is None else how.seed) & _UINT64)
        self._temperature = how.temperature if how.temperature >= _LEAST_TEMPERATURE else 0.0
        self._position = 0

    @property
    def grammar(self) -> Grammar | None:
        return self._grammar if self._grammar and self._grammar.binds else None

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


class Penalties:
    """One request's bias and penalties.

    Presence and frequency count the reply's tokens; repetition counts the prompt's too.
    """

    @classmethod
    def asked_for(
        cls, sampling: SamplingParams, prompt: Sequence[int], compiled: bool = False
    ) -> "Penalties | None":
        penalties = cls(sampling, prompt, compiled)
        return penalties if penalties._counting or sampling.logit_bias else None

    def __init__(
        self, sampling: SamplingParams, prompt: Sequence[int], compiled: bool = False
    ) -> None:
        self._sampling, self._compiled = sampling, compiled
        repetition = sampling.repetition_penalty != 1
        self._counting = bool(repetition or sampling.presence_penalty or sampling.frequency_penalty)
        # Each token met so far, its place, and the number of times that the reply has it.
        self._ids = array("i", dict.fromkeys(prompt) if repetition else ())
        self._places = {token: place for place, token in enumerate(self._ids)}
        self._counts = array("i", [0]) * len(self._ids)
        self._as_arrays: tuple[mx.array, mx.array] | None = None
        # As arrays, these values are inputs. As floats, each new one would be compiled anew.
        self._sizes = (
            mx.array(sampling.frequency_penalty, mx.float32),
            mx.array(sampling.presence_penalty, mx.float32),
            mx.array(sampling.repetition_penalty, mx.float32) if repetition else None,
        )
        self._bias: mx.array | None = None  # for every token, as it may name them all

    def count(self, token: int) -> None:
        if (place := self._places.setdefault(token, len(self._ids))) == len(self._ids):
            self._ids.append(token)
            self._counts.append(0)
        self._counts[place] += 1
        self._as_arrays = None

    def apply(self, logits: mx.array, pending: mx.array | None) -> mx.array:
        """Adjust logits [R, V]. `pending` are tokens after the reply so far.

        The last row follows all of them, the row before it all but one, and so on.
        """
        if bias := self._sampling.logit_bias:
            if self._bias is None:
                dense = np.zeros(logits.shape[-1], np.float32)
                dense[list(bias)] = list(bias.values())
                self._bias = mx.array(dense)
            logits = logits + self._bias
        if not self._counting or not (self._counts or pending is not None):
            return logits
        if self._as_arrays is None:
            ids, counts = self._ids, self._counts
            # Each length is compiled anew, so the last token is repeated up to a power of two.
            missing = 2 ** len(ids).bit_length() - len(ids) if self._compiled else 0
            ids, counts = ids + ids[-1:] * missing, counts + counts[-1:] * missing
            self._as_arrays = mx.array(np.array(ids)), mx.array(np.array(counts))
        known, times = self._as_arrays
        function = _compiled_penalize if self._compiled else _penalize
        return function(logits, known, times, pending, *self._sizes)


def _penalize(
    logits: mx.array,
    known: mx.array,
    counts: mx.array,
    pending: mx.array | None,
    frequency: mx.array,
    presence: mx.array,
    repetition: mx.array | None,
) -> mx.array:
    ids, counts, met = _tally(known, counts, pending, rows=logits.shape[0])
    values = logits[:, ids]
    if repetition is not None:
        values = mx.where(met, values * mx.where(values < 0, repetition, 1 / repetition), values)
    values = values - frequency * counts - presence * (counts > 0)
    # An id may occur twice, but then with the same value.
    return mx.put_along_axis(logits, mx.broadcast_to(ids, values.shape), values, axis=-1)


_compiled_penalize = mx.compile(_penalize)


def _tally(
    known: mx.array, counts: mx.array, pending: mx.array | None, rows: int
) -> tuple[mx.array, mx.array, mx.array]:
    """The ids to adjust, how often each row has seen them, and whether it has met them."""
    met = mx.ones(known.shape, mx.bool_)
    if pending is None:
        return known, counts, met
    # The pending tokens are still lazy, so they are looked up and counted in the graph.
    same = pending[:, None] == known
    ids = mx.concatenate([known, pending])
    earlier = (same * counts).max(axis=1) if known.size else mx.zeros_like(pending)
    counts = mx.concatenate([counts, earlier])
    met = mx.concatenate([met, same.any(axis=1)])
    before = mx.concatenate([mx.array([-1], mx.int32), pending])
    added = mx.cumsum((before[:, None] == ids).astype(mx.int32), axis=0)[-rows:]
    return ids, counts + added, met | (added > 0)
