"""One layer's view of a forward batch. mlx-lm's code passes it along in place of a cache."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from mtplxd.models.protocols import ForwardBatch, Span
from mtplxd.models.rows import join, split


class Positions:
    """The rotary position of each row of a pass."""

    def __init__(self, positions: Sequence[int]) -> None:
        self.values, first = positions, positions[0]
        is_one_run = list(positions) == list(range(first, first + len(positions)))
        self._each = None if is_one_run else mx.array(list(positions), mx.int32)

    def rotate(self, rope: Callable[..., mx.array], x: mx.array) -> mx.array:
        """Apply `rope` to heads [1, heads, R, channels]."""
        if self._each is None:
            return rope(x, offset=self.values[0])
        # MLX takes an offset for each entry of the batch axis.
        return rope(x.swapaxes(0, 2), offset=self._each).swapaxes(0, 2)


class LayerBatch:
    """Each sequence's cache for one layer, its number of rows, and the rows' positions."""

    def __init__(self, spans: Sequence[Span], positions: Positions, layer: int) -> None:
        self.caches = [span.cache.layers[layer] for span in spans]
        self.counts = [span.rows for span in spans]
        self.spans, self.positions = spans, positions
        self.keys: list[mx.array] = []  # mlx-lm's pipelines make these wait for what they send

    def make_mask(self, *args: Any, **kwargs: Any) -> None:
        """mlx-lm asks its caches for masks, and our layers need none."""

    def each(self, compute: Callable[..., mx.array], *packed: mx.array, axis: int) -> mx.array:
        """Join `compute(index, *rows)` over the sequences, with `axis` as that of the rows."""
        parts = zip(*(split(array, self.counts, axis) for array in packed), strict=True)
        return join([compute(index, *rows) for index, rows in enumerate(parts)], axis)


def begin_pass(batch: ForwardBatch) -> list[LayerBatch]:
    """Count a batch's rows into its caches, and return each layer's view of it."""
    spans, positions = batch.spans, Positions(batch.positions)
    for span in spans:
        span.cache.offset += span.rows
        span.cache.reserve(span.cache.offset)
    return [LayerBatch(spans, positions, layer) for layer in range(len(spans[0].cache.layers))]
