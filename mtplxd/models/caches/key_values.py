"""The KV cache of one attention layer, for one sequence."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mtplxd.models.caches.export import Shapes, from_rows, require, shares, to_rows
from mtplxd.models.caches.quantized import QuantizedKV
from mtplxd.schema.model import MAX_ROUND_TOKENS

GROWTH = 256  # tokens
# A window's keys start at a multiple of this, so that the native kernel sums them in one order.
_ALIGNMENT = 16
# The tokens before a window that a draft model's rollback may need again.
_ROLLBACK_SLACK = MAX_ROUND_TOKENS


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


class KeyValues:
    """What attention keeps of each token, as arrays [1, heads, positions, channels] in time order.

    With a window, the arrays hold the positions from `_start` on, and drop older ones when full.
    With `kv_format`, they are kept and returned in that format.
    """

    def __init__(
        self,
        window: int | None = None,
        shapes: Shapes | None = None,
        kv_format: type[QuantizedKV] | None = None,
    ) -> None:
        self._shapes, self._kv_format = shapes or Shapes(), kv_format
        self.window = window
        self.is_trimmable = window is None
        self.offset = 0
        self._parts: list[mx.array] = []
        self._start = self._capacity = 0

    def arrays(self) -> list[mx.array]:
        return self._parts

    def append(self, *new: mx.array) -> list[Any]:
        """Add rows, and return all that they can see."""
        if self._kv_format:
            new = tuple(part for each in new for part in self._kv_format.encode(each))
        if not self._parts:
            self._shapes.learn([to_rows(each, 0, 1) for each in new])
        first = self.offset
        self._write(new)
        return self.visible(first)

    def visible(self, position: int) -> list[Any]:
        """What the rows from this position on can see, and perhaps a few keys before."""
        first = self._window_start(position) - self._start
        parts = [part[:, :, first : self.offset - self._start] for part in self._parts]
        if not self._kv_format:
            return parts
        return list(map(self._kv_format, shares(parts, len(parts) // self._kv_format.PARTS)))

    def reserve(self, tokens: int) -> None:
        self._capacity = tokens
        if self._parts and self.window is None and round_up(tokens, GROWTH) != self._end:
            self._reallocate(tokens)
            mx.eval(self._parts)  # Now, so that only one layer is ever in memory twice.

    def rollback(self, rows: int) -> None:
        self.offset -= rows

    def copy(self, length: int) -> "KeyValues":
        """Without a window, the copy has the very same list of arrays. See `LayerCaches`."""
        twin = KeyValues(self.window, self._shapes, self._kv_format)
        twin.offset, twin._parts, twin._start = length, self._parts, self._start
        if self.window:
            twin.unshare(length + 1)
        return twin

    def unshare(self, tokens: int) -> None:
        """Move to arrays of its own, with space for so many tokens."""
        self._parts = list(self._parts)
        self._reallocate(tokens)
        mx.eval(self._parts)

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
            tokens = min(tokens, self.window + _ROLLBACK_SLACK + _ALIGNMENT + chunk) + GROWTH
        token = sum(part.shape[1] * part.shape[3] * part.itemsize for part in self._parts)
        return token * round_up(tokens, GROWTH)

    @property
    def _end(self) -> int:
        return self._start + self._parts[0].shape[2]

    @property
    def _oldest_needed(self) -> int:
        return max(self._start, self._window_start(self.offset - _ROLLBACK_SLACK))

    def _write(self, new: Sequence[mx.array]) -> None:
        first, end = self.offset, self.offset + new[0].shape[2]
        if not self._parts:
            self._parts[:] = [each[:, :, :0] for each in new]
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
        end = end + GROWTH if self.window else round_up(max(end, self._capacity), GROWTH)
        kept = [part[:, :, start - self._start : self.offset - self._start] for part in self._parts]
        padding = [(0, 0), (0, 0), (0, end - self.offset), (0, 0)]
        self._parts[:], self._start = [mx.pad(part, padding) for part in kept], start
