"""The model types whose layers can take packed rows, and the swaps that make them do so.

mlx-lm's own code still runs the embedding, the residual stream and the experts. Only what mixes
positions is replaced, and on a CPU what the native kernels do better.
"""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.nn as nn

from mtplxd import cpu
from mtplxd.models.backend import Backend
from mtplxd.models.caches.layers import LayerCaches
from mtplxd.models.caches.quantized import Affine, Half, QuantizedKV, Symmetric
from mtplxd.models.layers.attention import Attention, LatentAttention, SharedAttention
from mtplxd.models.layers.delta_net import DeltaNet
from mtplxd.models.layers.mlp import adapt_mlps, widen_experts

# By the module of mlx-lm that defines the decoder layer: its attention, and its MLP's activation.
_ADAPTERS = {
    "llama": (Attention, "silu"),
    "qwen2": (Attention, "silu"),
    "qwen3": (Attention, "silu"),
    "qwen3_moe": (Attention, "silu"),
    "qwen3_5": (Attention, "silu"),
    "qwen3_next": (Attention, "silu"),
    "glm4_moe": (Attention, "silu"),
    "gemma3_text": (Attention, "gelu"),
    "gemma4_text": (SharedAttention, "gelu"),
    "deepseek_v3": (LatentAttention, "silu"),
}


def text_model(model: nn.Module) -> Any:
    """The part that has `model` and, unless it is tied, `lm_head`."""
    return model.get("language_model", model)


def has_adapter(model: nn.Module) -> bool:
    # Other types borrow these layers, and may do anything around them.
    return _defined_in(text_model(model)) in _ADAPTERS


def left_to_mlx(model: nn.Module) -> list[str]:
    """What the native kernels cannot run of a model that has not been adapted yet."""
    left = [f"{packing} matrices" for packing in cpu.unsupported_matrices(model)]
    return left if has_adapter(model) else [*left, "attention layers"]


def slow_parts_notice(left: Sequence[str]) -> str:
    return (
        f"this model's {' and '.join(left)} run on MLX's slow stock CPU kernels, where the text "
        "can differ at a near tie"
    )


def adapt_layers(
    layers: Sequence[nn.Module],
    windows: Sequence[int | None],
    backend: Backend,
    kv_bits: int | None = None,
) -> Callable[[], LayerCaches]:
    """Make decoder layers take packed rows. Returns what makes a cache for them."""
    operations, mixers = backend.operations, []
    formats: dict[int, type[QuantizedKV]] = {8: Symmetric if backend.native else Affine, 16: Half}
    kv_format = formats[kv_bits] if kv_bits else None
    for layer, window in zip(layers, windows, strict=True):
        adapter, activation = _ADAPTERS[_defined_in(layer)]
        if "linear_attn" in layer:
            layer.linear_attn = mixer = DeltaNet(layer.linear_attn, operations)
        else:
            layer.self_attn = mixer = adapter(layer.self_attn, operations, window, kv_format)
        if getattr(mixer.layer, "has_kv", True):
            mixers.append(mixer)
        if not backend.on_gpu:
            adapt_mlps(layer, getattr(operations, activation), native=backend.native)
    return lambda: LayerCaches([mixer.new_cache() for mixer in mixers])


def adapt_weights(module: nn.Module, backend: Backend, *, adapted: bool = True) -> None:
    """Swap in the matrices that this back end needs. Nothing may read the weights afterwards."""
    if backend.native:
        cpu.accelerate(module, adapted=adapted)
    elif not backend.on_gpu:
        widen_experts(module)


def _defined_in(module: nn.Module) -> str:
    return type(module).__module__.removeprefix("mlx_lm.models.")
