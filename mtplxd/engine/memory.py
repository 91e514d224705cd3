"""How much memory the caches may take, and giving memory back."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import mlx.core as mx

from mtplxd.host import heap
from mtplxd.host.hardware import available_memory, total_memory
from mtplxd.models import hub
from mtplxd.models.backend import current_backend
from mtplxd.models.inspection import inspect
from mtplxd.models.narrow import FEW_ROWS
from mtplxd.models.protocols import LoadedModel
from mtplxd.settings import Settings

# The rest is for a pass, MLX's freed buffers and the process itself.
_USABLE_SHARE = 0.9
_PASS_SHARE = 1 / 16
# Weights that fill the machine by themselves may still run, slowly, so short texts are allowed.
_LEAST_CACHE_SHARE = 0.02
_PREFIX_CACHE_SHARE = 0.125
_LOW_FREE_SHARE = 0.05
# Most requests may use the whole context and few do, so memory is set aside only this far ahead.
_RESERVED_TOKENS = 1024


@dataclass
class MemoryPlan:
    weight_bytes: int
    most_cache_bytes: int  # for running requests and the prefix cache together
    cache_bytes: int  # the part of that which other models leave at present
    prefix_cache_bytes: int  # unless the settings say otherwise
    most_tokens: int  # in one text, when it has all of `most_cache_bytes`
    text_bytes: Callable[[int], int]  # what must be free for a text of so many tokens to run
    pass_bytes: int  # for reading a chunk, beside the weights and the caches


def usable() -> int:
    """The bytes that all models' weights and caches may take together."""
    return int(current_backend().capacity() * _USABLE_SHARE)


def weigh(settings: Settings) -> int:
    """What a downloaded model's weights will take. Raises ModelError if it cannot run."""
    name = settings.model or hub.default_model()
    hub.locate(name, with_code=settings.trust_remote_code, download=False)
    return inspect(name, settings).weight_bytes


def plan_memory(
    model: LoadedModel, total: int, grown: int, cache_bytes: int | None = None
) -> MemoryPlan:
    """`total` is the budget, and `grown` is how much more MLX holds than before the load."""
    # The CPU kernels widen float16 weights, so they can take twice what they do on disk. Any
    # growth beyond that is another model's.
    weights = min(max(model.info.weight_bytes, grown), 2 * model.info.weight_bytes)
    capacity = model.backend.capacity()
    share = int(capacity * _PASS_SHARE)

    def for_pass(tokens: int) -> int:
        """Chunks shrink to fit the share, but only so far. The caches give up any more."""
        return max(share, model.footprint.bytes_at(FEW_ROWS, tokens))

    def for_caches(tokens: int) -> int:
        left = max(total + share - for_pass(tokens) - weights, capacity * _LEAST_CACHE_SHARE)
        return int(left) if cache_bytes is None else cache_bytes

    lengths = range(1, model.info.context_length + 1)
    most_tokens = bisect.bisect_right(
        lengths, 0, key=lambda n: model.least_bytes(n) - for_caches(n)
    )
    most = for_caches(most_tokens)

    @lru_cache(maxsize=256)
    def text_bytes(tokens: int) -> int:
        return min(model.cache_bytes(tokens), most) if tokens else 0

    prefixes = int(capacity * _PREFIX_CACHE_SHARE)
    return MemoryPlan(weights, most, most, prefixes, most_tokens, text_bytes, for_pass(most_tokens))


def reach(length: int, remaining: int) -> int:
    """The tokens to set memory aside for, for a text that may grow by `remaining`."""
    return length + min(remaining, _RESERVED_TOKENS)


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
    heap.trim()
