"""The model types whose layers can take packed rows, and the swaps that make them do so.

mlx-lm's own code still runs the embedding, the residual stream and the experts. Only what mixes
positions is replaced, and on a CPU what the native kernels do better.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten
from mlx_lm.models.switch_layers import SwitchGLU, SwitchLinear

from mtplxd import cpu
from mtplxd.models.attention import Attention, LatentAttention, SharedAttention
from mtplxd.models.backend import Backend
from mtplxd.models.cache import LayerCaches
from mtplxd.models.delta_net import DeltaNet
from mtplxd.models.narrow import Affine, Half, Narrow, Symmetric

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
    formats: dict[int, type[Narrow]] = {8: Symmetric if backend.native else Affine, 16: Half}
    narrow = formats[kv_bits] if kv_bits else None
    for layer, window in zip(layers, windows, strict=True):
        adapter, activation = _ADAPTERS[_defined_in(layer)]
        if "linear_attn" in layer:
            layer.linear_attn = mixer = DeltaNet(layer.linear_attn, operations)
        else:
            layer.self_attn = mixer = adapter(layer.self_attn, operations, window, narrow)
        if getattr(mixer.layer, "has_kv", True):
            mixers.append(mixer)
        if not backend.on_gpu:
            _adapt_feed_forward(layer, getattr(operations, activation), backend)
    return lambda: LayerCaches([mixer.new_cache() for mixer in mixers])


def adapt_weights(module: nn.Module, backend: Backend, *, adapted: bool = True) -> None:
    """Swap in the matrices that this back end needs. Nothing may read the weights afterwards."""
    if backend.native:
        cpu.accelerate(module, adapted=adapted)
    elif not backend.on_gpu:
        _swap(module, lambda each: _Float32Experts(each) if type(each) is SwitchLinear else None)


def _defined_in(module: nn.Module) -> str:
    return type(module).__module__.removeprefix("mlx_lm.models.")


def _swap(module: nn.Module, replacement: Callable[[nn.Module], nn.Module | None]) -> None:
    for path, each in module.named_modules():
        if path and (new := replacement(each)) is not None:
            module.update_modules(tree_unflatten([(path, new)]))


def _adapt_feed_forward(
    layer: nn.Module, activate: Callable[[mx.array], mx.array], backend: Backend
) -> None:
    """mlx-lm's activations are compiled, which on a CPU gains nothing and needs g++."""

    def replacement(module: nn.Module) -> nn.Module | None:
        if isinstance(module, SwitchGLU):
            module.activation = _Gate(activate)
        elif "gate_proj" in module:
            return _GatedMLP(module, activate)
        elif backend.native and "e_score_correction_bias" in module:
            return _Router(module)
        return None

    _swap(layer, replacement)


class _Gate(nn.Module):
    def __init__(self, activate: Callable[[mx.array], mx.array]) -> None:
        super().__init__()
        self._activate = activate

    def __call__(self, x: mx.array, gate: mx.array) -> mx.array:
        return self._activate(gate) * x


class _GatedMLP(nn.Module):
    def __init__(self, mlp: nn.Module, activate: Callable[[mx.array], mx.array]) -> None:
        super().__init__()
        self.gate, self.up, self.down = mlp.gate_proj, mlp.up_proj, mlp.down_proj
        self._activate = activate

    def __call__(self, x: mx.array) -> Any:
        return self.down(self._activate(self.gate(x)) * self.up(x))


class _Router(nn.Module):
    """GLM's and DeepSeek's, with its matrix as a layer that can be swapped for a native one."""

    def __init__(self, gate: nn.Module) -> None:
        super().__init__()
        self.scores = nn.Linear(*gate.weight.shape[::-1], bias=False)
        self.scores.weight, self.bias = gate.weight, gate.e_score_correction_bias
        select = importlib.import_module(type(gate).__module__).group_expert_select
        counts = gate.top_k, gate.n_group, gate.topk_group
        options = (*counts, gate.routed_scaling_factor, gate.norm_topk_prob)
        self._select: Callable[..., Any] = lambda *arrays: select(*arrays, *options)

    def __call__(self, x: mx.array) -> Any:
        return self._select(self.scores(x), self.bias)


class _Float32Experts(nn.Module):
    """Stock MLX multiplies unquantized experts on a CPU in float32 only."""

    def __init__(self, experts: SwitchLinear) -> None:
        super().__init__()
        experts.set_dtype(mx.float32)
        mx.eval(experts.parameters())
        self.experts = experts

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        output: mx.array = self.experts(x.astype(mx.float32), *args, **kwargs)
        return output.astype(x.dtype)
