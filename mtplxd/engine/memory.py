"""How much memory the caches may take, and the limits that MLX is given."""

import bisect
import ctypes
import sys
from dataclasses import dataclass

import mlx.core as mx
import psutil

from mtplxd.host.hardware import total_memory
from mtplxd.models.protocols import LoadedModel
from mtplxd.schema.model import Backend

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
    capacity = _capacity(model.info.backend)
    if cache_bytes is None:
        # The CPU kernels widen float16 weights, so they can take more than they do on disk.
        spare = capacity * _USABLE_SHARE - max(model.info.weight_bytes, mx.get_active_memory())
        cache_bytes = int(max(spare, capacity * _LEAST_CACHE_SHARE))
    lengths = range(1, model.info.context_length + 1)
    most_tokens = bisect.bisect_right(lengths, cache_bytes, key=model.trunk.cache_bytes)
    return MemoryPlan(cache_bytes, int(capacity * _PREFIX_CACHE_SHARE), most_tokens)


def limit_mlx(backend: Backend) -> None:
    """Bound the pool of freed buffers, and on a Mac keep the weights from being paged out."""
    capacity = _capacity(backend)
    mx.set_cache_limit(min(capacity // 16, 2**31 if backend in ("metal", "cuda") else 2**26))
    if backend == "metal" and mx.metal.is_available():
        mx.set_wired_limit(capacity)


def shortage() -> int:
    """The bytes to give back so that the machine is no longer short of memory; usually 0."""
    memory = psutil.virtual_memory()
    return max(int(memory.total * _LOW_FREE_SHARE) - memory.available, 0)


def return_to_system() -> None:
    """Hand back the memory of arrays that nothing refers to any more."""
    mx.synchronize()
    mx.clear_cache()
    # glibc keeps freed blocks for itself until it is told otherwise.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _capacity(backend: Backend) -> int:
    key = {"metal": "max_recommended_working_set_size", "cuda": "total_memory"}.get(backend, "")
    return int(mx.device_info().get(key) or total_memory())
