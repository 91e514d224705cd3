"""DeepSeek's attention (MLA) on packed rows. mlx-lm's own reads its cache outside of attention.

A token's one cached row is its latent, then its rotary key. Expanding the context into keys and
values for each head suits a prompt on MLX's operations, but would make a round cost many plain
steps. The native kernels never expand it, so that a row's bits do not depend on its pass.
"""

from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mtplxd.models.caches.key_values import round_up
from mtplxd.models.caches.quantized import Affine, QuantizedKV
from mtplxd.models.layers.batch import CachedKV, LayerBatch, swap_rows
from mtplxd.schema.model import MAX_ROUND_TOKENS


class LatentAttention(nn.Module):
    """An adapter that runs the weights of mlx-lm's layer, and is called as that layer was."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    @staticmethod
    def fits(layer: nn.Module) -> bool:
        """An indexer makes attention sparse, which this adapter does not do."""
        return "embed_q" in layer and "rope" in layer and "indexer" not in layer

    def __call__(self, x: mx.array, mask: None, cache: LayerBatch) -> Any:
        layer = self.layer
        if "q_proj" in layer:
            queries = layer.q_proj(x)
        else:
            queries = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(x)))
        queries = queries.reshape(len(x), layer.num_heads, 1, -1)
        content, rotary = mx.split(queries, [layer.qk_nope_head_dim], axis=-1)
        latent, key = mx.split(layer.kv_a_proj_with_mqa(x)[:, None], [layer.kv_lora_rank], axis=-1)
        rotary, key = (layer.rope(each, cache.offset) for each in (rotary, key))
        cached = cache.append(swap_rows(mx.concatenate([layer.kv_a_layernorm(latent), key], -1)))

        def attend(index: int, *queries: mx.array) -> mx.array:
            own = replace(cached, visible=[cached.visible[index]], counts=[cache.counts[index]])
            is_prompt = cache.counts[index] > MAX_ROUND_TOKENS
            return (self._expanded if is_prompt else self._in_latent_space)(own, *queries)

        content, rotary = swap_rows(content), swap_rows(rotary)
        if cache.operations.expands_latents and max(cache.counts) > MAX_ROUND_TOKENS:
            mixed = cache.each(attend, content, rotary, axis=2)
        else:
            mixed = self._in_latent_space(cached, content, rotary)
        return layer.o_proj(swap_rows(mixed).reshape(len(x), 1, -1))

    def _in_latent_space(self, cached: CachedKV, content: mx.array, rotary: mx.array) -> mx.array:
        layer, rank = self.layer, self.layer.kv_lora_rank
        channels = round_up(rank, cached.operations.channel_multiple)
        pairs = [
            (x, x if isinstance(x, QuantizedKV) else x[..., :channels]) for (x,) in cached.visible
        ]
        queries = mx.concatenate([layer.embed_q(content), rotary], axis=-1)
        mixed = replace(cached, visible=pairs, value_size=rank).attend(queries, layer.scale)
        expanded: mx.array = layer.unembed_out(mixed)
        return expanded

    def _expanded(self, cached: CachedKV, content: mx.array, rotary: mx.array) -> mx.array:
        layer, ((rows,),) = self.layer, cached.visible
        if isinstance(rows, Affine):
            rows = rows.dequantize()[..., : layer.kv_lora_rank + rotary.shape[-1]]
        latents, keys = mx.split(rows, [layer.kv_lora_rank], axis=-1)
        expanded, values = layer.embed_q(latents, transpose=False), layer.unembed_out(latents)
        keys = mx.broadcast_to(keys, (*expanded.shape[:-1], keys.shape[-1]))
        pair = mx.concatenate([expanded, keys], axis=-1), values
        cached = replace(cached, visible=[pair], value_size=values.shape[-1])
        return cached.attend(mx.concatenate([content, rotary], axis=-1), layer.scale)
