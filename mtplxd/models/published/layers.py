"""The decoder layer of the published drafters, on the packed rows of several sequences."""

import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.rope_utils import initialize_rope

from mtplxd import cpu
from mtplxd.models.backend import current_backend
from mtplxd.models.cache import KeyValues, LayerCaches, LayerSpans
from mtplxd.models.exports import Shapes
from mtplxd.models.published.config import LayerConfig, Rotation
from mtplxd.models.rows import join, padded, split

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
        if config.model_type != "llama":
            self.q_norm = nn.RMSNorm(size, eps=config.rms_norm_eps)
            self.k_norm = nn.RMSNorm(size, eps=config.rms_norm_eps)
        self.rope = _rope(config, size)
        self.window = window or TRAINED_CONTEXT
        self._slides, self._causal, self._size = window is not None, causal, size
        self._operations = current_backend().operations
        self._shapes = Shapes()
        self._both_ways = _native_both_ways if current_backend().native else _both_ways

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

    def new_cache(self, can_cut: bool) -> KeyValues:
        return KeyValues(None if can_cut else self.window, self._shapes)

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
            reach = window if self._slides and keys.shape[2] > window else None
            mixed = self._both_ways(queries, keys, values, scale, reach)
        return mixed if mixed.shape[-1] == self._size else mixed[..., : self._size]

    def _heads(self, x: mx.array, norm: str = "") -> mx.array:
        """Rows [R, heads * size] to [1, heads, R, size], through that norm, if there is one."""
        x = x.reshape(1, len(x), -1, self._size)
        return (self[norm](x) if norm in self else x).swapaxes(1, 2)

    def _padded(self, x: mx.array) -> mx.array:
        return padded(x, self._operations.channel_multiple)


def _both_ways(
    queries: mx.array, keys: mx.array, values: mx.array, scale: float, reach: int | None
) -> mx.array:
    """The last keys' queries see all keys, or those less than `reach` positions away."""
    positions, rows = mx.arange(keys.shape[2]), queries.shape[2]
    mask = mx.abs(positions[-rows:, None] - positions) < reach if reach else None
    return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask)


def _native_both_ways(
    queries: mx.array, keys: mx.array, values: mx.array, scale: float, reach: int | None
) -> Any:
    """The kernel is causal, but a lone query sees every key that it is given."""
    attend, (_, heads, rows, size) = cpu.native().attention, queries.shape
    if not reach:
        mixed = attend(queries.reshape(1, heads * rows, 1, size), keys, values, scale, None)
        return mixed.reshape(queries.shape)
    parts = []
    for row, position in enumerate(range(keys.shape[2] - rows, keys.shape[2])):
        near = slice(max(0, position + 1 - reach), position + reach)
        query = queries[:, :, row : row + 1]
        parts.append(attend(query, keys[:, :, near], values[:, :, near], scale, None))
    return join(parts, axis=2)


def _rope(config: LayerConfig, size: int) -> nn.Module:
    rotation = config.rope_parameters or config.rope_scaling or Rotation()
    base, scaling = rotation.rope_theta or config.rope_theta, rotation.model_dump(exclude_none=True)
    rope = initialize_rope(size, base, False, scaling, config.max_position_embeddings)
    if "yarn" in (rotation.rope_type, rotation.type) and not rotation.truncate:
        # mlx-lm always rounds the ends of YaRN's ramp to whole channels.
        span = scaling.get("original_max_position_embeddings", 4096) / (2 * math.pi)
        low, high = (
            min(max(size / 2 * math.log(span / turns, base), 0), size - 1)
            for turns in (rotation.beta_fast, rotation.beta_slow)
        )
        pairs = mx.arange(size // 2)
        slowed = mx.clip((pairs - low) / max(high - low, 1e-3), 0, 1)
        rope._freqs = base ** (2 * pairs / size) / (1 - slowed + slowed / scaling["factor"])
    return rope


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
    return LayerCaches([each.self_attn.new_cache(can_cut) for each in layers])
