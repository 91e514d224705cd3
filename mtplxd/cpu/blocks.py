"""Runs a whole stack of Llama-style blocks as one node of MLX's graph.

A small model's step is hundreds of tiny operations, and building and scheduling them costs as
much as their arithmetic.
"""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mtplxd.cpu.layers import class_name, pack, packing
from mtplxd.cpu.library import active, native

_BLOCKS = {f"mlx_lm.models.{name}.TransformerBlock" for name in ("llama", "qwen2", "qwen3")}
_TILE = 16
_GROWTH_TOKENS = 256


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


@dataclass
class FusedCache:
    """All keys and values in one array, which passes write in place. No two caches share one."""

    storage: mx.array  # [blocks * 2 * key heads, capacity, head size]
    offset: int = 0
    can_cut = True

    @property
    def nbytes(self) -> int:
        return self.storage.nbytes

    def rollback(self, rows: int) -> None:
        self.offset -= rows

    def arrays(self) -> list[mx.array]:
        return [self.storage]

    def copy(self, length: int | None = None) -> "FusedCache":
        length = self.offset if length is None else length
        storage = native().resize_cache(self.storage, length, _round_up(length, _TILE))
        # The order in which MLX evaluates must not let a later pass write before the copy reads.
        mx.eval(storage)
        return FusedCache(storage, length)

    def reserve(self, rows: int) -> None:
        needed = self.offset + rows
        if needed > self.storage.shape[1]:
            # Growing by a share keeps the copying linear in the length.
            capacity = _round_up(needed + needed // 8, _GROWTH_TOKENS)
            self.storage = native().resize_cache(self.storage, self.offset, capacity)


class FusedBlocks:
    def __init__(self, stack: Any, cache_shape: tuple[int, int], cache_dtype: mx.Dtype) -> None:
        self._stack, self._cache_dtype = stack, cache_dtype
        self._cache_heads, self._head_size = cache_shape

    def __call__(self, x: mx.array, cache: FusedCache) -> mx.array:
        """Rows [S, H] to hidden states [S, H], after the final norm."""
        return self._run(x, cache, wants_hidden=True)[0]

    def fill(self, x: mx.array, cache: FusedCache) -> None:
        """Add the rows' keys and values, and compute no more than they need."""
        self._run(x, cache, wants_hidden=False)

    def new_cache(self) -> FusedCache:
        return FusedCache(mx.zeros((self._cache_heads, 0, self._head_size), self._cache_dtype))

    def cache_bytes(self, tokens: int) -> int:
        return tokens * self._cache_heads * self._head_size * self._cache_dtype.size

    def _run(self, x: mx.array, cache: FusedCache, *, wants_hidden: bool) -> list[mx.array]:
        cache.reserve(len(x))
        outputs: list[mx.array] = self._stack.run(x, cache.storage, cache.offset, wants_hidden)
        cache.storage = outputs[-1]
        cache.offset += len(x)
        return outputs


def fuse(blocks: list[nn.Module], final_norm: nn.Module) -> FusedBlocks | None:
    """Take over the blocks' weights, or return None and leave them if the kernel cannot."""
    if not active() or not all(map(_is_plain, blocks)):
        return None
    attention = blocks[0].self_attn
    key_heads = attention.n_kv_heads
    head_size = attention.k_proj.weight.shape[0] // key_heads
    frequencies = _frequencies(attention.rope, head_size)
    if head_size % _TILE or frequencies is None:
        return None
    # Beside quantized weights, the rounding of a float16 cache is small, and it halves the reading.
    cache_dtype = mx.float16 if "scales" in attention.k_proj else mx.float32
    stack = native().FusedStack(
        list(map(_take, blocks)),
        _norm(final_norm),
        attention.n_heads,
        key_heads,
        attention.scale,
        frequencies,
    )
    return FusedBlocks(stack, (2 * len(blocks) * key_heads, head_size), cache_dtype)


def _matrices(block: nn.Module) -> list[list[nn.Module]]:
    """A block's layers, grouped by the input that they share."""
    attention, mlp = block.self_attn, block.mlp
    return [
        [attention.q_proj, attention.k_proj, attention.v_proj],
        [attention.o_proj],
        [mlp.gate_proj, mlp.up_proj],
        [mlp.down_proj],
    ]


def _is_plain(block: nn.Module) -> bool:
    if class_name(block) not in _BLOCKS or getattr(block, "use_sliding", False):
        return False
    return all(
        type(layer) in (nn.Linear, nn.QuantizedLinear)
        and packing(layer) is not None
        and packing(layer) == packing(group[0])
        for group in _matrices(block)
        for layer in group
    )


def _frequencies(rope: nn.Module, head_size: int) -> list[float] | None:
    kind = class_name(rope).rpartition(".")[2]
    if kind not in ("RoPE", "Llama3RoPE") or rope.traditional or rope.dims != head_size:
        return None
    if kind == "Llama3RoPE":
        return [1 / period for period in rope._freqs.tolist()]
    return [rope.scale * rope.base ** (-i / head_size) for i in range(0, head_size, 2)]


def _take(block: nn.Module) -> tuple[list[Any], list[tuple[Any, float]]]:
    weights = [pack(group) for group in _matrices(block)]
    attention = block.self_attn
    norms = [block.input_layernorm, block.post_attention_layernorm]
    norms += [attention.get("q_norm"), attention.get("k_norm")]
    # Freed block by block, so that the weights are never all in memory twice.
    block.self_attn = block.mlp = None
    return weights, list(map(_norm, norms))


def _norm(norm: nn.Module | None) -> tuple[Any, float]:
    return ([], 0.0) if norm is None else (norm.weight.astype(mx.float32).tolist(), norm.eps)
