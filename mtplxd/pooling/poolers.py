"""The poolers: an encoder's or a decoder's hidden states, reduced to one row for each input."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mtplxd.models.backend import Backend
from mtplxd.models.protocols import (
    MAX_PASS_INPUTS,
    ForwardBatch,
    LanguageModel,
    Pooled,
    PoolingInput,
    Span,
)
from mtplxd.pooling.encoder import Encoder

# Each may be applied to parts of a text, and then to their results. A mean is divided at the end.
_REDUCE: dict[str, Callable[[Pooled], Any]] = {
    "cls": lambda rows: rows[0],
    "lasttoken": lambda rows: rows[-1],
    "mean": lambda rows: rows.sum(axis=0),
    "max": lambda rows: rows.max(axis=0),
}
_COPIES = 24  # of a row in a layer: queries, keys, values, sums, norms and the MLP's two wide ones


class EncoderPooler:
    """An encoder, whose every piece is one layer."""

    def __init__(self, encoder: Encoder, mode: str, backend: Backend, config: Any) -> None:
        self._encoder, self._mode, self.rows = encoder, mode, 2 * backend.most_chunk
        self._width = int(config["hidden_size"])
        self._scores = 0 if backend.native else 2 * int(config["num_attention_heads"])

    def run(self, inputs: Sequence[PoolingInput]) -> Iterator[Pooled | None]:
        for states in self._encoder.states(inputs):
            mx.eval(states)
            yield None
        lengths = [each.shape[1] for each in inputs]
        pooled = _finish(_reduce(states, lengths, self._mode), lengths, self._mode)
        if "head" in self._encoder:
            pooled = _on_host(self._encoder.head(mx.array(pooled).astype(states.dtype)))
        yield pooled

    def working_bytes(self, tokens: int) -> int:
        return 4 * max(tokens, self.rows) * (_COPIES * self._width + self._scores * tokens)


class DecoderPooler:
    """A language model with no output matrix, whose every piece is a chunk of each input."""

    def __init__(self, model: LanguageModel, mode: str, backend: Backend) -> None:
        self._model, self._mode, self.rows = model, mode, 2 * backend.least_chunk

    def run(self, inputs: Sequence[PoolingInput]) -> Iterator[Pooled | None]:
        lengths, caches = [each.shape[1] for each in inputs], [*map(self._new_cache, inputs)]
        parts = []
        # An input that is longer than a pass comes alone, so its chunks depend on nothing else.
        for start in range(0, max(lengths), self.rows):
            chunks = [each[0, start : start + self.rows] for each in inputs]
            spans = [Span(cache, len(own)) for cache, own in zip(caches, chunks, strict=True)]
            batch = ForwardBatch.appending(spans, mx.array(np.concatenate(chunks)))
            parts.append(_reduce(self._model.forward(batch), [*map(len, chunks)], self._mode))
            yield None
        yield _finish(_REDUCE[self._mode](np.stack(parts)), lengths, self._mode)

    def working_bytes(self, tokens: int) -> int:
        cache_bytes = self._model.cache_bytes
        return cache_bytes(max(tokens, self.rows)) + MAX_PASS_INPUTS * cache_bytes(1)

    def _new_cache(self, tokens: PoolingInput) -> Any:
        cache = self._model.new_cache()
        cache.reserve(tokens.shape[1])
        return cache


def _reduce(states: mx.array, lengths: Sequence[int], mode: str) -> Pooled:
    return np.stack([*map(_REDUCE[mode], np.split(_on_host(states), np.cumsum(lengths)[:-1]))])


def _finish(reduced: Pooled, lengths: Sequence[int], mode: str) -> Pooled:
    return reduced / np.array(lengths, np.float32)[:, None] if mode == "mean" else reduced


def _on_host(x: mx.array) -> Pooled:
    return np.array(x.astype(mx.float32))
