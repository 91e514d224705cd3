"""Layers that run on the native kernels, and the swap that puts them into mlx-lm's models."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_unflatten

from mtplxd.cpu.library import active, native


def packing(layer: nn.Module) -> tuple[int, int] | None:
    """A matrix's (bits, group size), (0, 0) if unquantized, or None if no kernel reads it."""
    if "scales" not in layer:
        return 0, 0
    supported = layer.mode == "affine" and layer.bits in (4, 8)
    return (layer.bits, layer.group_size) if supported else None


def pack(layer: nn.Module, *stored: Any) -> Any:
    """A layer's matrix in the native kernels' layout. `stored` is a mapped file and an offset."""
    if hasattr(layer, "tiles") and not stored:
        return layer.tiles
    arrays = map(layer.get, ("weight", "scales", "biases", "bias"))
    return native().Weights(*arrays, layer.bits if "scales" in layer else 0, *stored)


def tile(layer: nn.Module, *stored: Any) -> Any:
    """Pack a quantized layer before its swap. Its own arrays then take no memory until read."""
    layer.tiles = pack(layer, *stored)
    for name, array in zip(("weight", "scales", "biases"), layer.tiles.untiled(), strict=True):
        layer[name] = array.astype(layer[name].dtype)
    return layer.tiles


class _Packed(nn.Module):
    """A matrix, or a stack of them, in the native kernels' layout."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.native, self.is_quantized = pack(layer), "scales" in layer

    @property
    def shape(self) -> tuple[int, ...]:
        """[outputs, inputs], after the size of the stack if there is one."""
        return tuple(self.native.shape)


class PackedLinear(_Packed):
    """A linear layer on the native kernels."""

    @property
    def weight(self) -> mx.array:
        """The matrix in float32, made once, for the few models that read it themselves."""
        if "_unpacked" not in self:
            self._unpacked: mx.array = self.rows(mx.arange(self.shape[0]))
        return self._unpacked

    def rows(self, indices: mx.array) -> Any:
        return self.native.lookup(indices)

    def __call__(self, x: mx.array) -> Any:
        return self.native.matmul(x)


class PackedEmbedding(PackedLinear):
    """An embedding on the native kernels."""

    def __call__(self, x: mx.array) -> Any:
        return self.rows(x)

    def as_linear(self, x: mx.array) -> Any:
        return self.native.matmul(x)


class PackedExperts(_Packed):
    """A matrix for each expert, on the native kernels."""

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> Any:
        batch = mx.broadcast_shapes(x.shape[:-2], indices.shape)
        rows = mx.broadcast_to(x, (*batch, *x.shape[-2:]))
        choices = mx.broadcast_to(indices[..., None], rows.shape[:-1])
        return self.native.expert_matmul(rows, choices)


class PackedHeads(_Packed):
    """A matrix for each head of attention, applied to rows [1, heads, R, inputs]."""

    def __call__(self, x: mx.array) -> Any:
        heads = mx.arange(x.shape[1], dtype=mx.uint32)[:, None]
        return self.native.expert_matmul(x, mx.broadcast_to(heads, x.shape[:-1]))


class NativeNorm(nn.Module):
    """An RMS norm on the native kernels."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.eps = norm.eps
        if "weight" in norm:
            self.weight = norm.weight.astype(mx.float32) + (class_name(norm) in _GAIN_MINUS_ONE)

    def __call__(self, x: mx.array) -> Any:
        return native().rms_norm(x.astype(mx.float32), self.get("weight"), self.eps)


class NativeRope(nn.Module):
    """A rotary embedding with fixed frequencies, on the native kernels."""

    def __init__(self, rope: nn.Module) -> None:
        super().__init__()
        self.dims, self.traditional = rope.dims, rope.traditional
        self.mscale = getattr(rope, "mscale", 1.0)
        # As a list, it would count as a child of the module.
        self.frequencies = np.array(frequencies(rope), np.float32)

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> Any:
        """`offset` is the first position, or one for each entry of the batch axis."""
        if self.mscale != 1.0:
            x = x * mx.where(mx.arange(x.shape[-1]) < self.dims, self.mscale, 1.0)
        return native().rope(x, self.frequencies.tolist(), self.traditional, mx.array(offset))


