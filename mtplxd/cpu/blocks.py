"""Runs a whole stack of decoder blocks as one node of MLX's graph.

A small model's step is hundreds of tiny operations, and building and scheduling them costs as
much as their arithmetic. Each block is described from its modules, so the caller must check that
the model's code does with them what the kernel does.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import mlx.core as mx
import mlx.nn as nn

from mtplxd.cpu.layers import NativeNorm, NativeRope, PackedLinear
from mtplxd.cpu.library import native
from mtplxd.schema.model import MAX_ROUND_TOKENS

if TYPE_CHECKING:
    from mtplxd.models.protocols import Cache, ForwardBatch

_DELTA_NORM_EPS = 1e-6
# The matrices that share an input, in each of the ways in which models store them.
_QKV = (("q_proj", "k_proj", "v_proj"), ("qkv_proj",))
_GATE_UP = (("gate_proj", "up_proj"), ("gate_up_proj",))
_DELTA_INPUTS = (("in_proj_qkv", "in_proj_b", "in_proj_a", "in_proj_z"),)
_NORMS = ("input_layernorm", "post_attention_layernorm")


class _UnfusibleError(Exception):
    """A block that the kernel has no description for."""


class FusedBlocks:
    """Decoder blocks and their final norm. Their caches are pages, shared until one is written."""

    def __init__(self, stack: Any, kv_bits: int) -> None:
        self._stack, self.kv_bits = stack, kv_bits

    def __call__(self, batch: "ForwardBatch", aux_layers: Sequence[int] = ()) -> mx.array:
        """Embeddings [R, H] to hidden states, with the auxiliary ones after them."""
        angles = () if batch.angles is None else batch.angles.ravel().tolist()
        rows = batch.embeddings, batch.positions, angles, batch.spans
        hidden: mx.array = self._stack.run(*rows, aux_layers, not batch.fills_only)
        # MLX cannot see that a pass depends on the one before, so they are queued in order.
        mx.async_eval(hidden)
        return hidden

    def fill(self, batch: "ForwardBatch") -> None:
        """Add the rows to their caches, and compute no more than that needs."""
        self(batch._replace(fills_only=True))

    def new_cache(self) -> "Cache":
        cache: Cache = self._stack.new_cache()
        return cache

    def cache_bytes(self, tokens: int) -> int:
        return int(self._stack.cache_bytes(tokens, MAX_ROUND_TOKENS))


def fuse(
    blocks: Sequence[nn.Module], final_norm: nn.Module | None, kv_bits: int | None = None
) -> FusedBlocks | None:
    """A stack on the weights of accelerated blocks, or None if they do not fit the kernel."""
    try:
        described = list(map(_describe, blocks))
        # Beside quantized weights, a float16 cache rounds little, and halves the reading.
        kv_bits = kv_bits or (16 if _matrices(blocks[0].mlp, _GATE_UP)[0].is_quantized else 32)
        return FusedBlocks(native().FusedStack(described, _norm(final_norm), kv_bits), kv_bits)
    except (_UnfusibleError, AttributeError, IndexError, ValueError):
        return None


def may_fuse(blocks: Sequence[nn.Module]) -> bool:
    """Whether `fuse` should take these blocks, judged by their parts, with no weights read."""
    mixers, mlp = ("self_attn", "linear_attn"), {"down_proj", *_GATE_UP[0], *_GATE_UP[1]}
    parts = ({*block} - {*mixers} == {*_NORMS, "mlp"} and {*block.mlp} <= mlp for block in blocks)
    return all(parts) and all(isinstance(block[_NORMS[0]], nn.RMSNorm) for block in blocks)


def _describe(block: nn.Module) -> Any:
    described, mixer = native().Block(), "linear_attn" if "linear_attn" in block else "self_attn"
    gate_up = _matrices(block.mlp, _GATE_UP)
    _require_only(block, *_NORMS, mixer, "mlp")
    _require_only(block.mlp, *_GATE_UP[len(gate_up) == 1], "down_proj")
    described.before_mixer, described.before_mlp = (_norm(block[name]) for name in _NORMS)
    described.residual_scale = getattr(block, "residual_multiplier", 1)
    if mixer == "self_attn":
        inputs, output = _describe_attention(block.self_attn, described)
    else:
        inputs, output = _describe_delta(block.linear_attn.layer, described)
    groups = inputs, [output], gate_up, [block.mlp.down_proj]
    described.weights = [[layer.native for layer in group] for group in groups]
    return described


def _describe_attention(layer: nn.Module, described: Any) -> tuple[list[Any], Any]:
    inputs = _matrices(layer, _QKV)
    _require_only(layer, *_QKV[len(inputs) == 1], "o_proj", "q_norm", "k_norm", "rope")
    names = ("n_heads", "num_attention_heads", "num_heads")
    heads = next((getattr(layer, n) for n in names if hasattr(layer, n)), 1)
    width = layer.o_proj.shape[1]
    # Qwen's hybrids follow each query with a gate for its head's output.
    gated = len(inputs) > 1 and inputs[0].shape[0] == 2 * width
    size = width // heads
    key_heads = (sum(each.shape[0] for each in inputs) - width * (1 + gated)) // (2 * size)
    described.attention = native().AttentionShape(heads, key_heads, size, layer.scale, gated)
    if isinstance(rope := layer.get("rope"), NativeRope):
        described.rope = native().Rope(rope.frequencies.tolist(), rope.traditional, rope.mscale)
    elif rope is not None and type(rope).__name__ != "NoPE":
        raise _UnfusibleError
    if "q_norm" in layer:
        described.query_norm, described.key_norm = _norm(layer.q_norm), _norm(layer.k_norm)
    return inputs, layer.o_proj


def _describe_delta(layer: nn.Module, described: Any) -> tuple[list[Any], Any]:
    inputs, size = _matrices(layer, _DELTA_INPUTS), layer.head_k_dim
    heads = layer.num_v_heads, layer.num_k_heads
    described.delta = native().DeltaShape(*heads, size, layer.head_v_dim, layer.conv_kernel_size)
    # Keys get unit length, and queries the scale of attention too.
    described.query_norm = native().Norm([1 / size] * size, _DELTA_NORM_EPS / size)
    described.key_norm = native().Norm([size**-0.5] * size, _DELTA_NORM_EPS / size)
    described.output_norm = native().Norm(_floats(layer.norm.weight), layer.norm.eps)
    described.taps = _floats(layer.conv1d.weight[..., 0].T)
    described.decay_rate = _floats(mx.exp(layer.A_log.astype(mx.float32)))
    described.decay_bias = _floats(layer.dt_bias)
    return inputs, layer.out_proj


def _matrices(module: nn.Module, spellings: Sequence[Sequence[str]]) -> list[PackedLinear]:
    for names in spellings:
        if all(isinstance(module.get(name), PackedLinear) for name in names):
            return [module[name] for name in names]
    raise _UnfusibleError


def _require_only(module: nn.Module, *names: str) -> None:
    """Any other part of a module would be left out."""
    if not module.keys() <= set(names):
        raise _UnfusibleError


def _norm(norm: nn.Module | None) -> Any:
    if not isinstance(norm, NativeNorm):
        raise _UnfusibleError
    return native().Norm(_floats(norm.weight), norm.eps)


def _floats(array: mx.array) -> Any:
    return array.astype(mx.float32).flatten().tolist()
