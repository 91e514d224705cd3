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
from mtplxd.models.protocols import Span
from mtplxd.models.rows import join, split
from mtplxd.models.taps import Taps, is_chain, untapped


class TracedTrunk:
    """Calls the whole model for either half of a pass; what is never evaluated costs nothing."""

    def __init__(self, model: nn.Module, anatomy: Anatomy, backend: Backend) -> None:
        self._model, self._chunk = model, backend.most_chunk
        self._cut = _Cut()
        intercept(part(model, anatomy.body), self._cut)
        self._taps = Taps(getattr(model, "layers", []))
        self._sample = self.new_cache()
        self._width = self._trial(self._sample).shape[-1]

    def tap(self, layers: Sequence[int]) -> None:
        self._taps.choose([])
        if layers and not is_chain(self._taps.layers, lambda: self._trial(self.new_cache())[None]):
            raise ModelError(
                "it reads the model's inner states, and this model's layers do not pass on one "
                "residual stream"
            )
        self._taps.choose(layers)

    def new_cache(self) -> "StockCaches":
        return StockCaches(make_prompt_cache(self._model), self._hidden)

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
        return 2 * stock_cache_bytes(self._sample.layers, tokens, self._chunk)

    def _hidden(self, tokens: mx.array, layers: list[Any]) -> mx.array:
        self._model(tokens[None], cache=layers)
        return self._taps.beside(self._cut.seen.pop()).squeeze(0)

    @staticmethod
    def _trial(cache: "StockCaches") -> mx.array:
        """Never evaluated: it only tells the shapes."""
        return cache.read(mx.zeros((2,), mx.int32), reversible=False)


class StockCaches:
    """mlx-lm's own caches. Any but plain attention's goes back by reading the kept rows again."""

    def __init__(
        self, layers: list[Any], run: Callable[[mx.array, list[Any]], mx.array], offset: int = 0
    ) -> None:
        self.layers = layers
        self.offset = offset
        self.can_cut = all(type(layer) is KVCache for layer in _leaves(layers))
        self._run = run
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
        """mlx-lm's caches grow by themselves."""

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
        twin = StockCaches(copy.deepcopy(self.layers), self._run, length)
        for layer in _leaves(twin.layers) if length < self.offset else ():
            # Contiguous, so that a short copy does not keep a long buffer alive.
            keys, values = (mx.contiguous(each[..., :length, :]) for each in layer.state[:2])
            layer.state = keys, values, length
        return twin


def stock_cache_bytes(layers: list[Any], tokens: int, chunk: int = 0) -> int:
    """The bytes that `tokens` tokens would take, judged from mlx-lm's caches of a few."""
    total = 0
    for layer in _leaves(layers):
        size = sum(array.nbytes for array in _arrays(layer))
        if isinstance(keys := getattr(layer, "keys", None), mx.array):
            held = min(round_up(tokens, KVCache.step), getattr(layer, "max_size", tokens) + chunk)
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
