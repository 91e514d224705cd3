"""mlx-lm's own caches as a `Cache`, for the fallback model."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models.cache import CacheList, KVCache

from mtplxd.models.caches.export import Shapes, from_rows, require, shares, to_rows
from mtplxd.models.caches.key_values import round_up
from mtplxd.models.rows import join

TRIAL_TOKENS = 2  # in the caches that serve as samples of their shapes
# How `_export_fields` tells each field's kind.
_ARRAY, _NUMBER, _NOTHING = range(3)


class MlxLmCache:
    """One sequence's caches. All but plain attention's roll back by a second pass."""

    def __init__(
        self,
        layers: list[Any],
        run: Callable[[mx.array, list[Any]], mx.array],
        sample: list[Any],
        offset: int = 0,
    ) -> None:
        self.layers = layers
        self.offset = offset
        self.is_trimmable = all(type(layer) is KVCache for layer in _leaves(layers))
        self._run, self._sample, self._capacity = run, sample, 0
        # The reversible passes' tokens, and the layers as they were before them.
        self._reversible: list[mx.array] = []
        self._before: list[Any] = []

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays())

    def arrays(self) -> list[mx.array]:
        return list(_arrays(list(_leaves(self.layers))))

    def forward(self, tokens: mx.array, *, reversible: bool) -> mx.array:
        if reversible and not self._reversible and not self.is_trimmable:
            # Copied arrays share their memory until either side writes.
            self._before = [
                each if type(each) is KVCache else copy.deepcopy(each) for each in self.layers
            ]
        self._reversible = [*self._reversible, tokens] if reversible else []
        self.offset += tokens.size
        return self._run(tokens, self.layers)

    def reserve(self, tokens: int) -> None:
        self._capacity = tokens  # for a restore: in a pass, mlx-lm's caches grow by themselves

    def rollback(self, rows: int) -> None:
        passes, before, self._reversible, self._before = self._reversible, self._before, [], []
        if not rows:
            return
        tokens = join(passes)
        dropped = rows if self.is_trimmable else tokens.size
        self.layers = before or self.layers
        for layer in _leaves(self.layers) if self.is_trimmable else self.layers:
            if type(layer) is KVCache:
                layer.trim(dropped)
        self.offset -= dropped
        if dropped > rows:
            self.forward(tokens[:-rows], reversible=False)

    def shared_blocks(self, *, writing: bool = False) -> dict[int, int]:
        return {}

    def copy(self, length: int | None = None) -> "MlxLmCache":
        length = self.offset if length is None else length
        if length > self.offset or (length < self.offset and not self.is_trimmable):
            raise ValueError(f"cannot trim this cache of {self.offset} tokens to {length}")
        twin = MlxLmCache(copy.deepcopy(self.layers), self._run, self._sample, length)
        for layer in _leaves(twin.layers) if length < self.offset else ():
            # Contiguous, so that a short copy does not keep a long buffer alive.
            keys, values = (mx.contiguous(each[..., :length, :]) for each in layer.state[:2])
            layer.state = keys, values, length
        return twin

    def export_rows(self, start: int, stop: int) -> list[mx.array]:
        if not 0 <= start <= stop <= self.offset:
            raise ValueError(f"this cache of {self.offset} tokens lacks {start} to {stop}")
        layers = self._kind(appends=True)[0] if start < stop else []
        return [to_rows(each, start, stop) for layer in layers for each in layer.state[:2]]

    def export_rest(self) -> list[mx.array]:
        is_empty = self.is_trimmable or not self.offset
        return [] if is_empty else _export_fields(self._kind(appends=False)[0])

    def restore_rows(self, arrays: Sequence[mx.array]) -> None:
        layers, samples = self._kind(appends=True) if arrays else ([], [])
        for layer, sample, own in zip(layers, samples, shares(arrays, len(layers)), strict=True):
            shapes = Shapes()
            shapes.learn([to_rows(each, 0, 1) for each in sample.state[:2]])
            shapes.check(own)
            if layer.empty():
                capacity = round_up(self._capacity, KVCache.step)
                layer.state = (
                    *(mx.zeros((1, x.shape[1], capacity, x.shape[2]), x.dtype) for x in own),
                    0,
                )
            layer.update_and_fetch(*map(from_rows, own))
            require(layer.offset == layers[0].offset)
            self.offset = layer.offset
        mx.eval(self.arrays())

    def restore_rest(self, arrays: Sequence[mx.array], length: int) -> None:
        require(all(layer.offset == length for layer in self._kind(appends=True)[0]))
        if self.is_trimmable or not length:
            require(not arrays)
        else:
            _restore_fields(*self._kind(appends=False), arrays)
        self.offset = length
        mx.eval(self.arrays())

    def _kind(self, *, appends: bool) -> tuple[list[Any], list[Any]]:
        """The layers that add a row for each token, or else the others; and their samples."""
        pairs = [
            (layer, sample)
            for layer, sample in zip(_leaves(self.layers), _leaves(self._sample), strict=True)
            if appends == (type(sample) is KVCache and sample.offset == TRIAL_TOKENS)
        ]
        return [layer for layer, _ in pairs], [sample for _, sample in pairs]


def mlx_lm_cache_bytes(
    layers: list[Any], tokens: int, chunk: int = 0, channel_bytes: float | None = None
) -> int:
    """The bytes that `tokens` tokens would take, judged from mlx-lm's caches of a few."""
    total = 0
    for layer in _leaves(layers):
        size = sum(array.nbytes for array in _arrays(layer))
        if isinstance(keys := getattr(layer, "keys", None), mx.array):
            held = min(round_up(tokens, KVCache.step), getattr(layer, "max_size", tokens) + chunk)
            size = int(size // keys.itemsize * (channel_bytes or keys.itemsize))
            size = size // keys.shape[-2] * held
        total += size
    return total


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


def _export_fields(caches: Sequence[Any]) -> list[mx.array]:
    """Any of mlx-lm's caches: a row of kind and number for each field, then the arrays."""
    values = [value for cache in caches for _, value in _fields(cache)]
    arrays = [value for value in values if isinstance(value, mx.array)]
    # New handles, since mlx-lm writes through the old ones.
    return [mx.array(list(map(_describe, values)), mx.int64), *map(mx.contiguous, arrays)]


def _restore_fields(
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
