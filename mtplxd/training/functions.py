"""Softmax and sigmoid with gradients. MLX's own take a third of a training step on a CPU."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import mlx.core as mx

from mtplxd.models.backend import current_backend

Function = TypeVar("Function", bound=Callable[..., Any])


def _softmax(scores: mx.array) -> tuple[mx.array, mx.array]:
    """The softmax along the last axis, and the log-sum-exp."""
    return current_backend().operations.softmax(scores)


def _softmax_gradient(scores: mx.array, slopes: Any, outputs: Any) -> mx.array:
    (slope, total_slope), shares = slopes, outputs[0]
    gradient: mx.array = shares * (slope + (total_slope - (slope * shares).sum(-1, keepdims=True)))
    return gradient


def _sigmoid(x: mx.array) -> mx.array:
    return current_backend().operations.sigmoid(x)


def _sigmoid_gradient(x: mx.array, slope: mx.array, output: mx.array) -> mx.array:
    return slope * output * (1 - output)


def _with_gradient(function: Function, gradient: Callable[..., mx.array]) -> Function:
    wrapped: Any = mx.custom_function(function)
    wrapped.vjp(gradient)
    return cast(Function, wrapped)


softmax = _with_gradient(_softmax, _softmax_gradient)
sigmoid = _with_gradient(_sigmoid, _sigmoid_gradient)
