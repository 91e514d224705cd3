"""Attention on packed rows [1, R, H]: shared products, and each sequence on its own cache.

Each class runs the weights of one of mlx-lm's layers, and is called as that layer was.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mtplxd.models.cache import KeyValues, LayerSpans, round_up
from mtplxd.models.exports import Shapes
from mtplxd.models.narrow import FEW_ROWS, Affine, Narrow
from mtplxd.models.operations import Operations
from mtplxd.models.rows import join, padded, split


class _Adapter(nn.Module):
    def __init__(
        self,
        layer: nn.Module,
        operations: Operations,
        window: int | None,
        narrow: type[Narrow] | None = None,
    ) -> None:
        super().__init__()
        self.layer, self._operations, self._window = layer, operations, window
        self._shapes, self._narrow = Shapes(), narrow

    def new_cache(self) -> KeyValues:
        return KeyValues(self._window, self._shapes, self._narrow)

    def _padded(self, x: mx.array) -> mx.array:
        return padded(x, self._operations.channel_multiple)

    def _attend(self, queries: mx.array, keys: Any, values: Any, size: int) -> mx.array:
        """`size` is that of the values before they were padded."""
        queries, options = self._padded(queries), (self.layer.scale, self._window)
        if isinstance(keys, Narrow):
            mixed = keys.attention(self._operations, queries, values, *options)
        else:
            mixed = self._operations.attention(queries, keys, values, *options)
        return mixed if mixed.shape[-1] == size else mixed[..., :size]

    def _heads(self, x: mx.array, heads: int, norm: str = "") -> mx.array:
        """Rows [1, R, heads * size] to [1, heads, R, size], through that norm, if there is one."""
        x = x.reshape(1, x.shape[1], heads, -1)
        return (self.layer[norm](x) if norm in self.layer else x).swapaxes(1, 2)


class Attention(_Adapter):
    """Grouped queries, with or without norms for each head, a window and an output gate."""

    def __call__(self, x: mx.array, mask: None, cache: LayerSpans) -> Any:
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
            self._heads(queries, heads, "q_norm"),
            self._heads(layer.k_proj(x), key_heads, "k_norm"),
            self._heads(layer.v_proj(x), key_heads),
        ]
        return projected, gates

    def mix(self, projected: Sequence[mx.array], cache: LayerSpans) -> mx.array:
        """The only part that depends on positions and caches, and so cannot be compiled."""
        rope = self.layer.rope

        def attend(index: int, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
            own = cache.caches[index]
            queries, keys = rope(queries, offset=own.offset), rope(keys, offset=own.offset)
            seen = own.append(self._padded(keys), self._padded(values))
            return self._attend(queries, seen[0], seen[1], values.shape[-1])

        return cache.each(attend, *projected, axis=2)

    def merge(self, mixed: mx.array, gates: Sequence[mx.array]) -> Any:
        mixed = mixed.swapaxes(1, 2)
        for gate in gates:
            mixed = mixed * self._operations.sigmoid(gate)
        return self.layer.o_proj(mixed.flatten(2))


class Context(NamedTuple):
    """What one sequence's rows can see in a Gemma 4 layer, which later layers may see too."""

    keys: mx.array | Narrow
    values: mx.array | Narrow
    position: int  # of the first row
    rows: int


