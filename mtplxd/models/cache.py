"""mlx-lm's per-layer caches as one cache that can be rolled back and copied."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import CacheList, KVCache, RotatingKVCache

from mtplxd.models.delta import DeltaCache

_REVERSIBLE = (KVCache, RotatingKVCache, DeltaCache)


class LayerCaches:
    def __init__(self, layers: list[Any], offset: int = 0) -> None:
        self.layers = layers
        self.offset = offset
        self._leaves = list(_leaves(layers))
        self._rows = 0
        self._redo: Callable[[int], None] | None = None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays())

    @property
    def can_cut(self) -> bool:
        return all(type(layer) is KVCache for layer in self._leaves)

    def arrays(self) -> list[mx.array]:
        return list(_arrays(self._leaves))

    def begin_pass(self, rows: int, reread: Callable[[int], object] | None = None) -> None:
        """Count the rows of a pass. `reread(n)` repeats its first n, and makes it reversible."""
        self._rows, self._redo = rows, None
        for layer in self._leaves:
            if type(layer) is DeltaCache:
                layer.recording, layer.record = reread is not None, None
        if reread and not all(type(layer) in _REVERSIBLE for layer in self._leaves):
            self._redo = self._prepare_redo(reread)
        self.offset += rows

    def rollback(self, rows: int) -> None:
        redo, self._redo = self._redo, None
        if redo and rows:
            redo(self._rows - rows)
            return
        self.offset -= rows
        for layer in self._leaves:
            if type(layer) is DeltaCache:
                layer.rollback(rows)
            elif rows and type(layer) is RotatingKVCache and self._rows > 1:
                _cut_window(layer, rows)
            elif rows:
                layer.trim(rows)

    def copy(self, length: int | None = None) -> "LayerCaches":
        length = self.offset if length is None else length
        if length > self.offset or (length < self.offset and not self.can_cut):
            raise ValueError(f"cannot cut this cache of {self.offset} tokens to {length}")
        # Copied arrays share their memory until either side writes.
        twin = LayerCaches(copy.deepcopy(self.layers), length)
        for layer in twin._leaves:
            if type(layer) is DeltaCache:
                layer.record = None
            elif type(layer) is KVCache and length < layer.offset:
                # Contiguous, so that a short copy does not keep a long buffer alive.
                layer.keys = mx.contiguous(layer.keys[..., :length, :])
                layer.values = mx.contiguous(layer.values[..., :length, :])
                layer.offset = length
        return twin

    def size_at(self, tokens: int) -> int:
        """The bytes that `tokens` tokens would take, judged from a cache that holds a few."""
        total = 0
        for layer in self._leaves:
            size = sum(array.nbytes for array in _arrays(layer))
            if isinstance(keys := getattr(layer, "keys", None), mx.array):
                size = size // keys.shape[-2] * min(tokens, getattr(layer, "max_size", tokens))
            total += size
        return total

    def _prepare_redo(self, reread: Callable[[int], object]) -> Callable[[int], None]:
        """The slow way back, for recurrences such as Mamba's, whose models have no head."""
        offset = self.offset
        before = [None if type(each) is KVCache else copy.deepcopy(each) for each in self._leaves]

        def redo(kept: int) -> None:
            for layer, saved in zip(self._leaves, before, strict=True):
                if saved is None:
                    layer.trim(self.offset - offset)
                else:
                    layer.__dict__ = saved.__dict__
            self.offset = offset
            if kept:
                reread(kept)

        return redo


def newest(layer: Any) -> tuple[mx.array, mx.array]:
    """The keys and values of an attention layer that lie in its window, in any order."""
    keys, values = layer.keys_and_values()
    if isinstance(layer, RotatingKVCache) and keys.shape[2] > layer.max_size:
        return keys[..., -layer.max_size :, :], values[..., -layer.max_size :, :]
    return keys, values


def _cut_window(layer: RotatingKVCache, rows: int) -> None:
    """A pass of several rows leaves the window in time order, with room for each row's view."""
    layer.offset -= rows
    length = layer.keys.shape[2] - rows
    # Dropping a whole pass leaves a full window one short, of a row that nothing will see again.
    padding = [(0, 0), (0, 0), (max(0, min(layer.offset, layer.max_size) - length), 0), (0, 0)]
    keys, values = layer.keys[..., :length, :], layer.values[..., :length, :]
    if padding[2][0]:
        keys, values = mx.pad(keys, padding), mx.pad(values, padding)
    layer.keys, layer.values, layer._idx = keys, values, keys.shape[2]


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
