"""The small operations inside our own layers, as each kind of back end runs them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gated_delta
from mlx_lm.models.base import create_causal_mask

from mtplxd import cpu
from mtplxd.models import sampler
from mtplxd.models.protocols import SamplingRow
from mtplxd.models.rows import join, split
from mtplxd.schema.model import MAX_ROUND_TOKENS

_SIMD_WIDTH = 32  # Metal's delta kernel spreads each key over one SIMD group.
# The limits of Metal's vector attention: rows, rows times queries for a key, and sizes of a head.
_VECTOR_ROWS, _VECTOR_QUERIES, _VECTOR_SIZES = 8, 32, (64, 96, 128, 256)
_PAGE = 64  # tokens, in the native kernels


class AttentionOptions(NamedTuple):
    """How queries weigh keys, and which they see."""

    scale: float
    window: int | None = None  # how far a query sees back
    sinks: mx.array | None = None
    causal: bool = True  # If not, a query sees all later keys.


class Operations:
    """MLX's operations, with nothing compiled: on a CPU that takes a run of g++ for each."""

    channel_multiple = 1  # of the keys and values that `attention` takes
    expands_latents = True  # See LatentAttention.
    compiles_sampler = False
    top_indices = staticmethod(sampler.top_indices)

    def rms_norm(self, x: mx.array, gain: mx.array | None, eps: float) -> mx.array:
        return mx.fast.rms_norm(x, gain, eps)

    def layer_norm(self, x: mx.array, gain: mx.array, bias: mx.array, eps: float) -> mx.array:
        return mx.fast.layer_norm(x, gain, bias, eps)

    def sigmoid(self, x: mx.array) -> mx.array:
        return mx.sigmoid(x)

    def silu(self, x: mx.array) -> mx.array:
        return x * mx.sigmoid(x)

    def gelu(self, x: mx.array) -> mx.array:
        return 0.5 * x * (1 + mx.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))

    def softmax(self, x: mx.array) -> tuple[mx.array, mx.array]:
        """The softmax and the log-sum-exp along the last axis."""
        return mx.softmax(x, axis=-1, precise=True), mx.logsumexp(x, axis=-1, keepdims=True)

    def attention(
        self, queries: mx.array, keys: mx.array, values: mx.array, options: AttentionOptions
    ) -> mx.array:
        """Attention of the last keys' queries. All are [1, heads, positions, channels]."""
        (scale, window, sinks, causal), rows = options, queries.shape[2]
        mask: Any = "causal" if rows > 1 and causal else None
        if window and keys.shape[2] > window:
            keys, values = (each[:, :, -(window + rows - 1) :] for each in (keys, values))
            mask = mask and create_causal_mask(rows, keys.shape[2] - rows, window)
            if not causal:
                length = keys.shape[2]
                mask = mx.arange(length - rows, length)[:, None] - mx.arange(length) < window
        return mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=scale, mask=mask, sinks=sinks
        )

    def attention_to(
        self, keys: mx.array, values: mx.array, scale: float
    ) -> Callable[[mx.array], mx.array]:
        """Unmasked attention to these keys, as a function for many queries of as many heads."""
        return partial(mx.fast.scaled_dot_product_attention, k=keys, v=values, scale=scale)

    def depthwise_conv(self, x: mx.array, taps: mx.array) -> mx.array:
        return mx.conv1d(x, taps, groups=len(taps))

    def attention_within(
        self, queries: mx.array, keys: mx.array, values: mx.array, lengths: Sequence[int]
    ) -> mx.array:
        """All are [R, heads, channels], with texts end to end. A row sees all of its own text."""
        parts = (split(each.swapaxes(0, 1)[None], lengths, 2) for each in (queries, keys, values))
        attend, scale = mx.fast.scaled_dot_product_attention, queries.shape[2] ** -0.5
        mixed = [attend(*own, scale=scale) for own in zip(*parts, strict=True)]
        return join(mixed, 2)[0].swapaxes(0, 1)

    def decay(self, log_rate: mx.array, gate: mx.array, bias: mx.array) -> mx.array:
        """The share of a delta state that survives each token."""
        return mx.exp(-mx.exp(log_rate.astype(mx.float32)) * mx.logaddexp(gate + bias, 0))

    def gated_delta(self, inputs: Sequence[mx.array], state: mx.array) -> tuple[mx.array, mx.array]:
        """Queries, keys, values, decays and write gates to the outputs and the last state."""
        output, state = gated_delta.gated_delta_ops(*inputs, state, None)
        return output, state

    def replay(
        self, window: mx.array, inputs: Sequence[mx.array], state: mx.array, kept: int
    ) -> Any:
        """The convolution's history and the delta state after only the first rows of a pass."""
        if kept:
            _, state = self.gated_delta([each[:, :kept] for each in inputs], state)
        return window[:, kept : kept - inputs[0].shape[1]], state

    def quantize(
        self, weight: mx.array, group_size: int, bits: int, fit: bool
    ) -> Sequence[mx.array]:
        """Words, scales and biases in MLX's affine format. `fit` allows a slow search."""
        return mx.quantize(weight, group_size, bits)

    def sample(
        self, logits: mx.array, rows: Sequence[SamplingRow]
    ) -> tuple[mx.array, mx.array | None]:
        """Each row's token and, if it comes free, its lead over the runner-up."""
        return sampler.sample(logits, rows, compiled=self.compiles_sampler), None


