"""The caches of layers that run on MLX's graph: one class for each kind, and all as one."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import mlx.core as mx

from mtplxd.models.exports import Shapes, from_rows, require, shares, to_rows
from mtplxd.models.narrow import Narrow
from mtplxd.models.operations import Operations
from mtplxd.models.protocols import Span
from mtplxd.models.rows import join, split

_GROWTH = 256  # tokens
# A window's keys start at a multiple of this, so that the native kernel sums them in one order.
_ALIGNMENT = 16
_ROLLBACK_SLACK = 16  # tokens before a window that a draft model's rollback may need again


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


class KeyValues:
    """What attention keeps of each token, as arrays [1, heads, positions, channels] in time order.

    With a window, the arrays hold the positions from `_start` on, and drop older ones when full.
    With `narrow`, they are kept and returned in that format.
    """

    def __init__(
        self,
        window: int | None = None,
        shapes: Shapes | None = None,
        narrow: type[Narrow] | None = None,
    ) -> None:
        self._shapes, self._narrow = shapes or Shapes(), narrow
        self.window = window
        self.can_cut = window is None
        self.offset = 0
        self._parts: list[mx.array] = []
        self._start = self._room = 0

    def arrays(self) -> list[mx.array]:
        return self._parts

    def append(self, *new: mx.array) -> list[Any]:
        """Add rows, and return all that they can see."""
        if self._narrow:
            new = tuple(part for each in new for part in self._narrow.encode(each))
        if not self._parts:
            self._shapes.learn([to_rows(each, 0, 1) for each in new])
        first = self.offset
        self._write(new)
        return self.visible(first)

    def visible(self, position: int) -> list[Any]:
        """What the rows from this position on can see, and perhaps a few keys before."""
        first = self._window_start(position) - self._start
        parts = [part[:, :, first : self.offset - self._start] for part in self._parts]
        if not self._narrow:
            return parts
        return list(map(self._narrow, shares(parts, len(parts) // self._narrow.PARTS)))

    def reserve(self, tokens: int) -> None:
        self._room = tokens
        if self._parts and self.window is None and tokens > self._end:
            self._reallocate(tokens)
            mx.eval(self._parts)  # Now, so that only one layer is ever in memory twice.

    def rollback(self, rows: int) -> None:
        self.offset -= rows

    def copy(self, length: int, room: int) -> "KeyValues":
        twin = KeyValues(self.window, self._shapes, self._narrow)
        twin.offset, twin._parts, twin._start, twin._room = length, self._parts, self._start, room
        if self._parts:
            twin._reallocate(length + 1)
            mx.eval(twin._parts)
        return twin

    def export_rows(self, start: int, stop: int) -> list[mx.array]:
        return [to_rows(part, start - self._start, stop - self._start) for part in self._parts]

    def export_rest(self) -> list[mx.array]:
        return self.export_rows(self._oldest_needed, self.offset)

    def restore_rows(self, arrays: Sequence[mx.array]) -> None:
        self._shapes.check(arrays)
        self._write(list(map(from_rows, arrays)))

    def restore_rest(self, arrays: Sequence[mx.array], length: int) -> None:
        start = length - self._shapes.check(arrays)
        require(0 <= start <= self._window_start(length) and start % _ALIGNMENT == 0)
        self._parts, self._start, self.offset = [], start, start
        self.restore_rows(arrays)

    def bytes_at(self, tokens: int, chunk: int) -> int:
        """Its size once it has read `tokens`, `chunk` at a time. It must have read some."""
        if self.window:
            tokens = min(tokens, self.window + _ROLLBACK_SLACK + _ALIGNMENT + chunk) + _GROWTH
        token = sum(part.shape[1] * part.shape[3] * part.itemsize for part in self._parts)
        return token * round_up(tokens, _GROWTH)

    @property
    def _end(self) -> int:
        return self._start + self._parts[0].shape[2]

    @property
    def _oldest_needed(self) -> int:
        return max(self._start, self._window_start(self.offset - _ROLLBACK_SLACK))

    def _write(self, new: Sequence[mx.array]) -> None:
        first, end = self.offset, self.offset + new[0].shape[2]
        if not self._parts:
            self._parts = [each[:, :, :0] for each in new]
        if end > self._end:
            self._reallocate(end)
        for part, rows in zip(self._parts, new, strict=True):
            part[:, :, first - self._start : end - self._start] = rows
        self.offset = end

    def _window_start(self, position: int) -> int:
        first = max(0, position + 1 - self.window) if self.window else 0
        return first - first % _ALIGNMENT

    def _reallocate(self, end: int) -> None:
        start = self._oldest_needed
        end = end + _GROWTH if self.window else round_up(max(end, self._room), _GROWTH)
        kept = [part[:, :, start - self._start : self.offset - self._start] for part in self._parts]
        padding = [(0, 0), (0, 0), (0, end - self.offset), (0, 0)]
        self._parts, self._start = [mx.pad(part, padding) for part in kept], start


class DeltaState:
    """A gated delta layer's last inputs to its convolution, and its recurrent state.

    The recurrence cannot be inverted. So reversible passes keep their starting state and their few
    inputs, and a rollback runs the recurrence alone over the rows that stay.
    """

    can_cut = False

    def __init__(self, operations: Operations, shapes: Shapes) -> None:
        self.history: mx.array | None = None
        self.state: mx.array | None = None
        self._operations, self._shapes = operations, shapes
        # For each reversible pass: the convolution's window, the inputs and the state before.
        self._passes: list[tuple[mx.array, Sequence[mx.array], mx.array]] = []

    def arrays(self) -> list[mx.array]:
        return [each for each in (self.history, self.state) if each is not None]

    def advance(self, window: mx.array, inputs: Sequence[mx.array], reversible: bool) -> mx.array:
        """`window` is the history, then the new rows' inputs to the convolution."""
        assert self.state is not None
        self._passes = [*self._passes, (window, inputs, self.state)] if reversible else []
        output, self.state = self._operations.gated_delta(inputs, self.state)
        # Contiguous, so that the cache does not keep a whole prefill chunk alive.
        self.history = mx.contiguous(window[:, inputs[0].shape[1] :])
        return output

    def reserve(self, tokens: int) -> None:
        """Its size is fixed."""

    def rollback(self, rows: int) -> None:
        passes, self._passes = self._passes, []
        while rows:
            window, inputs, self.state = passes.pop()
            count = inputs[0].shape[1]
            kept = max(0, count - rows)
            rows -= count - kept
            self.history, self.state = self._operations.replay(window, inputs, self.state, kept)

    def copy(self, length: int, room: int) -> "DeltaState":
        twin = DeltaState(self._operations, self._shapes)
        twin.history, twin.state = self.history, self.state  # Neither is written in place.
        return twin

    def export_rest(self) -> list[mx.array]:
        return list(map(mx.contiguous, self.arrays()))

    def restore_rest(self, arrays: Sequence[mx.array], length: int) -> None:
        require(self._shapes.check(arrays) == 1)
        self.history, self.state = arrays

    def bytes_at(self, tokens: int, chunk: int) -> int:
        # A reversible pass holds the state before it, and its rollback makes a third.
        return 3 * sum(each.nbytes for each in self.arrays())


