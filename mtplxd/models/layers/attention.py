"""Attention on packed rows [1, R, H]: shared products, and each sequence on its own cache.

`CachedAttention` is the part that every model shares. Each adapter runs the projections of one of
mlx-lm's layers around it, and is called as that layer was.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mtplxd.models.caches.export import Shapes
from mtplxd.models.caches.key_values import KeyValues, round_up
from mtplxd.models.caches.quantized import Affine, QuantizedKV
from mtplxd.models.layers.batch import LayerBatch, Positions
from mtplxd.models.operations import Operations
from mtplxd.models.rows import join, padded, split
from mtplxd.schema.model import MAX_ROUND_TOKENS

# The keys and values that one sequence's rows can see: arrays, or `QuantizedKV`s.
Visible = Sequence[Any]


class CachedAttention:
    """One layer's attention, from rotated heads [1, heads, R, channels] to their outputs."""

    def __init__(
        self,
        operations: Operations,
        scale: float,
        window: int | None,
        kv_format: type[QuantizedKV] | None = None,
        causal: bool = True,
    ) -> None:
        self._operations, self._scale, self._causal = operations, scale, causal
        self._window, self._shapes, self._kv_format = window, Shapes(), kv_format

    def new_cache(self) -> KeyValues:
        return KeyValues(self._window, self._shapes, self._kv_format)

    def append(self, batch: LayerBatch, *heads: mx.array) -> list[Visible]:
        """Add keys and values to each sequence's cache."""
        parts = (split(self._padded(each), batch.counts, axis=2) for each in heads)
        return [cache.append(*own) for cache, *own in zip(batch.caches, *parts, strict=True)]

    def attend(
        self, queries: mx.array, counts: Sequence[int], visible: Sequence[Visible], size: int = 0
    ) -> mx.array:
        """A sequence's queries belong to its last keys. `size` is the values', if it differs."""
        parts, size = split(self._padded(queries), counts, axis=2), size or queries.shape[-1]
        mixed = join([self._attend(q, *kv) for q, kv in zip(parts, visible, strict=True)], axis=2)
        return mixed if mixed.shape[-1] == size else mixed[..., :size]

    def _attend(self, queries: mx.array, keys: Any, values: Any) -> mx.array:
        operations, options = self._operations, (self._scale, self._window)
        if isinstance(keys, QuantizedKV):
            return keys.attention(operations, queries, values, *options)
        attention = operations.attention if self._causal else operations.bidirectional_attention
        return attention(queries, keys, values, *options)

    def _padded(self, x: mx.array) -> mx.array:
        return padded(x, self._operations.channel_multiple)


def to_heads(x: mx.array, heads: int, norm: nn.Module | None = None) -> mx.array:
    """Rows [1, R, heads * size] to [1, heads, R, size], through a norm if there is one."""
    x = x.reshape(1, x.shape[1], heads, -1)
    return (x if norm is None else norm(x)).swapaxes(1, 2)


def from_heads(x: mx.array) -> mx.array:
    return x.swapaxes(1, 2).flatten(2)


class _Adapter(nn.Module):
    """One of mlx-lm's attention layers, and the `CachedAttention` that runs inside it."""

    def __init__(
        self,
        layer: nn.Module,
        operations: Operations,
        window: int | None,
        kv_format: type[QuantizedKV] | None,
    ) -> None:
        super().__init__()
        self.layer, self._operations = layer, operations
        self._core = CachedAttention(operations, layer.scale, window, kv_format)
        self.new_cache = self._core.new_cache


class Attention(_Adapter):
    """Grouped-query attention, with or without norms for each head, a window and an output gate."""

    def __call__(self, x: mx.array, mask: None, cache: LayerBatch) -> Any:
        projected, gates = self.project(x)
        return self.merge(self.mix(projected, cache), gates)

    def project(self, x: mx.array) -> tuple[list[mx.array], list[mx.array]]:
        """The queries, keys and values, and the gate if there is one."""
        layer, gates = self.layer, []
        queries = layer.q_proj(x)
        if hasattr(layer, "n_heads"):
            heads, key_heads = layer.n_heads, layer.n_kv_heads
        else:  # Qwen's hybrids, whose queries each come with a gate
            heads, key_heads = layer.num_attention_heads, layer.num_key_value_heads
            queries, *gates = mx.split(queries.reshape(1, x.shape[1], heads, -1), 2, axis=-1)
        projected = [
            to_heads(queries, heads, layer.get("q_norm")),
            to_heads(layer.k_proj(x), key_heads, layer.get("k_norm")),
            to_heads(layer.v_proj(x), key_heads),
        ]
        return projected, gates

    def mix(self, projected: Sequence[mx.array], batch: LayerBatch) -> mx.array:
        """The only part that depends on positions and caches, and so cannot be compiled."""
        queries, keys = (batch.positions.rotate(self.layer.rope, x) for x in projected[:2])
        return self._core.attend(
            queries, batch.counts, self._core.append(batch, keys, projected[2])
        )

    def merge(self, mixed: mx.array, gates: Sequence[mx.array]) -> Any:
        mixed = from_heads(mixed)
        for gate in gates:
            mixed = mixed * self._operations.sigmoid(gate.flatten(2))
        return self.layer.o_proj(mixed)


