"""The quantized KV cache: keys and values in fewer bits, and attention that reads them so.

A token is rounded alone, and a row sees even its own key only after rounding. So the cache holds
the same whichever passes its tokens came in.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask

from mtplxd import cpu
from mtplxd.models.operations import AttentionOptions, Operations
from mtplxd.models.rows import padded
from mtplxd.schema.model import MAX_ROUND_TOKENS

_BITS = 8


class QuantizedKV(ABC):
    """Keys or values [1, heads, positions, channels], as arrays with the same first three axes."""

    PARTS: ClassVar[int]

    def __init__(self, parts: Sequence[mx.array]) -> None:
        self.parts = parts

    @staticmethod
    @abstractmethod
    def encode(x: mx.array) -> Sequence[mx.array]: ...

    @abstractmethod
    def attention(
        self, operations: Operations, queries: mx.array, values: Any, options: AttentionOptions
    ) -> mx.array:
        """`Operations.attention` with these keys. The result may have channels to spare."""


class Half(QuantizedKV):
    """The float16 format of the native kernels, which compute in float32."""

    PARTS = 1

    @staticmethod
    def encode(x: mx.array) -> Any:
        return [x.astype(mx.float16)]

    def attention(
        self, operations: Operations, queries: mx.array, values: "Half", options: AttentionOptions
    ) -> mx.array:
        return operations.attention(queries, self.parts[0], values.parts[0], options)


class Symmetric(QuantizedKV):
    """The native kernels' format: int8, and a bfloat16 scale for each 32 channels."""

    PARTS = 2

    @staticmethod
    def encode(x: mx.array) -> Any:
        return cpu.native().to_int8(x)

    def attention(
        self,
        operations: Operations,
        queries: mx.array,
        values: "Symmetric",
        options: AttentionOptions,
    ) -> Any:
        scale, window, sinks, causal = options
        channels, scales = zip(self.parts, values.parts, strict=True)
        return cpu.native().attention(queries, *channels, scale, window, sinks, scales, causal)


class Affine(QuantizedKV):
    """MLX's format: words, and a scale and a bias for each 64 channels, or else each 32."""

    PARTS = 3

    @staticmethod
    def encode(x: mx.array) -> Any:
        x = padded(x, 32)
        return mx.quantize(x, 32 if x.shape[-1] % 64 else 64, _BITS)

    def dequantize(self) -> mx.array:
        words, scales, biases = self.parts
        return mx.dequantize(words, scales, biases, self._group, _BITS)

    def attention(
        self, operations: Operations, queries: mx.array, values: "Affine", options: AttentionOptions
    ) -> mx.array:
        scale, window, sinks, causal = options
        _, heads, rows, _ = queries.shape
        _, key_heads, length, _ = self.parts[0].shape
        queries = padded(queries, self._channels)
        if rows > MAX_ROUND_TOKENS or not causal:
            return operations.attention(queries, self.dequantize(), values.dequantize(), options)
        # The queries that share a head of keys are the rows of one product.
        shared = (queries * scale).reshape(1, key_heads, -1, self._channels)
        scores = self._times(shared, transpose=True).reshape(1, heads, rows, length)
        if rows > 1 or (window and length > window):
            scores = mx.where(create_causal_mask(rows, length - rows, window), scores, -mx.inf)
        if sinks is not None:
            sinks = mx.broadcast_to(sinks[:, None, None].astype(scores.dtype), (1, heads, rows, 1))
            scores = mx.concatenate([scores, sinks], axis=-1)
        weights = mx.softmax(scores, axis=-1, precise=True)
        weights = (weights if sinks is None else weights[..., :-1]).reshape(
            1, key_heads, -1, length
        )
        return values._times(weights, transpose=False).reshape(1, heads, rows, -1)

    @property
    def _channels(self) -> int:
        return self.parts[0].shape[-1] * 32 // _BITS

    @property
    def _group(self) -> int:
        return self._channels // self.parts[1].shape[-1]

    def _times(self, x: mx.array, *, transpose: bool) -> mx.array:
        words, scales, biases = self.parts
        return mx.quantized_matmul(x, words, scales, biases, transpose, self._group, _BITS)
