"""One layer's view of a forward batch, which mlx-lm's code takes for its own cache.

mlx-lm's layers get a pass's R rows as a batch of R sequences of one token, [R, 1, H], with an
offset for each. So their own code does all that concerns one row, the rotary embedding included.
Only attention mixes rows, and there `attention` runs in place of mlx-lm's function.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import mlx.core as mx

from mtplxd.models.caches.quantized import QuantizedKV
from mtplxd.models.operations import AttentionOptions, Operations
from mtplxd.models.protocols import ForwardBatch
from mtplxd.models.rows import join, padded, rotated, split

_EAGER_LAYERS = 4  # in each part of an eager pass


class Window(NamedTuple):
    """What stands in for the mask of a sliding window."""

    size: int


@dataclass(frozen=True)
class CachedKV:
    """The keys and values that each sequence's rows can see in one layer."""

    visible: Sequence[Sequence[Any]]  # arrays [1, heads, positions, channels], or `QuantizedKV`s
    counts: Sequence[int]  # of each sequence's queries, which belong to its last keys
    operations: Operations
    value_size: int  # before padding
    window: int | None = None
    dtype: mx.Dtype = mx.float32
    unmasked: Collection[int] = ()  # as in `ForwardBatch`

    def astype(self, dtype: mx.Dtype) -> Self:
        """Some models widen their keys. Attention does that itself, to the queries' type."""
        return self

    def attend(
        self, queries: mx.array, scale: float, sinks: mx.array | None = None, *, causal: bool = True
    ) -> mx.array:
        """Rotated queries [1, heads, R, channels] to their outputs."""
        operations, mixed = self.operations, []
        parts = split(padded(queries, operations.channel_multiple), self.counts, axis=2)
        for index, (own, (keys, values)) in enumerate(zip(parts, self.visible, strict=True)):
            is_causal = causal and not (self.window and index in self.unmasked)
            options = AttentionOptions(scale, self.window, sinks, is_causal)
            if isinstance(keys, QuantizedKV):
                mixed.append(keys.attention(operations, own, values, options))
            else:
                mixed.append(operations.attention(own, keys, values, options))
        output = join(mixed, axis=2)
        return output if output.shape[-1] == self.value_size else output[..., : self.value_size]


class LayerBatch:
    """Each sequence's cache for one layer, its number of rows, and the rows' positions."""

    def __init__(
        self, batch: ForwardBatch, offset: mx.array, operations: Operations, layer: int
    ) -> None:
        self.caches = [span.cache.layers[layer] for span in batch.spans]
        self.counts = [span.rows for span in batch.spans]
        self.spans, self.offset, self.operations = batch.spans, offset, operations
        self._hands_over = batch.eager and layer % _EAGER_LAYERS == 1
        self.angles, self.unmasked = batch.angles, batch.unmasked
        self.keys: list[mx.array] = []  # mlx-lm's pipelines make these wait for what they send

    def make_mask(self, rows: int, window_size: int | None = None, **_: Any) -> Window | None:
        return Window(window_size) if window_size else None

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[CachedKV, CachedKV]:
        cached = self.append(rotated(swap_rows(keys), self.angles), swap_rows(values))
        return cached, cached

    def append(self, *heads: mx.array) -> CachedKV:
        """Add keys and values [1, heads, R, channels] to each sequence's cache."""
        self._hand_over(heads)
        multiple = self.operations.channel_multiple
        parts = (split(padded(each, multiple), self.counts, axis=2) for each in heads)
        visible = [cache.append(*own) for cache, *own in zip(self.caches, *parts, strict=True)]
        size, window, dtype = heads[-1].shape[-1], self.caches[0].window, heads[-1].dtype
        return CachedKV(visible, self.counts, self.operations, size, window, dtype, self.unmasked)

    def each(self, compute: Callable[..., mx.array], *packed: mx.array, axis: int) -> mx.array:
        """Join `compute(index, *rows)` over the sequences, with `axis` as that of the rows."""
        self._hand_over(packed)
        parts = zip(*(split(array, self.counts, axis) for array in packed), strict=True)
        return join([compute(index, *rows) for index, rows in enumerate(parts)], axis)

    def _hand_over(self, inputs: Sequence[mx.array]) -> None:
        """Start the device on the layers before this one, while Python builds the rest."""
        if self._hands_over:
            mx.async_eval(inputs)


def begin_pass(batch: ForwardBatch, operations: Operations) -> list[LayerBatch]:
    """Count a batch's rows into its caches, and return each layer's view of it."""
    for span in batch.spans:
        span.cache.reserve(span.cache.offset + span.rows)
        span.cache.offset += span.rows
    offset, layers = mx.array(list(batch.positions), mx.int32), batch.spans[0].cache.layers
    return [LayerBatch(batch, offset, operations, layer) for layer in range(len(layers))]


def attention(
    queries: mx.array,
    keys: Any,
    values: Any,
    cache: Any,
    scale: float,
    mask: Any,
    sinks: mx.array | None = None,
) -> mx.array:
    """mlx-lm's `scaled_dot_product_attention`, for what `update_and_fetch` has returned."""
    if cache is None and isinstance(keys, mx.array):  # a pass for the logits, never evaluated
        return queries[..., : values.shape[-1]]
    if not (isinstance(keys, CachedKV) and keys is values and isinstance(mask, Window | None)):
        raise TypeError("attention got keys, values or a mask that the model made itself")
    if mask and mask.size < (keys.window or mask.size + 1):
        keys = replace(keys, window=mask.size)
    queries = rotated(swap_rows(queries), getattr(cache, "angles", None))
    return swap_rows(keys.attend(queries, scale, sinks))


def swap_rows(heads: mx.array) -> mx.array:
    """Heads [R, heads, 1, channels] to [1, heads, R, channels], or back."""
    return heads if heads.shape[0] == heads.shape[2] else heads.swapaxes(0, 2)
