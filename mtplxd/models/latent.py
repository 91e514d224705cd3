"""DeepSeek's latent attention (MLA) for the few rows of a verification pass.

Given more than one row, mlx-lm expands the whole cached context into keys and values for each
head. That suits a prompt, but would make a round cost many plain steps. Here a few rows do what
one row does: the queries move into the latent space, and the cache is read as it is.
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

_FEW_ROWS = 16


class LatentAttention(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def __call__(self, x: mx.array, mask: Any, cache: Any) -> Any:
        layer, rows = self.layer, x.shape[1]
        if cache is None or not 1 < rows <= _FEW_ROWS:
            return layer(x, mask, cache)
        if "q_proj" in layer:
            queries = layer.q_proj(x)
        else:
            queries = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(x)))
        queries = queries.reshape(1, rows, layer.num_heads, -1).swapaxes(1, 2)
        content, position = mx.split(queries, [layer.qk_nope_head_dim], axis=-1)
        latent, key = mx.split(layer.kv_a_proj_with_mqa(x)[:, None], [layer.kv_lora_rank], axis=-1)
        position, key = layer.rope(position, cache.offset), layer.rope(key, cache.offset)
        latents, keys = cache.update_and_fetch(layer.kv_a_layernorm(latent), key)
        # The rotary part of the scores enters as an additive mask.
        bias = (position * layer.scale) @ keys.swapaxes(-1, -2)
        bias = mx.where(mask, bias, mx.finfo(bias.dtype).min)
        mixed = mx.fast.scaled_dot_product_attention(
            layer.embed_q(content), latents, latents, scale=layer.scale, mask=bias
        )
        return layer.o_proj(layer.unembed_out(mixed).swapaxes(1, 2).reshape(1, rows, -1))