def frequencies(rope: nn.Module) -> list[float] | None:
    """The angle by which each pair of channels turns for each position, if that is fixed."""
    if class_name(rope) == _PLAIN_ROPE:
        return [rope.scale * rope.base ** (-i / rope.dims) for i in range(0, rope.dims, 2)]
    if class_name(rope) == _OWN_ROPE:
        return list(rope.frequencies())
    if class_name(rope) in _TABLED_ROPES:
        return [1 / period for period in rope._freqs.tolist()]
    return None


def shortlist(
    rough: nn.Module, rows: mx.array, exact: nn.Module
) -> Callable[[mx.array], mx.array] | None:
    """Stands in for `exact`, or is None if either layer is not native.

    `rough` is a coarse copy of these `rows` of it. Its few largest outputs are computed again from
    `exact`, which mends the near ties that it gets wrong. Outputs outside `rows` are -inf.
    """
    if not (isinstance(rough, PackedLinear) and isinstance(exact, PackedLinear)):
        return None
    mx.eval(rows)
    return lambda x: rough.native.shortlist(x, rows, exact.native)


# By name and not by isinstance, because a subclass may compute something else.
_PACKED = {
    "mlx.nn.layers.linear.Linear": PackedLinear,
    "mlx.nn.layers.quantized.QuantizedLinear": PackedLinear,
    "mlx.nn.layers.embedding.Embedding": PackedEmbedding,
    "mlx.nn.layers.quantized.QuantizedEmbedding": PackedEmbedding,
    "mlx_lm.models.switch_layers.SwitchLinear": PackedExperts,
    "mlx_lm.models.switch_layers.QuantizedSwitchLinear": PackedExperts,
}
# Only latent attention's own adapter multiplies these in the one direction that is packed.
_PACKED_HEADS = {f"mlx_lm.models.mla.{name}" for name in ("MultiLinear", "QuantizedMultiLinear")}
_GAIN_MINUS_ONE = {f"mlx_lm.models.{name}.RMSNorm" for name in ("gemma", "gemma2", "gemma3_text")}
_NORMS = {
    "mlx.nn.layers.normalization.RMSNorm",
    "mlx_lm.models.gemma4_text.RMSNormNoScale",
    *_GAIN_MINUS_ONE,
}
_PLAIN_ROPE = "mlx.nn.layers.positional_encoding.RoPE"
_OWN_ROPE = "mtplxd.models.layers.rope.Rope"
_TABLED_ROPES = {
    f"mlx_lm.models.rope_utils.{name}RoPE" for name in ("Llama3", "Yarn", "Proportional")
}


def class_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def can_tile(layer: nn.Module) -> bool:
    is_matrix = class_name(layer) in _PACKED or class_name(layer) in _PACKED_HEADS
    return is_matrix and "scales" in layer and packing(layer) is not None


def unsupported_matrices(module: nn.Module) -> list[str]:
    """The packings in a module that no kernel reads, such as "6-bit affine"."""
    matrices = [each for each in module.modules() if class_name(each) in _PACKED]
    return sorted({f"{each.bits}-bit {each.mode}" for each in matrices if not packing(each)})


def accelerate(module: nn.Module, *, packed: bool = False) -> None:
    """Swap a module's layers for native ones, in place. It then computes in float32.

    Until its layers take `packed` rows, only matrices and norms are swapped: a model's own code may
    use the others in any way.
    """
    if not active():
        return
    pending = module.named_modules()
    while pending:
        # One at a time, so that the weights are never all in memory twice.
        path, layer = pending.pop()
        if path and (replacement := _replacement(layer, packed)):
            module.update_modules(tree_unflatten([(path, replacement(layer))]))
    module.set_dtype(mx.float32)
    mx.eval(module.parameters())


def _replacement(layer: nn.Module, packed: bool) -> type[nn.Module] | None:
    name = class_name(layer)
    if name in _NORMS:
        return NativeNorm
    if packed and name in (_OWN_ROPE, _PLAIN_ROPE, *_TABLED_ROPES):
        return NativeRope
    if packed and name in _PACKED_HEADS:
        return PackedHeads if packing(layer) else None
    return _PACKED[name] if name in _PACKED and packing(layer) else None
