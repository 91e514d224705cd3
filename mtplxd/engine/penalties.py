"""Logit bias and the penalties for repeating, which touch only the tokens concerned."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mtplxd.engine.messages import Sampling


class Penalties:
    """Presence and frequency count the reply's tokens; repetition counts the prompt's too."""

    @classmethod
    def asked_for(cls, sampling: Sampling, prompt: Sequence[int]) -> "Penalties | None":
        penalties = cls(sampling, prompt)
        return penalties if penalties._counting or sampling.logit_bias else None

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        repetition = sampling.repetition_penalty != 1
        self._counting = bool(repetition or sampling.presence_penalty or sampling.frequency_penalty)
        # Each token met so far, with the number of times that the reply has it.
        self._counts = dict.fromkeys(prompt, 0) if repetition else {}
        self._as_arrays: tuple[mx.array, mx.array] | None = None
        self._bias: mx.array | None = None  # for every token, as it may name them all

    def count(self, token: int) -> None:
        self._counts[token] = self._counts.get(token, 0) + 1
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
        ids, counts, met = self._tally(pending, rows=logits.shape[0])
        values = logits[:, ids]
        how = self._sampling
        if how.repetition_penalty != 1:
            factor = mx.where(values < 0, how.repetition_penalty, 1 / how.repetition_penalty)
            values = mx.where(met, values * factor, values)
        values = values - how.frequency_penalty * counts - how.presence_penalty * (counts > 0)
        # An id may occur twice, but then with the same value.
        return mx.put_along_axis(logits, mx.broadcast_to(ids, values.shape), values, axis=-1)

    def _tally(self, pending: mx.array | None, rows: int) -> tuple[mx.array, mx.array, mx.array]:
        """The ids to adjust, how often each row has seen them, and whether it has met them."""
        if self._as_arrays is None:
            self._as_arrays = (
                mx.array(list(self._counts), mx.int32),
                mx.array(list(self._counts.values()), mx.int32),
            )
        known, counts = self._as_arrays
        met = mx.ones(known.shape, mx.bool_)
        if pending is None:
            return known, counts, met
        # The pending tokens are still lazy, so they are looked up and counted in the graph.
        same = pending[:, None] == known
        ids = mx.concatenate([known, pending])
        counts = mx.concatenate([counts, (same * counts).sum(axis=1)])
        met = mx.concatenate([met, same.any(axis=1)])
        before = mx.concatenate([mx.array([-1], mx.int32), pending])
        added = mx.cumsum((before[:, None] == ids).astype(mx.int32), axis=0)[-rows:]
        return ids, counts + added, met | (added > 0)
