"""What the caches on MLX's graph share in giving their contents as plain arrays, and back."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

# How `export_fields` tells each field's kind.
_ARRAY, _NUMBER, _NOTHING = range(3)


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


def export_fields(caches: Sequence[Any]) -> list[mx.array]:
    """Any of mlx-lm's caches: a row of kind and number for each field, then the arrays."""
    values = [value for cache in caches for _, value in _fields(cache)]
    arrays = [value for value in values if isinstance(value, mx.array)]
    # New handles, since mlx-lm writes through the old ones.
    return [mx.array(list(map(_describe, values)), mx.int64), *map(mx.contiguous, arrays)]


def restore_fields(
    caches: Sequence[Any], samples: Sequence[Any], given: Sequence[mx.array]
) -> None:
    """`samples` are the same caches after any pass."""
    fields = list(map(_fields, samples))
    require(
        len(given) > 0
        and given[0].dtype == mx.int64
        and given[0].shape == (sum(map(len, fields)), 2)
    )
    table: Any = given[0].tolist()
    require(sum(kind == _ARRAY for kind, _ in table) == len(given) - 1)
    rows, arrays = iter(table), iter(given[1:])
    for cache, own in zip(caches, fields, strict=True):
        restored = []
        for (name, sample), (kind, number) in zip(own, rows, strict=False):
            plain = number if kind == _NUMBER else None
            value = mx.contiguous(next(arrays)) if kind == _ARRAY else plain
            require(_is_like(value, sample, grows=hasattr(cache, "offset")))
            restored.append((name, value))
        vars(cache).update(tree_unflatten(restored))


def _fields(cache: Any) -> Any:
    return tree_flatten(dict(sorted(vars(cache).items())))


def _describe(value: Any) -> list[int]:
    if isinstance(value, mx.array):
        return [_ARRAY, 0]
    return [_NOTHING, 0] if value is None else [_NUMBER, int(value)]


def _is_like(value: Any, sample: Any, *, grows: bool) -> bool:
    """A cache that counts tokens has them on its last axis but one."""
    if not isinstance(value, mx.array) or not isinstance(sample, mx.array):
        return type(value) is type(sample) or (grows and (value is None or sample is None))
    ours, theirs = (
        (*each.shape[:-2], *each.shape[-1:]) if grows else each.shape for each in (value, sample)
    )
    return (ours, value.ndim, value.dtype) == (theirs, sample.ndim, sample.dtype)
