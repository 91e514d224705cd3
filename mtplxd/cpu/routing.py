"""Sends the small operations inside mlx-lm's models to native kernels.

The models call MLX's functions by name, so those names are wrapped. A wrapper acts only on a
thread that is inside `operations()`, and hands whatever a kernel does not support back to MLX.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mtplxd.cpu.library import active, native


class _Scope(threading.local):
    routed = False


@contextmanager
def operations() -> Iterator[None]:
    """Within this, forward passes use the native kernels. They have no gradients."""
    if not active():
        yield
        return
    scope = _install()
    outer, scope.routed = scope.routed, True
    try:
        yield
    finally:
        scope.routed = outer


@cache
def _install() -> _Scope:
    from mlx_lm.models import gated_delta

    # On a CPU, compiling runs g++ for most of a second for each function, and would hide the
    # wrapped calls inside it.
    mx.disable_compile()
    scope, kernels = _Scope(), native()

    def route(owner: object, name: str, fast: Callable[..., Any]) -> None:
        stock = getattr(owner, name)

        @wraps(stock)
        def routed(*args: Any, **kwargs: Any) -> Any:
            if scope.routed:
                with suppress(TypeError, ValueError):
                    return fast(*args, **kwargs)
            return stock(*args, **kwargs)

        setattr(owner, name, routed)

    route(mx.fast, "rms_norm", kernels.rms_norm)
    route(mx.fast, "rope", kernels.rope)
    route(mx.fast, "scaled_dot_product_attention", _attention)
    route(mx, "sigmoid", kernels.sigmoid)
    route(mx, "conv1d", _conv1d)
    route(mx, "quantize", _quantize)
    route(nn, "silu", kernels.silu)
    route(nn, "gelu_approx", kernels.gelu)
    route(gated_delta, "gated_delta_ops", _gated_delta)
    return scope


def _require(supported: bool) -> None:
    if not supported:
        raise ValueError("left to MLX")


def _attention(
    q: mx.array, k: mx.array, v: mx.array, *, scale: float, mask: Any = None, sinks: Any = None
) -> Any:
    _require(sinks is None)
    if not isinstance(mask, mx.array):
        if len(q) == 1:
            return native().attention(q, k, v, scale, mask == "causal", None)
        # A batch is one sequence with more heads.
        merged = (x.flatten(0, 1)[None] for x in (q, k, v))
        attended = native().attention(*merged, scale, mask == "causal", None)
        return attended.reshape(*q.shape[:-1], -1)
    if mask.dtype == mx.bool_:
        mask = mx.where(mask, 0.0, mx.finfo(mx.float32).min)
    return native().attention(q, k, v, scale, False, mask)


def _conv1d(
    x: mx.array,
    weight: mx.array,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
) -> Any:
    _require((stride, padding, dilation) == (1, 0, 1) and groups == len(weight))
    return native().depthwise_conv(x, weight)


def _quantize(w: mx.array, group_size: int, bits: int, mode: str = "affine") -> Any:
    _require(mode == "affine")
    return native().quantize(w, group_size, bits)


def _gated_delta(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    g: mx.array,
    beta: mx.array,
    state: mx.array,
    mask: mx.array | None = None,
) -> Any:
    _require(mask is None)
    return tuple(native().gated_delta(q, k, v, g, beta, state))
