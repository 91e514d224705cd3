"""Qwen's gated delta layer on packed rows: shared products, and a recurrence for each sequence."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mtplxd.models.cache import DeltaState, LayerSpans
from mtplxd.models.exports import Shapes
from mtplxd.models.operations import Operations

_QK_NORM_EPS = 1e-6


class DeltaNet(nn.Module):
    """Runs the weights of mlx-lm's layer for Qwen3.5 or Qwen3-Next."""

    def __init__(self, layer: nn.Module, operations: Operations) -> None:
        super().__init__()
        self.layer, self._operations = layer, operations
        self._shapes = Shapes()

    def new_cache(self) -> DeltaState:
        return DeltaState(self._operations, self._shapes)

    def __call__(self, x: mx.array, mask: None, cache: LayerSpans) -> Any:
        layer, operations = self.layer, self._operations
        mixed, gate, write, forget = self._project(x)
        decay = operations.decay(layer.A_log, forget, layer.dt_bias)

        def recur(index: int, *rows: mx.array) -> mx.array:
            return self._recur(cache.caches[index], cache.spans[index].reversible, *rows)

        output = cache.each(recur, mixed, decay, operations.sigmoid(write), axis=1)
        normed = operations.rms_norm(output, layer.norm.weight, layer.norm.eps)
        gate = operations.silu(gate.reshape(output.shape).astype(mx.float32))
        return layer.out_proj((gate * normed).astype(output.dtype).flatten(2))

    def _recur(
        self, cache: DeltaState, reversible: bool, mixed: mx.array, decay: mx.array, write: mx.array
    ) -> mx.array:
        layer, operations, rows = self.layer, self._operations, mixed.shape[1]
        size = layer.head_k_dim
        if cache.history is None:
            cache.history = mx.zeros((1, layer.conv_kernel_size - 1, layer.conv_dim), mixed.dtype)
            cache.state = mx.zeros((1, layer.num_v_heads, layer.head_v_dim, size))
            self._shapes.learn(cache.arrays())
        window = mx.concatenate([cache.history, mixed], axis=1)
        channels = operations.silu(operations.depthwise_conv(window, layer.conv1d.weight))
        queries, keys, values = mx.split(channels, [layer.key_dim, 2 * layer.key_dim], axis=-1)
        # Keys get unit length, and queries the scale of attention too.
        queries, keys = (
            scale * operations.rms_norm(each.reshape(1, rows, -1, size), None, _QK_NORM_EPS / size)
            for each, scale in ((queries, 1 / size), (keys, size**-0.5))
        )
        values = values.reshape(1, rows, -1, layer.head_v_dim)
        return cache.advance(window, (queries, keys, values, decay, write), reversible)

    def _project(self, x: mx.array) -> tuple[mx.array, mx.array, mx.array, mx.array]:
        """The convolution's input, the output gate, and the write and decay gates."""
        layer = self.layer
        if "in_proj_qkv" in layer:
            return layer.in_proj_qkv(x), layer.in_proj_z(x), layer.in_proj_b(x), layer.in_proj_a(x)
        *qkv, gate, b, a = layer.fix_query_key_value_ordering(
            layer.in_proj_qkvz(x), layer.in_proj_ba(x)
        )
        return mx.concatenate([each.flatten(2) for each in qkv], axis=-1), gate, b, a
