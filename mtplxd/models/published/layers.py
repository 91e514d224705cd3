"""The decoder layer of the published drafters, on the packed rows of several sequences."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.rope_utils import initialize_rope

from mtplxd.models.backend import current_backend
from mtplxd.models.cache import KeyValues, LayerCaches, LayerSpans
from mtplxd.models.published.config import LayerConfig, Rotation
from mtplxd.models.rows import join, split

# Drafters are trained on short texts, and guess worse when they see more than this.
TRAINED_CONTEXT = 4096


class Attention(nn.Module):
    """Its keys and values may come from more rows than its queries, which are the last ones."""

    def __init__(self, config: LayerConfig, inputs: int, window: int | None, causal: bool) -> None:
        super().__init__()
        heads, bias = config.num_attention_heads, config.attention_bias
        size = config.head_dim or config.hidden_size // heads
        self.q_proj = nn.Linear(inputs, heads * size, bias=bias)
        self.k_proj = nn.Linear(inputs, config.num_key_value_heads * size, bias=bias)
        self.v_proj = nn.Linear(inputs, config.num_key_value_heads * size, bias=bias)
        self.o_proj = nn.Linear(heads * size, config.hidden_size, bias=bias)
        if config.model_type == "qwen3":
            self.q_norm = nn.RMSNorm(size, eps=config.rms_norm_eps)
            self.k_norm = nn.RMSNorm(size, eps=config.rms_norm_eps)
        rotation = config.rope_parameters or config.rope_scaling or Rotation()
        self.rope = initialize_rope(
            size,
            rotation.rope_theta or config.rope_theta,
            traditional=False,
            scaling_config=rotation.model_dump(exclude_none=True),
            max_position_embeddings=config.max_position_embeddings,
        )
        self.window = window or TRAINED_CONTEXT
        self._slides, self._causal, self._size = window is not None, causal, size
        self._operations = current_backend().operations

    def __call__(
        self, x: mx.array, rows: Sequence[int], source: mx.array, cache: LayerSpans
    ) -> Any:
        """`x` [R, inputs] has this many `rows` for each sequence."""
        queries = split(self._heads(self.q_proj(x), "q_norm"), rows, axis=2)
        seen = self.remember(source, cache)
        mixed = [
            self._attend(self._padded(self.rope(part, offset=own.offset - count)), *visible)
            for part, count, own, visible in zip(queries, rows, cache.caches, seen, strict=True)
        ]
        return self.o_proj(join(mixed, axis=2).swapaxes(1, 2).reshape(len(x), -1))

    def remember(self, source: mx.array, cache: LayerSpans) -> list[list[mx.array]]:
        """Add rows to their caches, and return each sequence's keys and values."""
        keys = split(self._heads(self.k_proj(source), "k_norm"), cache.counts, axis=2)
        values = split(self._padded(self._heads(self.v_proj(source))), cache.counts, axis=2)
        return [
            own.append(self._padded(self.rope(key, offset=own.offset)), value)
            for own, key, value in zip(cache.caches, keys, values, strict=True)
        ]

    def _attend(self, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
        rows, window, scale = queries.shape[2], self.window, self._size**-0.5
        if (hidden := keys.shape[2] - (window + rows - 1)) > 0:
            keys, values = keys[:, :, hidden:], values[:, :, hidden:]
        if self._causal:
            mixed = self._operations.attention(queries, keys, values, scale, window)
        else:
            mask, length = None, keys.shape[2]
            if self._slides and length > window:
                mask = (
                    mx.abs(mx.arange(length - rows, length)[:, None] - mx.arange(length)) < window
                )
            mixed = mx.fast.scaled_dot_product_attention(
                queries, keys, values, scale=scale, mask=mask
            )
        return mixed if mixed.shape[-1] == self._size else mixed[..., : self._size]

    def _heads(self, x: mx.array, norm: str = "") -> mx.array:
        """Rows [R, heads * size] to [1, heads, R, size], through that norm, if there is one."""
        x = x.reshape(1, len(x), -1, self._size)
        return (self[norm](x) if norm in self else x).swapaxes(1, 2)

    def _padded(self, x: mx.array) -> mx.array:
        missing = -self._size % self._operations.channel_multiple
        return mx.pad(x, [(0, 0), (0, 0), (0, 0), (0, missing)]) if missing else x


class FeedForward(nn.Module):
    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)
        self._operations = current_backend().operations

    def __call__(self, x: mx.array) -> Any:
        return self.down_proj(self._operations.silu(self.gate_proj(x)) * self.up_proj(x))


class DecoderLayer(nn.Module):
    """The weights. Each drafter joins them up in its own way."""

    def __init__(self, config: LayerConfig, attention: Attention) -> None:
        super().__init__()
        self.input_layernorm = norm(config)
        self.self_attn = attention
        self.post_attention_layernorm = norm(config)
        self.mlp = FeedForward(config)


def norm(config: LayerConfig) -> nn.Module:
    return nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)


def new_cache(layers: Sequence[DecoderLayer], *, can_cut: bool) -> LayerCaches:
    """Beside a trunk whose cache can be cut back anywhere, it keeps what has left its windows."""
    return LayerCaches([KeyValues(None if can_cut else each.self_attn.window) for each in layers])
