"""The decoder layer of EAGLE-3 and the block drafters, on the packed rows of several sequences."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3

from mtplxd.drafters.config import LayerConfig
from mtplxd.models.caches.export import Shapes
from mtplxd.models.caches.key_values import KeyValues
from mtplxd.models.caches.layers import LayerCaches
from mtplxd.models.layers.batch import CachedKV, LayerBatch, swap_rows
from mtplxd.models.layers.rope import Rope
from mtplxd.models.rows import take

# Drafters are trained on short texts, and guess worse when they see more than this.
TRAINED_CONTEXT = 4096


class DrafterAttention(nn.Module):
    """Attention whose keys and values may come from more rows than its queries."""

    def __init__(self, config: LayerConfig, inputs: int, window: int | None, causal: bool) -> None:
        super().__init__()
        self._num_heads, self._num_kv_heads = config.num_attention_heads, config.num_key_value_heads
        size, bias = config.head_dim or config.hidden_size // self._num_heads, config.attention_bias
        self.q_proj = nn.Linear(inputs, self._num_heads * size, bias=bias)
        self.k_proj = nn.Linear(inputs, self._num_kv_heads * size, bias=bias)
        self.v_proj = nn.Linear(inputs, self._num_kv_heads * size, bias=bias)
        self.o_proj = nn.Linear(self._num_heads * size, config.hidden_size, bias=bias)
        if config.model_type != "llama":
            self.q_norm = nn.RMSNorm(size, eps=config.rms_norm_eps)
            self.k_norm = nn.RMSNorm(size, eps=config.rms_norm_eps)
        self.rope = Rope(config.rotation(), size)
        self.window = window or TRAINED_CONTEXT
        self._scale, self._causal = size**-0.5, causal
        self._mask = None if window is None and not causal else self.window
        self._shapes = Shapes()

    def __call__(
        self, x: mx.array, rows: Sequence[int], source: mx.array, batch: LayerBatch
    ) -> Any:
        """`x` [R, inputs] has the last `rows` of those that `source` adds to each sequence."""
        cached, ends = self.append(source, batch), accumulate(batch.counts)
        own = [row for n, end in zip(rows, ends, strict=True) for row in range(end - n, end)]
        queries = self._heads(self.q_proj(x), self._num_heads, "q_norm")
        queries = swap_rows(self.rope(queries, offset=take(batch.offset, own)))
        visible = [
            [part[:, :, -(self.window + count - 1) :] for part in parts]
            for parts, count in zip(cached.visible, rows, strict=True)
        ]
        cached = replace(cached, visible=visible, counts=rows, window=self._mask)
        mixed = cached.attend(queries, self._scale, causal=self._causal)
        return self.o_proj(swap_rows(mixed).reshape(len(x), -1))

    def append(self, source: mx.array, batch: LayerBatch) -> CachedKV:
        """Add the keys and values of these rows to their sequences' caches."""
        keys = self._heads(self.k_proj(source), self._num_kv_heads, "k_norm")
        values = self._heads(self.v_proj(source), self._num_kv_heads)
        return batch.update_and_fetch(self.rope(keys, offset=batch.offset), values)[0]

    def _heads(self, x: mx.array, count: int, norm: str = "") -> Any:
        x = x.reshape(len(x), count, 1, -1)
        return self[norm](x) if norm in self else x

    def new_cache(self, is_trimmable: bool) -> KeyValues:
        return KeyValues(None if is_trimmable else self.window, self._shapes)


class DecoderLayer(nn.Module):
    """The weights of one layer. Each drafter calls them in its own way."""

    def __init__(self, config: LayerConfig, attention: DrafterAttention) -> None:
        super().__init__()
        self.input_layernorm = norm(config)
        self.self_attn = attention
        self.post_attention_layernorm = norm(config)
        self.mlp = qwen3.MLP(config.hidden_size, config.intermediate_size)


def norm(config: LayerConfig) -> nn.Module:
    return nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)


def new_cache(layers: Sequence[DecoderLayer], *, is_trimmable: bool) -> LayerCaches:
    """A cache for these layers. A trimmable one keeps the tokens that have left its windows."""
    return LayerCaches([each.self_attn.new_cache(is_trimmable) for each in layers])
