"""All layers' caches of one sequence, as one `Cache`."""

from collections.abc import Sequence
from typing import Any, Self
from weakref import WeakSet

import mlx.core as mx

from mtplxd.models.caches.export import require, shares
from mtplxd.models.caches.key_values import GROWTH, round_up


class LayerCaches:
    """One sequence's caches: a KeyValues or a DeltaState for each layer that has any.

    Copies share the keys and values of full attention, since a token's never change. The longest
    copy appends to them in place. Any other takes its own part away in `reserve`, before it writes.
    """

    def __init__(self, layers: list[Any], offset: int = 0) -> None:
        self.layers = layers
        self.offset = offset
        self.is_trimmable = all(layer.is_trimmable for layer in layers)
        self._reserved = 0
        self._sharers = WeakSet([self])

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays())

    def arrays(self) -> list[mx.array]:
        return [array for layer in self.layers for array in layer.arrays()]

    def reserve(self, tokens: int) -> None:
        if not self._is_longest:
            self._sharers.remove(self)
            self._sharers = WeakSet([self])
            for layer in self._layers(is_trimmable=True):
                layer.unshare(tokens)
        if tokens > self._reserved:
            self._reserved = round_up(tokens, GROWTH)
            for layer in self.layers:
                layer.reserve(tokens)

    def rollback(self, rows: int) -> None:
        self.offset -= rows
        for layer in self.layers:
            layer.rollback(rows)

    def copy(self, length: int | None = None) -> Self:
        length = self.offset if length is None else length
        if length > self.offset or (length < self.offset and not self.is_trimmable):
            raise ValueError(f"cannot trim this cache of {self.offset} tokens to {length}")
        twin = type(self)([layer.copy(length) for layer in self.layers], length)
        twin._sharers = self._sharers
        self._sharers.add(twin)
        return twin

    def shared_blocks(self, *, writing: bool = False) -> dict[int, int]:
        if writing and not self._is_longest:
            return {}
        arrays = (array for layer in self._layers(is_trimmable=True) for array in layer.arrays())
        return {id(self._sharers): sum(array.nbytes for array in arrays)}

    def export_rows(self, start: int, stop: int) -> list[mx.array]:
        if not 0 <= start <= stop <= self.offset:
            raise ValueError(f"this cache of {self.offset} tokens lacks {start} to {stop}")
        layers = self._layers(is_trimmable=True) if start < stop else []
        return [array for layer in layers for array in layer.export_rows(start, stop)]

    def export_rest(self) -> list[mx.array]:
        layers = self._layers(is_trimmable=False) if self.offset else []
        return [array for layer in layers for array in layer.export_rest()]

    def restore_rows(self, arrays: Sequence[mx.array]) -> None:
        layers = self._layers(is_trimmable=True) if arrays else []
        for layer, own in zip(layers, shares(arrays, len(layers)), strict=True):
            layer.restore_rows(own)
            require(layer.offset == layers[0].offset)
            self.offset = layer.offset
        mx.eval(self.arrays())

    def restore_rest(self, arrays: Sequence[mx.array], length: int) -> None:
        require(all(layer.offset == length for layer in self._layers(is_trimmable=True)))
        layers = self._layers(is_trimmable=False) if length else []
        for layer, own in zip(layers, shares(arrays, len(layers)), strict=True):
            layer.restore_rest(own, length)
        self.offset = length
        mx.eval(self.arrays())

    def bytes_at(self, tokens: int, chunk: int) -> int:
        sizes = [layer.bytes_at(tokens, chunk) for layer in self.layers]
        return sum(sizes) + max(sizes, default=0)  # A layer that grows is there twice.

    @property
    def _is_longest(self) -> bool:
        return len(self._sharers) == 1 or all(each.offset <= self.offset for each in self._sharers)

    def _layers(self, *, is_trimmable: bool) -> list[Any]:
        return [layer for layer in self.layers if layer.is_trimmable == is_trimmable]
