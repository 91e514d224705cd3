"""Runs a whole stack of decoder blocks as one node of MLX's graph.

A small model's step is hundreds of tiny operations, and building and scheduling them costs as
much as their arithmetic.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import mlx.core as mx
import mlx.nn as nn

from mtplxd.cpu.layers import class_name, frequencies, pack, packing
from mtplxd.cpu.library import active, native
from mtplxd.schema.model import MAX_ROUND_TOKENS

if TYPE_CHECKING:
    from mtplxd.models.protocols import Cache, ForwardBatch

_PLAIN_BLOCKS = {f"mlx_lm.models.{name}.TransformerBlock" for name in ("llama", "qwen2", "qwen3")}
_HYBRID_BLOCK = "mlx_lm.models.qwen3_5.DecoderLayer"
_TILE = 16
_DELTA_NORM_EPS = 1e-6

_Norm = tuple[Any, float]
_NO_NORM: _Norm = ([], 0.0)


class FusedBlocks:
    """Decoder blocks and their final norm. Their caches are pages, shared until one is written."""

    def __init__(self, stack: Any, kv_bits: int) -> None:
        self._stack, self.kv_bits = stack, kv_bits

    def __call__(self, batch: "ForwardBatch", aux_layers: Sequence[int] = ()) -> mx.array:
        """Embeddings [R, H] to hidden states, with the auxiliary ones after them."""
        return self._run(batch, aux_layers, wants_hidden=True)

    def fill(self, batch: "ForwardBatch") -> None:
        """Add the rows to their caches, and compute no more than that needs."""
        self._run(batch, (), wants_hidden=False)

    def new_cache(self) -> "Cache":
        cache: Cache = self._stack.new_cache()
        return cache

    def cache_bytes(self, tokens: int) -> int:
        return int(self._stack.cache_bytes(tokens, MAX_ROUND_TOKENS))

    def _run(
        self, batch: "ForwardBatch", aux_layers: Sequence[int], *, wants_hidden: bool
    ) -> mx.array:
        spans, positions, _, x = batch
        hidden: mx.array = self._stack.run(x, positions, spans, aux_layers, wants_hidden)
        # MLX cannot see that a pass depends on the one before, so they are queued in order.
        mx.async_eval(hidden)
        return hidden


def fuse(
    blocks: list[nn.Module], final_norm: nn.Module, kv_bits: int | None = None
) -> FusedBlocks | None:
    """Take over the blocks' weights, or return None and leave them if the kernel cannot."""
    if not active() or not all(map(_is_fusible, blocks)):
        return None
    attention = next((block.self_attn for block in blocks if "self_attn" in block), None)
    shape = _attention_shape(attention) if attention else None
    if attention is None or shape is None:
        return None
    delta = next((block.linear_attn for block in blocks if "linear_attn" in block), None)
    # Beside quantized weights, the rounding of a float16 cache is small, and it halves the reading.
    kv_bits = kv_bits or (16 if "scales" in attention.k_proj else 32)
    taken = list(map(_take, blocks))
    stack = native().FusedStack(taken, _norm(final_norm), shape, _delta_shape(delta), kv_bits)
    return FusedBlocks(stack, kv_bits)


def _attention_shape(attention: nn.Module) -> Any:
    key_heads = getattr(attention, "n_kv_heads", None) or attention.num_key_value_heads
    heads = getattr(attention, "n_heads", None) or attention.num_attention_heads
    size = attention.k_proj.weight.shape[0] // key_heads
    rates = frequencies(attention.rope)
    if size % _TILE or rates is None or attention.rope.traditional:
        return None
    if getattr(attention.rope, "mscale", 1.0) != 1.0:
        return None
    gated = attention.q_proj.weight.shape[0] == 2 * heads * size
    return native().AttentionShape(heads, key_heads, size, attention.scale, gated, rates)


def _delta_shape(delta: nn.Module | None) -> Any:
    if delta is None:
        return native().DeltaShape(0, 0, 0, 0, 0)
    heads = delta.num_v_heads, delta.num_k_heads
    return native().DeltaShape(*heads, delta.head_k_dim, delta.head_v_dim, delta.conv_kernel_size)


def _matrices(block: nn.Module) -> list[list[nn.Module]]:
    """A block's layers, grouped by the input that they share."""
    if "linear_attn" in block:
        mixer = block.linear_attn
        inputs = [mixer.in_proj_qkv, mixer.in_proj_b, mixer.in_proj_a, mixer.in_proj_z]
        output = mixer.out_proj
    else:
        mixer = block.self_attn
        inputs, output = [mixer.q_proj, mixer.k_proj, mixer.v_proj], mixer.o_proj
    return [inputs, [output], [block.mlp.gate_proj, block.mlp.up_proj], [block.mlp.down_proj]]


def _is_fusible(block: nn.Module) -> bool:
    known = class_name(block) in (*_PLAIN_BLOCKS, _HYBRID_BLOCK)
    if not known or getattr(block, "use_sliding", False) or "gate_proj" not in block.mlp:
        return False
    return all(
        type(layer) in (nn.Linear, nn.QuantizedLinear)
        and packing(layer) is not None
        and packing(layer) == packing(group[0])
        for group in _matrices(block)
        for layer in group
    )


def _take(block: nn.Module) -> tuple[list[Any], list[_Norm], list[Any]]:
    weights = [pack(group) for group in _matrices(block)]
    norms = [_norm(block.input_layernorm), _norm(block.post_attention_layernorm)]
    vectors: list[Any] = [[], [], []]
    if "linear_attn" in block:
        delta = block.linear_attn
        # Keys get unit length, and queries the scale of attention too.
        size, eps = delta.head_k_dim, _DELTA_NORM_EPS / delta.head_k_dim
        norms += [([1 / size] * size, eps), ([size**-0.5] * size, eps), _norm(delta.norm)]
        rates = mx.exp(delta.A_log.astype(mx.float32))
        vectors = list(map(_floats, (delta.conv1d.weight[..., 0].T, rates, delta.dt_bias)))
    else:
        norms += [_norm(block.self_attn.get(name)) for name in ("q_norm", "k_norm")] + [_NO_NORM]
    # Freed block by block, so that the weights are never all in memory twice.
    block.clear()
    return weights, norms, vectors


def _norm(norm: nn.Module | None) -> _Norm:
    return _NO_NORM if norm is None else (_floats(norm.weight), norm.eps)


def _floats(array: mx.array) -> Any:
    return array.astype(mx.float32).flatten().tolist()
