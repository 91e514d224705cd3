"""How much memory the caches may take, and giving memory back."""

import bisect
import ctypes
import sys
from dataclasses import dataclass

import mlx.core as mx

from mtplxd.host.hardware import available_memory, total_memory
from mtplxd.models.backend import Backend
from mtplxd.models.protocols import LoadedModel

# The rest is for activations, MLX's buffers and the process itself.
_USABLE_SHARE = 0.9
# Weights that fill the machine by themselves may still run, slowly, so short texts are allowed.
_LEAST_CACHE_SHARE = 0.02
_PREFIX_CACHE_SHARE = 0.125
_LOW_FREE_SHARE = 0.05


@dataclass(frozen=True)
class MemoryPlan:
    cache_bytes: int  # for running requests and the prefix cache together
    prefix_cache_bytes: int  # unless the settings say otherwise
    most_tokens: int  # in one text, when it has all of `cache_bytes`


def plan_memory(model: LoadedModel, cache_bytes: int | None = None) -> MemoryPlan:
    capacity = model.backend.capacity()
    if cache_bytes is None:
        cache_bytes = spare_bytes(model.backend, model.info.weight_bytes)
    lengths = range(1, model.info.context_length + 1)
    most_tokens = bisect.bisect_right(lengths, cache_bytes, key=model.least_bytes)
    return MemoryPlan(cache_bytes, int(capacity * _PREFIX_CACHE_SHARE), most_tokens)


def spare_bytes(backend: Backend, weight_bytes: int = 0) -> int:
    """What the weights leave for caches."""
    capacity = backend.capacity()
    # The CPU kernels widen float16 weights, so they can take more than they do on disk.
    spare = capacity * _USABLE_SHARE - max(weight_bytes, mx.get_active_memory())
    return int(max(spare, capacity * _LEAST_CACHE_SHARE))


def in_use() -> int:
    return mx.get_active_memory()


def shortage() -> int:
    """The bytes to give back so that the machine or container is no longer short; usually 0."""
    try:
        return max(int(total_memory() * _LOW_FREE_SHARE) - available_memory(), 0)
    except OSError:  # such as no descriptor left to read the figures with
        return 0


def release_pool() -> None:
    """Let go of the freed buffers that MLX keeps for reuse."""
    mx.clear_cache()


def return_to_system() -> None:
    """Hand back the memory of arrays that nothing refers to any more."""
    mx.synchronize()
    mx.clear_cache()
    # glibc keeps freed blocks for itself until it is told otherwise.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
