"""Keyed Gumbel sampling on MLX's operations. The native kernel samples the same tokens."""

import math
from collections.abc import Sequence
from itertools import groupby

import mlx.core as mx

from mtplxd.models.protocols import SamplingRow
from mtplxd.models.rows import join, split


def sample(logits: mx.array, rows: Sequence[SamplingRow], *, compiled: bool) -> mx.array:
    """Logits [R, V] to tokens [R]. Neighbouring rows with the same filters are sampled together."""
    runs = [list(run) for _, run in groupby(rows, key=lambda row: row[1:])]
    parts = split(logits, [len(run) for run in runs])
    return join([_sample_alike(*each, compiled) for each in zip(parts, runs, strict=True)])


def _sample_alike(logits: mx.array, rows: Sequence[SamplingRow], compiled: bool) -> mx.array:
    _, temperature, top_k, top_p, min_p = rows[0]
    if temperature == 0:
        return mx.argmax(logits, axis=-1).astype(mx.int32)
    # As arrays, these values are inputs. As floats, each new one would be compiled anew.
    nucleus = mx.array(top_p, mx.float32) if top_p < 1 else None
    log_min_p = mx.array(math.log(min_p), mx.float32) if min_p > 0 else None
    top_k = top_k if 0 < top_k < logits.shape[-1] else 0
    keys = mx.array([row.key for row in rows], mx.uint32)
    function = _compiled_sample if compiled else _sample
    return function(logits, keys, mx.array(temperature, mx.float32), top_k, nucleus, log_min_p)


def _sample(
    logits: mx.array,
    keys: mx.array,
    temperature: mx.array,
    top_k: int,
    top_p: mx.array | None,
    log_min_p: mx.array | None,
) -> mx.array:
    scores = logits / temperature
    noisy = scores + gumbel_noise(mx.arange(logits.shape[-1], dtype=mx.uint32), keys[:, None])
    if (floor := _least_survivor(scores, top_k, top_p, log_min_p)) is not None:
        noisy = mx.where(scores >= floor, noisy, -mx.inf)
    return mx.argmax(noisy, axis=-1).astype(mx.int32)


# On a GPU, compiling makes the noise one pass over the vocabulary instead of thirty, and spares
# Python the building of this graph for every draft.
_compiled_sample = mx.compile(_sample)


def gumbel_noise(ids: mx.array, keys: mx.array) -> mx.array:
    bits = _mix32(_mix32(ids + _uint32(0x9E3779B9)) ^ keys)
    # A division, since a compiled kernel spells its constants in decimal and 2**23 is exact there.
    uniform = ((bits >> 9).astype(mx.float32) + 0.5) / 2**23
    return -mx.log(-mx.log(uniform))


def _least_survivor(
    scores: mx.array, top_k: int, top_p: mx.array | None, log_min_p: mx.array | None
) -> mx.array | None:
    """Each row's lowest score that passes top-k, then top-p, then min-p. Ties survive."""
    floor = None
    best = scores
    if top_k:
        best = mx.take_along_axis(scores, top_indices(scores, top_k), axis=-1)
        floor = best.min(axis=-1, keepdims=True)
    if top_p is not None:
        survivors = scores if floor is None else mx.where(scores >= floor, scores, -mx.inf)
        best = -mx.sort(-best, axis=-1)
        shares = mx.exp(best - mx.logsumexp(survivors, axis=-1, keepdims=True))
        needed = mx.cumsum(shares, axis=-1, inclusive=False) < top_p
        floor = mx.where(needed, best, best[:, :1]).min(axis=-1, keepdims=True)
    if log_min_p is not None:
        relative = best.max(axis=-1, keepdims=True) + log_min_p
        floor = relative if floor is None else mx.maximum(floor, relative)
    return floor


def top_indices(scores: mx.array, count: int) -> mx.array:
    """The places of each row's `count` highest scores, in no order. Of equals, any may be taken.

    Metal sorts a whole row to partition it. But the highest scores all lie in the `count` blocks
    with the highest maxima, so it is enough to sort the maxima, and then those blocks.
    """
    *rows, size = scores.shape
    width = 2 ** round(math.log2(size / count) / 2)  # makes the two sorts about equally long
    if width == 1:
        return _top_by_sorting(scores, count)
    end = size - size % width
    blocks = _top_by_sorting(scores[..., :end].reshape(*rows, -1, width).max(axis=-1), count)
    places = (blocks[..., None] * width + mx.arange(width, dtype=blocks.dtype)).flatten(-2)
    if end < size:
        rest = mx.broadcast_to(mx.arange(end, size, dtype=places.dtype), (*rows, size - end))
        places = mx.concatenate([places, rest], axis=-1)
    best = _top_by_sorting(mx.take_along_axis(scores, places, axis=-1), count)
    return mx.take_along_axis(places, best, axis=-1)


def _top_by_sorting(scores: mx.array, count: int) -> mx.array:
    return mx.argpartition(-scores, count - 1, axis=-1)[..., :count]


def _uint32(value: int) -> mx.array:
    return mx.array(value, mx.uint32)


def _mix32(x: mx.array) -> mx.array:
    x = (x ^ (x >> 16)) * _uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * _uint32(0x846CA68B)
    return x ^ (x >> 16)
