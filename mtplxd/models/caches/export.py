"""Exporting caches as plain arrays, and checking those arrays when they come back."""

from collections.abc import Sequence

import mlx.core as mx


def require(fits: bool) -> None:
    if not fits:
        raise ValueError("these arrays are not what this model's cache exported")


def to_rows(array: mx.array, start: int, stop: int) -> mx.array:
    """Positions of [1, heads, positions, channels] as [tokens, heads, channels]."""
    return mx.contiguous(array[0, :, start:stop].swapaxes(0, 1))


def from_rows(rows: mx.array) -> mx.array:
    return rows.swapaxes(0, 1)[None]


def shares(arrays: Sequence[mx.array], layers: int) -> list[Sequence[mx.array]]:
    """As many arrays for each layer."""
    size = len(arrays) // max(layers, 1)
    require(size * layers == len(arrays) and (size > 0 or not layers))
    return [arrays[index * size : (index + 1) * size] for index in range(layers)]


class Shapes:
    """The shapes in one layer's caches, past their first axis. A first pass tells them."""

    def __init__(self) -> None:
        self._known: list[tuple[tuple[int, ...], mx.Dtype]] = []

    def learn(self, arrays: Sequence[mx.array]) -> None:
        self._known = [(each.shape[1:], each.dtype) for each in arrays]

    def check(self, arrays: Sequence[mx.array]) -> int:
        """Raises ValueError unless they fit. Returns the length of their first axis."""
        require(all(each.ndim > 1 and len(each) == len(arrays[0]) for each in arrays))
        found = [(each.shape[1:], each.dtype) for each in arrays]
        require(found == (self._known or found))
        return len(arrays[0])
