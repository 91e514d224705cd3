"""Layers that hold repacked weights, and the swap that puts them into mlx-lm's models."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from mtplxd.cpu.library import active, native


def packing(layer: nn.Module) -> tuple[int, int] | None:
    """A matrix's (bits, group size), (0, 0) if unquantized, or None if no kernel reads it."""
    if "scales" not in layer:
        return 0, 0
    supported = layer.mode == "affine" and layer.bits in (4, 8)
    return (layer.bits, layer.group_size) if supported else None


def pack(layers: Sequence[nn.Module]) -> Any:
    """Native weights with the outputs of these layers, which share one packing, side by side."""

    def joined(name: str) -> mx.array | None:
        if name not in layers[0]:
            return None
        parts = [layer[name] for layer in layers]
        return parts[0] if len(parts) == 1 else mx.concatenate(parts)

    arrays = map(joined, ("weight", "scales", "biases", "bias"))
    return native().Weights(*arrays, layers[0].bits if "scales" in layers[0] else 0)


class PackedLinear(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self._packed = pack([layer])
        self._outputs = layer.weight.shape[-2]

    @property
    def weight(self) -> mx.array:
        """The matrix in float32, made once, for the few models that read it themselves."""
        if "_unpacked" not in self:
            self._unpacked: mx.array = self._packed.lookup(mx.arange(self._outputs))
        return self._unpacked

    def __call__(self, x: mx.array) -> Any:
        return self._packed.matmul(x)


class PackedEmbedding(PackedLinear):
    def __call__(self, x: mx.array) -> Any:
        return self._packed.lookup(x)

    def as_linear(self, x: mx.array) -> Any:
        return self._packed.matmul(x)


class PackedExperts(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self._packed = pack([layer])

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> Any:
        batch = mx.broadcast_shapes(x.shape[:-2], indices.shape)
        rows = mx.broadcast_to(x, (*batch, *x.shape[-2:]))
        choices = mx.broadcast_to(indices[..., None], rows.shape[:-1])
        return self._packed.expert_matmul(rows, choices)


def shortlist(
    rough: nn.Module, rows: mx.array, exact: nn.Module
) -> Callable[[mx.array], mx.array] | None:
    """Stands in for `exact` on one input, or is None if either layer is not native.

    `rough` is a coarse copy of these `rows` of it. Its few largest outputs are computed again from
    `exact`, which mends the near ties that it gets wrong. Outputs outside `rows` are -inf.
    """
    if not (isinstance(rough, PackedLinear) and isinstance(exact, PackedLinear)):
        return None
    mx.eval(rows)
    return lambda x: rough._packed.shortlist(x, rows, exact._packed)


# By name and not by isinstance, because a subclass may compute something else.
_PACKED = {
    "mlx.nn.layers.linear.Linear": PackedLinear,
    "mlx.nn.layers.quantized.QuantizedLinear": PackedLinear,
    "mlx.nn.layers.embedding.Embedding": PackedEmbedding,
    "mlx.nn.layers.quantized.QuantizedEmbedding": PackedEmbedding,
    "mlx_lm.models.switch_layers.SwitchLinear": PackedExperts,
    "mlx_lm.models.switch_layers.QuantizedSwitchLinear": PackedExperts,
}


def class_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def accelerate(module: nn.Module) -> None:
    """Swap a module's matrices for native ones, in place. It then computes in float32."""
    if not active():
        return
    pending = module.named_modules()
    while pending:
        # One at a time, so that the weights are never all in memory twice.
        path, layer = pending.pop()
        replacement = _PACKED.get(class_name(layer))
        if path and replacement and packing(layer):
            module.update_modules(tree_unflatten([(path, replacement(layer))]))
    module.set_dtype(mx.float32)
    mx.eval(module.parameters())
