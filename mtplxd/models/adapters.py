"""The changes that make an mlx-lm model take packed rows, and run well on its back end.

They touch only the one model: its modules are swapped, or get a private copy of their class.
"""

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from inspect import getattr_static
from types import FunctionType, SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten
from mlx_lm.models import activations, base, gemma4_text
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache
from mlx_lm.models.switch_layers import SwiGLU, SwitchLinear

from mtplxd import cpu
from mtplxd.models.backend import Backend
from mtplxd.models.caches.export import Shapes
from mtplxd.models.caches.key_values import KeyValues
from mtplxd.models.caches.layers import LayerCaches
from mtplxd.models.caches.quantized import Affine, Half, QuantizedKV, Symmetric
from mtplxd.models.layers.batch import attention
from mtplxd.models.layers.delta_net import DeltaNet, DeltaState
from mtplxd.models.layers.latent_attention import LatentAttention
from mtplxd.models.operations import Operations

# Pairs of an object that mlx-lm's code knows by a global name, and the one to use instead.
Substitutes = tuple[tuple[Any, Any], ...]

_PACKED_ATTENTION: Substitutes = ((base.scaled_dot_product_attention, attention),)


class UnpackableError(Exception):
    """The reason why a model cannot take packed rows."""


def text_model(model: nn.Module) -> Any:
    """The part that has `model` and, unless it is tied, `lm_head`."""
    return model.get("language_model", model)


def adapt_weights(module: nn.Module, backend: Backend) -> None:
    """Swap in the back end's matrices, norms and activations. The weights are then unreadable."""
    if backend.on_gpu:
        return
    for each in module.modules():
        if type(each.get("activation")) is SwiGLU:  # one object for all models in the process
            each.activation = SwiGLU()
    _substitute(module, _activations(backend.operations))
    if backend.native:
        cpu.accelerate(module)
    else:
        _swap(module, lambda each: _Float32Experts(each) if type(each) is SwitchLinear else None)


def adapt_layers(
    module: nn.Module, mlx_lm_caches: Sequence[Any], backend: Backend, kv_bits: int | None = None
) -> Callable[[], LayerCaches]:
    """Make a module's decoder layers take packed rows. Returns what makes a cache for them."""

    def adapter(each: nn.Module) -> nn.Module | None:
        if DeltaNet.fits(each):
            return DeltaNet(each)
        if backend.native and _Router.fits(each):
            return _Router(each)
        return LatentAttention(each) if LatentAttention.fits(each) else None

    formats: dict[int, type[QuantizedKV]] = {8: Symmetric if backend.native else Affine, 16: Half}
    has_delta = any(map(DeltaNet.fits, module.modules()))
    makers: list[Callable[[], Any]] = []
    for theirs in mlx_lm_caches:
        if type(theirs) is ArraysCache and has_delta:
            makers.append(partial(DeltaState, backend.operations, Shapes()))
        elif type(theirs) is KVCache or (type(theirs) is RotatingKVCache and not theirs.keep):
            window = getattr(theirs, "max_size", None)
            makers.append(partial(KeyValues, window, Shapes(), formats.get(kv_bits or 0)))
        else:
            raise UnpackableError("it keeps a state other than plain keys and values")
    _substitute(module, _PACKED_ATTENTION)
    _swap(module, adapter)
    if backend.native:
        cpu.accelerate(module, packed=True)
    return lambda: LayerCaches([make() for make in makers])


@contextmanager
def restored_on_error(module: nn.Module) -> Iterator[None]:
    """Undo the block's swaps if it raises."""
    before = [(each, type(each), each.children()) for each in module.modules()]
    try:
        yield
    except Exception:
        for each, kind, children in before:
            each.__class__ = kind
            each.update_modules(children)
        raise


def _swap(module: nn.Module, replacement: Callable[[nn.Module], nn.Module | None]) -> None:
    for path, each in module.named_modules():
        if path and (new := replacement(each)) is not None:
            module.update_modules(tree_unflatten([(path, new)]))


def _substitute(module: nn.Module, substitutes: Substitutes) -> None:
    kinds = [(each, type(each)) for each in module.modules()]
    classes = {kind: _with_globals(kind, substitutes) for kind in {kind for _, kind in kinds}}
    for each, kind in kinds:
        each.__class__ = classes[kind]


def _with_globals(kind: type, substitutes: Substitutes) -> type:
    """A subclass whose methods see the substitutes, or `kind` itself if none uses one."""
    by_id, methods = {id(old): new for old, new in substitutes}, {}
    for name in dir(kind):
        method = getattr(kind, name)
        if isinstance(method, FunctionType) and (name == "__call__" or not name.startswith("__")):
            scope, code = method.__globals__, method.__code__
            if new := {n: by_id[id(scope[n])] for n in code.co_names if id(scope.get(n)) in by_id}:
                copy = FunctionType(
                    code, scope | new, name, method.__defaults__, method.__closure__
                )
                copy.__kwdefaults__ = method.__kwdefaults__
                is_static = isinstance(getattr_static(kind, name), staticmethod)
                methods[name] = staticmethod(copy) if is_static else copy
    if not methods or kind.__module__.startswith("mlx.nn"):
        return kind
    return type(kind.__name__, (kind,), methods | {"__module__": kind.__module__})


@cache
def _activations(operations: Operations) -> Substitutes:
    """mlx-lm's activations are compiled, which on a CPU gains nothing and needs g++."""
    silu, gelu = operations.silu, operations.gelu
    return (
        (activations.swiglu, lambda gate, x: silu(gate) * x),
        (gemma4_text.geglu, lambda gate, x: gelu(gate) * x),
        (nn, SimpleNamespace(**vars(nn) | {"silu": silu, "gelu_approx": gelu})),
    )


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

    @staticmethod
    def fits(module: nn.Module) -> bool:
        names = (f"mlx_lm.models.{name}.MoEGate" for name in ("glm4_moe", "deepseek_v3"))
        return cpu.class_name(module) in names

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
