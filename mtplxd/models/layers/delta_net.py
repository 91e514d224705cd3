"""Qwen's gated delta layer on packed rows: shared products, and a recurrence for each sequence."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mtplxd.cpu import class_name
from mtplxd.models.caches.export import Shapes, require
from mtplxd.models.layers.batch import LayerBatch
from mtplxd.models.operations import Operations

_QK_NORM_EPS = 1e-6
_LAYERS = ("mlx_lm.models.qwen3_5.GatedDeltaNet", "mlx_lm.models.qwen3_next.Qwen3NextGatedDeltaNet")


class DeltaNet(nn.Module):
    """The gated delta layer of Qwen3.5 and Qwen3-Next, run on the weights of mlx-lm's."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    @staticmethod
    def fits(module: nn.Module) -> bool:
        return class_name(module) in _LAYERS

    def __call__(self, x: mx.array, mask: None, cache: LayerBatch) -> Any:
        layer, operations, x = self.layer, cache.operations, x.swapaxes(0, 1)
        mixed, gate, write, forget = self._project(x)
        decay = operations.decay(layer.A_log, forget, layer.dt_bias)

        def recur(index: int, *rows: mx.array) -> mx.array:
            return self._recur(cache.caches[index], cache.spans[index].reversible, *rows)

        output = cache.each(recur, mixed, decay, operations.sigmoid(write), axis=1)
        normed = operations.rms_norm(output, layer.norm.weight, layer.norm.eps)
        gate = operations.silu(gate.reshape(output.shape).astype(mx.float32))
        return layer.out_proj((gate * normed).astype(output.dtype).reshape(x.shape[1], 1, -1))

    def _recur(
        self,
        cache: "DeltaState",
        reversible: bool,
        mixed: mx.array,
        decay: mx.array,
        write: mx.array,
    ) -> mx.array:
        layer, operations, rows = self.layer, cache.operations, mixed.shape[1]
        size = layer.head_k_dim
        cache.settle()
        if cache.history is None:
            cache.history = mx.zeros((1, layer.conv_kernel_size - 1, layer.conv_dim), mixed.dtype)
            cache.state = mx.zeros((1, layer.num_v_heads, layer.head_v_dim, size))
            cache.shapes.learn(cache.arrays())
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


class DeltaState:
    """A gated delta layer's last inputs to its convolution, and its recurrent state.

    The recurrence cannot be inverted. So reversible passes keep their starting state and their few
    inputs, and a rollback runs the recurrence alone over the rows that stay. Its graph is built
    only at the state's next use, when the device has work to do meanwhile.
    """

    is_trimmable = False

    def __init__(self, operations: Operations, shapes: Shapes) -> None:
        self.history: mx.array | None = None
        self.state: mx.array | None = None
        self.operations, self.shapes = operations, shapes
        # For each reversible pass: the convolution's window, the inputs and the state before.
        self._passes: list[tuple[mx.array, Sequence[mx.array], mx.array]] = []
        self._replay: tuple[mx.array, Sequence[mx.array], mx.array, int] | None = None

    def settle(self) -> None:
        """Carry out the latest rollback."""
        if self._replay:
            self.history, self.state = self.operations.replay(*self._replay)
            self._replay = None

    def arrays(self) -> list[mx.array]:
        self.settle()
        return [each for each in (self.history, self.state) if each is not None]

    def advance(self, window: mx.array, inputs: Sequence[mx.array], reversible: bool) -> mx.array:
        """`window` is the history, then the new rows' inputs to the convolution."""
        assert self.state is not None
        self._passes = [*self._passes, (window, inputs, self.state)] if reversible else []
        output, self.state = self.operations.gated_delta(inputs, self.state)
        # Contiguous, so that the cache does not keep a whole prefill chunk alive.
        self.history = mx.contiguous(window[:, inputs[0].shape[1] :])
        return output

    def reserve(self, tokens: int) -> None:
        """Its size is fixed."""

    def rollback(self, rows: int) -> None:
        passes, self._passes = self._passes, []
        while rows:
            window, inputs, self.state = passes.pop()
            count = inputs[0].shape[1]
            kept = max(0, count - rows)
            rows -= count - kept
            self._replay = window, inputs, self.state, kept

    def copy(self, length: int) -> "DeltaState":
        self.settle()
        twin = DeltaState(self.operations, self.shapes)
        twin.history, twin.state = self.history, self.state  # Neither is written in place.
        return twin

    def export_rest(self) -> list[mx.array]:
        return list(map(mx.contiguous, self.arrays()))

    def restore_rest(self, arrays: Sequence[mx.array], length: int) -> None:
        require(self.shapes.check(arrays) == 1)
        self.history, self.state = arrays

    def bytes_at(self, tokens: int, chunk: int) -> int:
        # A reversible pass holds the state before it, and its rollback makes a third.
        return 3 * sum(each.nbytes for each in self.arrays())