class GpuOperations(Operations):
    """MLX's operations on Metal and CUDA, compiled where that spares the host."""

    compiles_sampler = True

    def __init__(self) -> None:
        # The GPU waits while each of dozens of layers is rolled back.
        self._replay = mx.compile(super().replay)

    def silu(self, x: mx.array) -> mx.array:
        activate: Callable[[mx.array], mx.array] = nn.silu
        return activate(x)

    def decay(self, log_rate: mx.array, gate: mx.array, bias: mx.array) -> mx.array:
        share: mx.array = gated_delta.compute_g(log_rate, gate, bias)
        return share

    def gated_delta(self, inputs: Sequence[mx.array], state: mx.array) -> Any:
        if mx.metal.is_available() and state.shape[-1] % _SIMD_WIDTH == 0:
            return gated_delta.gated_delta_kernel(*inputs, state, None)
        return super().gated_delta(inputs, state)

    def replay(
        self, window: mx.array, inputs: Sequence[mx.array], state: mx.array, kept: int
    ) -> Any:
        return self._replay(window, inputs, state, kept)


class MetalOperations(GpuOperations):
    """Keeps a round in Metal's vector attention kernel, which takes only a few rows at a time."""

    def attention(
        self, queries: mx.array, keys: mx.array, values: mx.array, options: AttentionOptions
    ) -> mx.array:
        attend, (_, heads, rows, size) = super().attention, queries.shape
        most = min(_VECTOR_ROWS, _VECTOR_QUERIES * keys.shape[1] // heads)
        is_round = options.causal and 0 < most < rows <= MAX_ROUND_TOKENS
        if not (is_round and size == values.shape[3] in _VECTOR_SIZES):
            return attend(queries, keys, values, options)
        parts = []
        for start in range(0, rows, most):
            end = keys.shape[2] - max(rows - start - most, 0)
            seen = keys[:, :, :end], values[:, :, :end]
            parts.append(attend(queries[:, :, start : start + most], *seen, options))
        return join(parts, axis=2)


class NativeOperations(Operations):
    """The native CPU kernels. They take float32, and have no gradients."""

    channel_multiple = 16
    expands_latents = False

    def rms_norm(self, x: mx.array, gain: mx.array | None, eps: float) -> Any:
        return cpu.native().rms_norm(x, gain, eps)

    def layer_norm(self, x: mx.array, gain: mx.array, bias: mx.array, eps: float) -> Any:
        return cpu.native().layer_norm(x, gain, bias, eps)

    def sigmoid(self, x: mx.array) -> Any:
        return cpu.native().sigmoid(x)

    def silu(self, x: mx.array) -> Any:
        return cpu.native().silu(x)

    def gelu(self, x: mx.array) -> Any:
        return cpu.native().gelu(x)

    def softmax(self, x: mx.array) -> Any:
        return tuple(cpu.native().softmax(x))

    def attention(
        self, queries: mx.array, keys: mx.array, values: mx.array, options: AttentionOptions
    ) -> Any:
        scale, window, sinks, causal = options
        return cpu.native().attention(queries, keys, values, scale, window, sinks, causal=causal)

    def attention_to(
        self, keys: mx.array, values: mx.array, scale: float
    ) -> Callable[[mx.array], mx.array]:
        (_, heads, length, size), tile = keys.shape, self.channel_multiple
        padding = [(0, 0), (0, 0), (0, -length % _PAGE), (0, 0)]
        keys, values = mx.pad(keys, padding), mx.pad(values, padding)
        parts = keys.reshape(heads, -1, tile, size).swapaxes(2, 3), values
        pages = mx.stack([each.reshape(heads, -1, _PAGE * size) for each in parts], axis=2)
        return lambda queries: cpu.native().attend_pages(queries, pages, length, scale)

    def depthwise_conv(self, x: mx.array, taps: mx.array) -> Any:
        return cpu.native().depthwise_conv(x, taps)

    def attention_within(
        self, queries: mx.array, keys: mx.array, values: mx.array, lengths: Sequence[int]
    ) -> Any:
        return cpu.native().attend_within(queries, keys, values, lengths)

    def gated_delta(self, inputs: Sequence[mx.array], state: mx.array) -> Any:
        return cpu.native().gated_delta(*inputs, state)

    def quantize(self, weight: mx.array, group_size: int, bits: int, fit: bool) -> Any:
        if weight.dtype == mx.float16:
            weight = weight.astype(mx.float32)
        return cpu.native().quantize(weight, group_size, bits, fit)

    def sample(self, logits: mx.array, rows: Sequence[SamplingRow]) -> Any:
        return tuple(cpu.native().sample(logits, rows))