class SharedAttention(_Adapter):
    """Gemma 4's, whose last layers, and whose assistant, have no keys and values of their own."""

    def __call__(
        self,
        x: mx.array,
        mask: None,
        cache: LayerSpans | None,
        shared_kv: Sequence[Context] | None,
        offset: None,
    ) -> Any:
        layer = self.layer
        contexts = shared_kv if cache is None else self._append(x, cache)
        assert contexts
        queries = self._heads(layer.q_proj(x), layer.n_heads, "q_norm")
        parts = split(queries, [context.rows for context in contexts], axis=2)
        mixed = [
            self._attend(layer.rope(part, offset=position), keys, values, layer.head_dim)
            for part, (keys, values, position, _) in zip(parts, contexts, strict=True)
        ]
        return layer.o_proj(join(mixed, axis=2).swapaxes(1, 2).flatten(2)), contexts, None

    def _append(self, x: mx.array, cache: LayerSpans) -> list[Context]:
        layer, contexts = self.layer, []
        keys = layer.k_proj(x)
        values = self._heads(
            keys if layer.use_k_eq_v else layer.v_proj(x), layer.n_kv_heads, "v_norm"
        )
        keys = self._heads(keys, layer.n_kv_heads, "k_norm")
        parts = (split(each, cache.counts, axis=2) for each in (keys, values))
        for own, rows, keys, values in zip(cache.caches, cache.counts, *parts, strict=True):
            position = own.offset
            seen = own.append(self._padded(layer.rope(keys, offset=position)), self._padded(values))
            contexts.append(Context(seen[0], seen[1], position, rows))
        return contexts


class LatentAttention(_Adapter):
    """DeepSeek's (MLA). A token's one cached row is its latent, then its rotary key.

    Expanding the context into keys and values for each head suits a prompt on MLX's operations,
    but would make a round cost many plain steps. The native kernels never expand it, so that a
    row's bits do not depend on its pass.
    """

    def __call__(self, x: mx.array, mask: None, cache: LayerSpans) -> Any:
        layer = self.layer
        if "q_proj" in layer:
            queries = layer.q_proj(x)
        else:
            queries = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(x)))
        queries = self._heads(queries, layer.num_heads)
        content, position = mx.split(queries, [layer.qk_nope_head_dim], axis=-1)
        latent, key = mx.split(layer.kv_a_proj_with_mqa(x)[:, None], [layer.kv_lora_rank], axis=-1)
        expands = self._operations.expands_latents and max(cache.counts) > FEW_ROWS

        def attend(
            index: int, content: mx.array, position: mx.array, latent: mx.array, key: mx.array
        ) -> mx.array:
            own = cache.caches[index]
            position, key = (layer.rope(each, offset=own.offset) for each in (position, key))
            (seen,) = own.append(self._padded(mx.concatenate([latent, key], axis=-1)))
            if not expands:
                return self._in_latent_space(content, position, seen)
            if cache.counts[index] > FEW_ROWS:
                return self._expanded(content, position, seen)
            mixed: mx.array = layer.unembed_out(
                self._in_latent_space(layer.embed_q(content), position, seen)
            )
            return mixed

        content = content if expands else layer.embed_q(content)
        mixed = cache.each(attend, content, position, layer.kv_a_layernorm(latent), key, axis=2)
        mixed = mixed if expands else layer.unembed_out(mixed)
        return layer.o_proj(mixed.swapaxes(1, 2).flatten(2))

    def _in_latent_space(self, content: mx.array, position: mx.array, seen: Any) -> mx.array:
        rank = self.layer.kv_lora_rank
        channels = round_up(rank, self._operations.channel_multiple)
        values = seen if isinstance(seen, Narrow) else seen[..., :channels]
        return self._attend(mx.concatenate([content, position], axis=-1), seen, values, rank)

    def _expanded(self, content: mx.array, position: mx.array, seen: Any) -> mx.array:
        layer = self.layer
        if isinstance(seen, Affine):
            seen = seen.widen()[..., : layer.kv_lora_rank + position.shape[-1]]
        latents, keys = mx.split(seen, [layer.kv_lora_rank], axis=-1)
        expanded, values = layer.embed_q(latents, transpose=False), layer.unembed_out(latents)
        keys = mx.broadcast_to(keys, (*expanded.shape[:-1], keys.shape[-1]))
        queries = mx.concatenate([content, position], axis=-1)
        keys = mx.concatenate([expanded, keys], axis=-1)
        return self._attend(queries, keys, values, values.shape[-1])
