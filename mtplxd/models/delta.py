"""Qwen's gated delta layer, arranged so that a pass can be taken back.

The recurrence cannot be inverted. So a reversible pass keeps its starting state and its few
per-token inputs, and a rollback runs the recurrence alone over the rows that stay.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gated_delta
from mlx_lm.models.cache import ArraysCache

from mtplxd.models.weights import operations
from mtplxd.schema.model import Backend

_QK_NORM_EPS = 1e-6
_SIMD_WIDTH = 32  # The Metal kernel spreads each key over one SIMD group.


class DeltaCache(ArraysCache):
    """Slot 0 holds the convolution's last inputs, and slot 1 the recurrent state."""

    def __init__(self) -> None:
        super().__init__(size=2)
        self.recording = False
        # Gives both slots as they were a number of rows before the end of the last pass.
        self.record: Callable[[int], list[mx.array | None]] | None = None

    def rollback(self, rows: int) -> None:
        record, self.record = self.record, None
        if rows:
            assert record is not None, "the last pass was not reversible"
            self.cache = record(rows)


class ReversibleDeltaNet(nn.Module):
    """Runs the weights of mlx-lm's layer for Qwen3.5 or Qwen3-Next, on mlx-lm's kernel."""

    def __init__(self, layer: nn.Module, backend: Backend) -> None:
        super().__init__()
        self.layer, self._backend = layer, backend

    def __call__(self, x: mx.array, mask: Any, cache: DeltaCache | None) -> mx.array:
        layer, rows = self.layer, x.shape[1]
        cache = cache or DeltaCache()
        history, state = cache.cache
        mixed, gate, b, a = self._project(x)
        if history is None:
            history = mx.zeros((1, layer.conv_kernel_size - 1, layer.conv_dim), mixed.dtype)
            state = mx.zeros((1, layer.num_v_heads, layer.head_v_dim, layer.head_k_dim))
        window = mx.concatenate([history, mixed], axis=1)
        q, k, v = mx.split(nn.silu(layer.conv1d(window)), [layer.key_dim, 2 * layer.key_dim], -1)
        q, k = gated_delta.normalize_qk(
            q.reshape(1, rows, -1, layer.head_k_dim),
            k.reshape(1, rows, -1, layer.head_k_dim),
            inv_scale=layer.head_k_dim**-0.5,
            eps=_QK_NORM_EPS,
        )
        decay = gated_delta.compute_g(layer.A_log, a, layer.dt_bias)
        inputs = q, k, v.reshape(1, rows, -1, layer.head_v_dim), decay, mx.sigmoid(b)

        def recur(*per_token: mx.array) -> Any:
            if self._backend == "metal" and layer.head_k_dim % _SIMD_WIDTH == 0:
                return gated_delta.gated_delta_kernel(*per_token, state, None)
            return gated_delta.gated_delta_ops(*per_token, state, None)

        def before_last(dropped: int) -> list[mx.array | None]:
            kept = rows - dropped
            with operations(self._backend):
                replayed = recur(*(each[:, :kept] for each in inputs))[1] if kept else state
            return [window[:, kept:-dropped], replayed]

        output, new_state = recur(*inputs)
        # Contiguous, so that the cache does not keep a whole prefill chunk alive.
        cache.cache = [mx.contiguous(window[:, rows:]), new_state]
        cache.record = before_last if cache.recording else None
        gated = layer.norm(output, gate.reshape(output.shape))
        result: mx.array = layer.out_proj(gated.reshape(1, rows, -1))
        return result

    def _project(self, x: mx.array) -> tuple[mx.array, mx.array, mx.array, mx.array]:
        """The convolution's input, the output gate, and the write and decay gates."""
        layer = self.layer
        if "in_proj_qkv" in layer:
            return layer.in_proj_qkv(x), layer.in_proj_z(x), layer.in_proj_b(x), layer.in_proj_a(x)
        *qkv, gate, b, a = layer.fix_query_key_value_ordering(
            layer.in_proj_qkvz(x), layer.in_proj_ba(x)
        )
        return mx.concatenate([each.flatten(2) for each in qkv], axis=-1), gate, b, a
