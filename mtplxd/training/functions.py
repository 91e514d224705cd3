"""Softmax and sigmoid with gradients. MLX's own take a third of a training step on a CPU."""

from typing import Any

import mlx.core as mx

from mtplxd import cpu


@mx.custom_function
def softmax(scores: mx.array) -> Any:
    """The softmax along the last axis, and the log-sum-exp."""
    if cpu.active():
        return cpu.softmax(scores)
    return mx.softmax(scores, axis=-1, precise=True), mx.logsumexp(scores, axis=-1, keepdims=True)


@softmax.vjp
def _softmax_gradient(scores: mx.array, slopes: Any, outputs: Any) -> mx.array:
    (slope, total_slope), shares = slopes, outputs[0]
    gradient: mx.array = shares * (slope + (total_slope - (slope * shares).sum(-1, keepdims=True)))
    return gradient


@mx.custom_function
def sigmoid(x: mx.array) -> mx.array:
    with cpu.operations():
        return mx.sigmoid(x)


@sigmoid.vjp
def _sigmoid_gradient(x: mx.array, slope: mx.array, output: mx.array) -> mx.array:
    return slope * output * (1 - output)