class LayerCaches:
    """One sequence's caches: a KeyValues or a DeltaState for each layer that has any."""

    def __init__(self, layers: list[Any], offset: int = 0) -> None:
        self.layers = layers
        self.offset = offset
        self.can_cut = all(layer.can_cut for layer in layers)
        self._reserved = 0

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays())

    def arrays(self) -> list[mx.array]:
        return [array for layer in self.layers for array in layer.arrays()]

    def reserve(self, tokens: int) -> None:
        if tokens > self._reserved:
            self._reserved = round_up(tokens, _GROWTH)
            for layer in self.layers:
                layer.reserve(tokens)

    def rollback(self, rows: int) -> None:
        self.offset -= rows
        for layer in self.layers:
            layer.rollback(rows)

    def copy(self, length: int | None = None, room: int = 0, *, consume: bool = False) -> Self:
        length = self.offset if length is None else length
        if length > self.offset or (length < self.offset and not self.can_cut):
            raise ValueError(f"cannot cut this cache of {self.offset} tokens to {length}")
        sources = self.layers if consume else list(self.layers)
        return type(self)([sources.pop(0).copy(length, room) for _ in range(len(sources))], length)

    def export_rows(self, start: int, stop: int) -> list[mx.array]:
        if not 0 <= start <= stop <= self.offset:
            raise ValueError(f"this cache of {self.offset} tokens lacks {start} to {stop}")
        layers = self._layers(can_cut=True) if start < stop else []
        return [array for layer in layers for array in layer.export_rows(start, stop)]

    def export_rest(self) -> list[mx.array]:
        layers = self._layers(can_cut=False) if self.offset else []
        return [array for layer in layers for array in layer.export_rest()]

    def restore_rows(self, arrays: Sequence[mx.array]) -> None:
        layers = self._layers(can_cut=True) if arrays else []
        for layer, own in zip(layers, shares(arrays, len(layers)), strict=True):
            layer.restore_rows(own)
            require(layer.offset == layers[0].offset)
            self.offset = layer.offset
        mx.eval(self.arrays())

    def restore_rest(self, arrays: Sequence[mx.array], length: int) -> None:
        require(all(layer.offset == length for layer in self._layers(can_cut=True)))
        layers = self._layers(can_cut=False) if length else []
        for layer, own in zip(layers, shares(arrays, len(layers)), strict=True):
            layer.restore_rest(own, length)
        self.offset = length
        mx.eval(self.arrays())

    def bytes_at(self, tokens: int, chunk: int) -> int:
        sizes = [layer.bytes_at(tokens, chunk) for layer in self.layers]
        return sum(sizes) + max(sizes, default=0)  # A layer that grows is there twice.

    def _layers(self, *, can_cut: bool) -> list[Any]:
        return [layer for layer in self.layers if layer.can_cut == can_cut]


class LayerSpans:
    """What a layer gets in place of mlx-lm's cache: each sequence's own, and its rows."""

    def __init__(self, spans: Sequence[Span], layer: int) -> None:
        self.caches = [span.cache.layers[layer] for span in spans]
        self.counts = [span.rows for span in spans]
        self.spans = spans
        self.keys: list[mx.array] = []  # mlx-lm's pipelines make these wait for what they send

    @staticmethod
    def for_pass(spans: Sequence[Span]) -> list["LayerSpans"]:
        """Count a pass's rows into its caches, and give each layer its own."""
        for span in spans:
            span.cache.offset += span.rows
            span.cache.reserve(span.cache.offset)
        return [LayerSpans(spans, layer) for layer in range(len(spans[0].cache.layers))]

    def make_mask(self, *args: Any, **kwargs: Any) -> None:
        """mlx-lm asks its caches for masks, and our layers need none."""

    def each(self, compute: Callable[..., mx.array], *packed: mx.array, axis: int) -> mx.array:
        """Join `compute(index, *rows)` over the sequences, with `axis` as that of the rows."""
        if len(self.counts) == 1:
            return compute(0, *packed)
        parts = zip(*(split(array, self.counts, axis) for array in packed), strict=True)
        return join([compute(index, *rows) for index, rows in enumerate(parts)], axis)