class SharedKV(NamedTuple):
    """What a pass's rows can see in one Gemma 4 layer, which later layers may attend to as well."""

    visible: Sequence[Visible]
    counts: Sequence[int]
    positions: Positions


class SharedAttention(_Adapter):
    """Gemma 4's attention. Its last layers, and its assistant, have no keys and values."""

    def __call__(
        self, x: mx.array, mask: None, cache: LayerBatch | None, shared_kv: SharedKV, offset: None
    ) -> Any:
        layer = self.layer
        if cache is not None:
            keys = layer.k_proj(x)
            values = keys if layer.use_k_eq_v else layer.v_proj(x)
            values = to_heads(values, layer.n_kv_heads, layer.v_norm)
            keys = to_heads(keys, layer.n_kv_heads, layer.k_norm)
            visible = self._core.append(cache, cache.positions.rotate(layer.rope, keys), values)
            shared_kv = SharedKV(visible, cache.counts, cache.positions)
        queries = to_heads(layer.q_proj(x), layer.n_heads, layer.q_norm)
        queries = shared_kv.positions.rotate(layer.rope, queries)
        mixed = self._core.attend(queries, shared_kv.counts, shared_kv.visible)
        return layer.o_proj(from_heads(mixed)), shared_kv, None


class LatentAttention(_Adapter):
    """DeepSeek's attention (MLA). A token's one cached row is its latent, then its rotary key.

    Expanding the context into keys and values for each head suits a prompt on MLX's operations,
    but would make a round cost many plain steps. The native kernels never expand it, so that a
    row's bits do not depend on its pass.
    """

    def __call__(self, x: mx.array, mask: None, cache: LayerBatch) -> Any:
        layer = self.layer
        if "q_proj" in layer:
            queries = layer.q_proj(x)
        else:
            queries = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(x)))
        content, rotary = mx.split(to_heads(queries, layer.num_heads), [layer.qk_nope_head_dim], -1)
        latent, key = mx.split(layer.kv_a_proj_with_mqa(x)[:, None], [layer.kv_lora_rank], axis=-1)
        rotary, key = (cache.positions.rotate(layer.rope, each) for each in (rotary, key))
        visible = self._core.append(cache, mx.concatenate([layer.kv_a_layernorm(latent), key], -1))

        def attend(index: int, content: mx.array, rotary: mx.array) -> mx.array:
            if cache.counts[index] > MAX_ROUND_TOKENS:
                return self._expanded(content, rotary, *visible[index])
            return self._in_latent_space(content, rotary, [cache.counts[index]], [visible[index]])

        if self._operations.expands_latents and max(cache.counts) > MAX_ROUND_TOKENS:
            mixed = cache.each(attend, content, rotary, axis=2)
        else:
            mixed = self._in_latent_space(content, rotary, cache.counts, visible)
        return layer.o_proj(from_heads(mixed))

    def _in_latent_space(
        self, content: mx.array, rotary: mx.array, counts: Sequence[int], visible: Sequence[Visible]
    ) -> mx.array:
        layer, rank = self.layer, self.layer.kv_lora_rank
        channels = round_up(rank, self._operations.channel_multiple)
        pairs = [(x, x if isinstance(x, QuantizedKV) else x[..., :channels]) for (x,) in visible]
        queries = mx.concatenate([layer.embed_q(content), rotary], axis=-1)
        mixed: mx.array = layer.unembed_out(self._core.attend(queries, counts, pairs, rank))
        return mixed

    def _expanded(self, content: mx.array, rotary: mx.array, rows: Any) -> mx.array:
        layer = self.layer
        if isinstance(rows, Affine):
            rows = rows.dequantize()[..., : layer.kv_lora_rank + rotary.shape[-1]]
        latents, keys = mx.split(rows, [layer.kv_lora_rank], axis=-1)
        expanded, values = layer.embed_q(latents, transpose=False), layer.unembed_out(latents)
        keys = mx.broadcast_to(keys, (*expanded.shape[:-1], keys.shape[-1]))
        queries = mx.concatenate([content, rotary], axis=-1)
        keys = mx.concatenate([expanded, keys], axis=-1)
        return self._core.attend(queries, [queries.shape[2]], [(keys, values)], values.shape[-1])
