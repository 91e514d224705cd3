"""Packing rows into one array and taking them out. A batch of one adds nothing to the graph."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray


def join(arrays: Sequence[mx.array], axis: int = 0) -> mx.array:
    return arrays[0] if len(arrays) == 1 else mx.concatenate(list(arrays), axis=axis)


def split(array: mx.array, counts: Sequence[int], axis: int = 0) -> list[mx.array]:
    if len(counts) == 1:
        return [array]
    return list(mx.split(array, list(accumulate(counts[:-1])), axis=axis))


def take(array: mx.array, rows: Sequence[int]) -> mx.array:
    """These rows, which must be in rising order."""
    if len(rows) == len(array):
        return array
    if not rows or rows[-1] - rows[0] + 1 == len(rows):
        first = rows[0] if rows else 0
        return array[first : first + len(rows)]
    return array[mx.array(list(rows))]


def padded(x: mx.array, multiple: int) -> mx.array:
    """Heads [1, heads, R, channels], with zeros up to a multiple of so many channels."""
    missing = -x.shape[-1] % multiple
    return mx.pad(x, [(0, 0), (0, 0), (0, 0), (0, missing)]) if missing else x


def rotated(x: mx.array, angles: NDArray[np.float64] | None) -> mx.array:
    """Heads [..., R, channels], with channels i and i + n turned by angle i of a row's n."""
    if angles is None:
        return x
    count = angles.shape[-1]
    cos, sin = (mx.array(each(angles).astype(np.float32)) for each in (np.cos, np.sin))
    first, second, rest = x[..., :count], x[..., count : 2 * count], x[..., 2 * count :]
    turned = [first * cos - second * sin, second * cos + first * sin]
    return mx.concatenate([*(each.astype(x.dtype) for each in turned), rest], axis=-1)


def last_rows(counts: Iterable[int]) -> list[int]:
    return [end - 1 for end in accumulate(counts)]


def to_ints(array: mx.array) -> list[int]:
    ids: list[int] = array.tolist()  # type: ignore[assignment]
    return ids
