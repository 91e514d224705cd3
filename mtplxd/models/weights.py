"""Puts stored tensors into modules, and modules into the form in which they will run."""

from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.utils import infer_quant_config

from mtplxd.checkpoints.checkpoint import Tensors
from mtplxd.errors import ModelError
from mtplxd.models.backend import current_backend

Weights = dict[str, mx.array]

# Errors here pick the wrong experts or reach every later layer, and the matrices are small.
_SENSITIVE = ("gate", "shared_expert_gate", "router.proj", "fc", "centroids")
_VOCABULARY = ("embed_tokens", "lm_head")


def read(tensors: Tensors) -> Weights:
    """These tensors and no others, each read from disk when it is first used."""
    weights: Weights = {}
    for file in {tensor.file for tensor in tensors.values()}:
        stored: Any = mx.load(str(file), format="safetensors")
        weights |= {name: stored[name] for name in stored if name in tensors}
    return weights


def fill(module: nn.Module, weights: Weights) -> None:
    """Give a head its weights, quantized or not, or name the first that does not fit."""

    def packing(path: str, leaf: nn.Module) -> Any:
        if not all(f"{path}.{name}" in weights for name in ("weight", "scales")):
            return False
        found = infer_quant_config(path, leaf, weights)
        if found["group_size"] not in (16, 32, 64, 128) or found["bits"] not in (2, 3, 4, 5, 6, 8):
            raise _wrong_shape(f"{path}.weight", weights[f"{path}.weight"], leaf.weight)
        return found

    nn.quantize(module, class_predicate=packing)
    expected = dict(tree_flatten(module.parameters()))
    for name, parameter in expected.items():
        if name not in weights:
            raise ModelError(f"it lacks the tensor {name}")
        if weights[name].shape != parameter.shape:
            raise _wrong_shape(name, weights[name], parameter)
    if extra := sorted(weights.keys() - expected.keys()):
        raise ModelError(f"it has the tensor {extra[0]}, for which this model's head has no place")
    module.load_weights(list(weights.items()))
    module.eval()


def _wrong_shape(name: str, found: mx.array, expected: mx.array) -> ModelError:
    return ModelError(
        f"it has the wrong shape: {name} is {list(found.shape)} where this model needs "
        f"{list(expected.shape)}, so it was made for another model"
    )


def quantize_model(model: nn.Module, bits: int) -> None:
    """A target's errors reach the text, so at 4 bits it has finer groups and an 8-bit output."""
    if bits < 8:
        quantize(model, bits, group_sizes=(32,), sensitive=(*_SENSITIVE, *_VOCABULARY), fit=True)
    else:
        quantize(model, bits)


def quantize(
    module: nn.Module,
    bits: int,
    *,
    group_sizes: Sequence[int] = (64, 32),
    sensitive: Sequence[str] = _SENSITIVE,
    fit: bool = False,
) -> None:
    """Quantize, lazily, every matrix that is not quantized yet and whose width allows it."""
    allowed = getattr(module, "quant_predicate", None) or (lambda path, leaf: True)

    def packing(path: str, leaf: nn.Module) -> Any:
        if not hasattr(leaf, "to_quantized") or "weight" not in leaf or not allowed(path, leaf):
            return False
        fine = f".{path}".endswith(tuple(f".{name}" for name in sensitive))
        sizes = (64, 32) if fine else group_sizes
        size = next((size for size in sizes if leaf.weight.shape[-1] % size == 0), None)
        return size is not None and {"group_size": size, "bits": 8 if fine else bits}

    dense = dict(module.named_modules())
    nn.quantize(module, class_predicate=packing)
    operations = current_backend().operations
    for path, leaf in module.named_modules():
        if leaf is not dense[path]:
            packed = operations.quantize(dense[path].weight, leaf.group_size, leaf.bits, fit)
            leaf.weight, leaf.scales, leaf.biases = packed


def cast(module: nn.Module, dtype: mx.Dtype) -> None:
    """Convert floating-point weights, except the experts' score biases, which need float32."""
    converted = [
        (name, array.astype(dtype))
        for name, array in tree_flatten(module.parameters())
        if mx.issubdtype(array.dtype, mx.floating) and not name.endswith("correction_bias")
    ]
    module.update(tree_unflatten(converted))


def nbytes(module: nn.Module) -> int:
    return sum(_bytes_in_use(array) for _, array in tree_flatten(module.parameters()))


def _bytes_in_use(array: mx.array) -> int:
    """The native kernels widen float16, and MLX's stock CPU kernels need experts in float32."""
    backend = current_backend()
    is_wide = (
        array.dtype == mx.float16 if backend.native else array.ndim == 3 and not backend.on_gpu
    )
    return array.size * 4 if is_wide else array.nbytes


def materialize(module: nn.Module) -> int:
    """Read the weights a layer at a time, so that few unquantized ones are in memory at once.

    Returns their size in bytes.
    """
    for each in module.modules():
        mx.eval([value for value in each.values() if isinstance(value, mx.array)])
    return nbytes(module)


def describe_quantization(config: Mapping[str, Any]) -> str | None:
    """How a checkpoint is quantized on disk, or None if it is not."""
    packing = config.get("quantization") or config.get("quantization_config")
    if not isinstance(packing, dict):
        return None
    if "bits" not in packing:
        return str(packing.get("quant_method", "quantized"))
    mode = packing.get("mode", "affine")
    return f"{packing['bits']}-bit" if mode == "affine" else str(mode)
