"""How much memory the caches may take, and giving memory back."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import mlx.core as mx

from mtplxd.host import heap
from mtplxd.host.hardware import available_memory, total_memory
from mtplxd.models.protocols import LoadedModel, LoadedPooler
from mtplxd.schema.model import MAX_ROUND_TOKENS

# The rest is for a pass, MLX's freed buffers and the process itself.
_USABLE_SHARE = 0.9
_PASS_SHARE = 1 / 16
# Weights that fill the machine by themselves may still run, slowly, so short texts are allowed.
_LEAST_CACHE_SHARE = 0.02
_LOW_FREE_SHARE = 0.05
# Most requests may use the whole context and few do, so memory is set aside only this far ahead.
_RESERVED_TOKENS = 1024


@dataclass
class MemoryPlan:
    """How one model divides the memory, in bytes."""

    weight_bytes: int
    most_cache_bytes: int  # for running requests and the prefix cache together
    cache_bytes: int  # the part of that which other models leave at present
    most_tokens: int  # in one sequence, when it has all of `most_cache_bytes`
    sequence_bytes: Callable[[int], int]  # what must be free for so many tokens to run
    pass_bytes: int  # for prefilling a chunk, beside the weights and the caches


def usable(device_bytes: int) -> int:
    """The bytes that all models' weights and caches may take together."""
    return int(device_bytes * _USABLE_SHARE)


def left_for_caches(free: int, device_bytes: int) -> int:
    return max(free, int(device_bytes * _LEAST_CACHE_SHARE))


def plan_memory(
    model: LoadedModel | LoadedPooler, total: int, cache_bytes: int | None = None
) -> MemoryPlan:
    """`total` is the budget of all models."""
    weights = model.info.weight_bytes
    capacity = model.backend.capacity()
    share = int(capacity * _PASS_SHARE)

    def for_pass(tokens: int) -> int:
        """Chunks shrink to fit the share, but only so far. The caches give up any more."""
        return max(share, model.footprint.bytes_at(MAX_ROUND_TOKENS, tokens))

    def for_caches(tokens: int) -> int:
        left = left_for_caches(total + share - for_pass(tokens) - weights, capacity)
        return left if cache_bytes is None else cache_bytes

    lengths = range(1, model.info.context_length + 1)
    most_tokens = bisect.bisect_right(
        lengths, 0, key=lambda n: model.least_bytes(n) - for_caches(n)
    )
    most = for_caches(most_tokens)

    @lru_cache(maxsize=256)
    def sequence_bytes(tokens: int) -> int:
        return min(model.cache_bytes(tokens), most) if tokens else 0

    return MemoryPlan(weights, most, most, most_tokens, sequence_bytes, for_pass(most_tokens))


def tokens_to_reserve(length: int, remaining: int) -> int:
    """The tokens to set memory aside for, for a sequence that may grow by `remaining`."""
    return length + min(remaining, _RESERVED_TOKENS)


def in_use() -> int:
    return mx.get_active_memory() + heap.mapped_bytes()


def peak() -> int:
    """The most that was `in_use` since MLX's peak was reset."""
    return mx.get_peak_memory() + heap.mapped_bytes()


def shortage() -> int:
    """The bytes to give back so that the machine or container is no longer short; usually 0."""
    try:
        return max(int(total_memory() * _LOW_FREE_SHARE) - available_memory(), 0)
    except OSError:  # such as no descriptor left to read the figures with
        return 0


def release_pool() -> None:
    """Let go of the freed buffers that MLX keeps for reuse."""
    mx.clear_cache()


def forget_random_keys() -> None:
    """Building a layer adds to a chain of lazy random keys, which its thread would keep forever."""
    mx.random.seed(0)


def return_to_system() -> None:
    """Hand back the memory of arrays that nothing refers to any more."""
    mx.synchronize()
    mx.clear_cache()
    heap.trim()
