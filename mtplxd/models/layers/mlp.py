"""The gated MLP, and the swaps that make mlx-lm's MLPs and experts run well on a CPU."""

import importlib
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten
from mlx_lm.models.switch_layers import SwitchGLU, SwitchLinear

Activation = Callable[[mx.array], mx.array]


class GatedMLP(nn.Module):
    """Llama's MLP, with an activation of our choice."""

    def __init__(
        self, gate: nn.Module, up: nn.Module, down: nn.Module, activate: Activation
    ) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj, self._activate = gate, up, down, activate

    def __call__(self, x: mx.array) -> Any:
        return self.down_proj(self._activate(self.gate_proj(x)) * self.up_proj(x))


def adapt_mlps(layer: nn.Module, activate: Activation, *, native: bool) -> None:
    """Replace mlx-lm's compiled activations, which on a CPU gain nothing and need g++."""

    def replacement(module: nn.Module) -> nn.Module | None:
        if isinstance(module, SwitchGLU):
            module.activation = lambda x, gate: activate(gate) * x
        elif "gate_proj" in module:
            return GatedMLP(module.gate_proj, module.up_proj, module.down_proj, activate)
        elif native and "e_score_correction_bias" in module:
            return _Router(module)
        return None

    _swap(layer, replacement)


def widen_experts(module: nn.Module) -> None:
    """Make unquantized experts float32, the only type in which stock MLX runs them on a CPU."""
    _swap(module, lambda each: _Float32Experts(each) if type(each) is SwitchLinear else None)


def _swap(module: nn.Module, replacement: Callable[[nn.Module], nn.Module | None]) -> None:
    for path, each in module.named_modules():
        if path and (new := replacement(each)) is not None:
            module.update_modules(tree_unflatten([(path, new)]))


class _Router(nn.Module):
    """GLM's and DeepSeek's router, with its matrix as a layer that a native one can replace."""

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
    """Experts that compute in float32, whatever their input."""

    def __init__(self, experts: SwitchLinear) -> None:
        super().__init__()
        experts.set_dtype(mx.float32)
        mx.eval(experts.parameters())
        self.experts = experts

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        output: mx.array = self.experts(x.astype(mx.float32), *args, **kwargs)
        return output.astype(x.dtype)
