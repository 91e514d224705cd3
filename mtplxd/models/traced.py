"""Any other model of mlx-lm, run as it is, with a pass for each sequence."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import CacheList, KVCache, make_prompt_cache

from mtplxd.errors import ModelError
from mtplxd.models.anatomy import Anatomy, intercept, part
from mtplxd.models.backend import Backend
from mtplxd.models.cache import round_up
from mtplxd.models.exports import (
    Shapes,
    export_fields,
    from_rows,
    require,
    restore_fields,
    shares,
    to_rows,
)
from mtplxd.models.protocols import Span
from mtplxd.models.rows import join, split
from mtplxd.models.taps import Taps, is_chain, untapped

_TRIAL_TOKENS = 2


class TracedTrunk:
    """Calls the whole model for either half of a pass; what is never evaluated costs nothing."""

    def __init__(
        self, model: nn.Module, anatomy: Anatomy, backend: Backend, cache_format: str
    ) -> None:
        self.cache_format = cache_format
        self._model, self._chunk = model, backend.most_chunk
        self._cut = _Cut()
        intercept(part(model, anatomy.body), self._cut)
        self._taps = Taps(getattr(model, "layers", []))
        self._sample = make_prompt_cache(model)
        self._width = self._trial(self._sample).shape[-1]

    def tap(self, layers: Sequence[int]) -> None:
        self._taps.choose([])
        if layers and not is_chain(
            self._taps.layers, lambda: self._trial(self.new_cache().layers)[None]
        ):
            raise ModelError(
                "it reads the model's inner states, and this model's layers do not pass on one "
                "residual stream"
            )
        self._taps.choose(layers)

    def new_cache(self) -> "StockCaches":
        return StockCaches(make_prompt_cache(self._model), self._hidden, self._sample)

    def forward(self, tokens: mx.array, spans: Sequence[Span]) -> mx.array:
        parts = zip(spans, split(tokens, [span.rows for span in spans]), strict=True)
        return join([span.cache.read(part, reversible=span.reversible) for span, part in parts])

    def logits(self, hidden: mx.array) -> mx.array:
        self._cut.given = untapped(hidden, self._width)[None]
        try:
            logits: mx.array = self._model(mx.zeros((1, len(hidden)), mx.int32), cache=None)
        finally:
            self._cut.given = None
        return logits.squeeze(0).astype(mx.float32)

    def cache_bytes(self, tokens: int) -> int:
        # mlx-lm grows every layer by a copy, and all in the same pass.
        return 2 * stock_cache_bytes(self._sample, tokens, self._chunk)

    def _hidden(self, tokens: mx.array, layers: list[Any]) -> mx.array:
        self._model(tokens[None], cache=layers)
        return self._taps.beside(self._cut.seen.pop()).squeeze(0)

    def _trial(self, layers: list[Any]) -> mx.array:
        """Never evaluated: it only tells the shapes."""
        return self._hidden(mx.zeros((_TRIAL_TOKENS,), mx.int32), layers)


class StockCaches:
    """mlx-lm's own caches. Any but plain attention's goes back by reading the kept rows again."""

    def __init__(
        self,
        layers: list[Any],
        run: Callable[[mx.array, list[Any]], mx.array],
        sample: list[Any],
        offset: int = 0,
    ) -> None:
        self.layers = layers
        self.offset = offset
        self.can_cut = all(type(layer) is KVCache for layer in _leaves(layers))
        self._run, self._sample, self._room = run, sample, 0
        # The reversible passes' tokens, and the layers as they were before them.
        self._reversible: list[mx.array] = []
        self._before: list[Any] = []

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays())

    def arrays(self) -> list[mx.array]:
        return list(_arrays(list(_leaves(self.layers))))

    def read(self, tokens: mx.array, *, reversible: bool) -> mx.array:
        if reversible and not self._reversible and not self.can_cut:
            # Copied arrays share their memory until either side writes.
            self._before = [
                each if type(each) is KVCache else copy.deepcopy(each) for each in self.layers
            ]
        self._reversible = [*self._reversible, tokens] if reversible else []
        self.offset += tokens.size
        return self._run(tokens, self.layers)

    def reserve(self, tokens: int) -> None:
        self._room = tokens  # for a restore: in a pass, mlx-lm's caches grow by themselves

    def rollback(self, rows: int) -> None:
        passes, before, self._reversible, self._before = self._reversible, self._before, [], []
        if not rows:
            return
        tokens = join(passes)
        dropped = rows if self.can_cut else tokens.size
        self.layers = before or self.layers
        for layer in _leaves(self.layers) if self.can_cut else self.layers:
            if type(layer) is KVCache:
                layer.trim(dropped)
        self.offset -= dropped
        if dropped > rows:
            self.read(tokens[:-rows], reversible=False)

    def copy(
        self, length: int | None = None, room: int = 0, *, consume: bool = False
    ) -> "StockCaches":
        length = self.offset if length is None else length
        if length > self.offset or (length < self.offset and not self.can_cut):
            raise ValueError(f"cannot cut this cache of {self.offset} tokens to {length}")
        twin = StockCaches(copy.deepcopy(self.layers), self._run, self._sample, length)
        for layer in _leaves(twin.layers) if length < self.offset else ():
            # Contiguous, so that a short copy does not keep a long buffer alive.
            keys, values = (mx.contiguous(each[..., :length, :]) for each in layer.state[:2])
            layer.state = keys, values, length
        return twin

    def export_rows(self, start: int, stop: int) -> list[mx.array]:
        if not 0 <= start <= stop <= self.offset:
            raise ValueError(f"this cache of {self.offset} tokens lacks {start} to {stop}")
        layers = self._kind(appends=True)[0] if start < stop else []
        return [to_rows(each, start, stop) for layer in layers for each in layer.state[:2]]

    def export_rest(self) -> list[mx.array]:
        is_empty = self.can_cut or not self.offset
        return [] if is_empty else export_fields(self._kind(appends=False)[0])

    def restore_rows(self, arrays: Sequence[mx.array]) -> None:
        layers, samples = self._kind(appends=True) if arrays else ([], [])
        for layer, sample, own in zip(layers, samples, shares(arrays, len(layers)), strict=True):
            shapes = Shapes()
            shapes.learn([to_rows(each, 0, 1) for each in sample.state[:2]])
            shapes.check(own)
            if layer.empty():
                room = round_up(self._room, KVCache.step)
                layer.state = (
                    *(mx.zeros((1, x.shape[1], room, x.shape[2]), x.dtype) for x in own),
                    0,
                )
            layer.update_and_fetch(*map(from_rows, own))
            require(layer.offset == layers[0].offset)
            self.offset = layer.offset
        mx.eval(self.arrays())

    def restore_rest(self, arrays: Sequence[mx.array], length: int) -> None:
        require(all(layer.offset == length for layer in self._kind(appends=True)[0]))
        if self.can_cut or not length:
            require(not arrays)
        else:
            restore_fields(*self._kind(appends=False), arrays)
        self.offset = length
        mx.eval(self.arrays())

    def _kind(self, *, appends: bool) -> tuple[list[Any], list[Any]]:
        """The layers that add a row for each token, or else the others; and their samples."""
        pairs = [
            (layer, sample)
            for layer, sample in zip(_leaves(self.layers), _leaves(self._sample), strict=True)
            if appends == (type(sample) is KVCache and sample.offset == _TRIAL_TOKENS)
        ]
        return [layer for layer, _ in pairs], [sample for _, sample in pairs]


def stock_cache_bytes(
    layers: list[Any], tokens: int, chunk: int = 0, *, narrow: bool = False
) -> int:
    """The bytes that `tokens` tokens would take, judged from mlx-lm's caches of a few."""
    total = 0
    for layer in _leaves(layers):
        size = sum(array.nbytes for array in _arrays(layer))
        if isinstance(keys := getattr(layer, "keys", None), mx.array):
            held = min(round_up(tokens, KVCache.step), getattr(layer, "max_size", tokens) + chunk)
            if narrow:  # a byte for each channel, and a sixteenth for the scales
                size = size // keys.itemsize * 17 // 16
            size = size // keys.shape[-2] * held
        total += size
    return total


class _Cut:
    """Stands in for a model's body: notes the hidden states, or hands over the given ones."""

    def __init__(self) -> None:
        self.given: mx.array | None = None
        self.seen: list[mx.array] = []

    def __call__(self, body: Callable[..., mx.array], *args: Any, **kwargs: Any) -> mx.array:
        if self.given is not None:
            return self.given
        self.seen = [body(*args, **kwargs)]
        return self.seen[0]


def _leaves(layers: Any) -> Iterator[Any]:
    for layer in layers:
        if isinstance(layer, CacheList):
            yield from _leaves(layer.caches)
        elif layer is not None:
            yield layer


def _arrays(value: Any) -> Iterator[mx.array]:
    if isinstance(value, mx.array):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _arrays(item)
    elif hasattr(value, "state"):
        yield from _arrays(value.state)
