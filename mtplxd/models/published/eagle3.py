"""EAGLE-3: a one-layer head that starts from the trunk's taps, and has a vocabulary of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import mlx.core as mx
import mlx.nn as nn
from pydantic import Field

from mtplxd.errors import ModelError
from mtplxd.models import adapters, weights
from mtplxd.models.cache import LayerCaches, LayerSpans
from mtplxd.models.checkpoint import text_config
from mtplxd.models.draft_output import DraftOutput
from mtplxd.models.family import Config, Family, Target
from mtplxd.models.one_layer import QUEUE_ROWS, OneLayerHead
from mtplxd.models.protocols import Drafter, Span
from mtplxd.models.published.config import LayerConfig, Section, Size, parse, require_layers
from mtplxd.models.published.layers import Attention, DecoderLayer, new_cache, norm
from mtplxd.schema.model import DepthRange


class _LayerConfig(LayerConfig):
    model_type: Literal["llama", "qwen3"]
    num_hidden_layers: Literal[1]


class _Config(Section):
    model_type: str
    transformer_layer_config: _LayerConfig
    draft_vocab_size: Size
    norm_before_residual: bool  # Its readers disagree on the default.
    target_hidden_size: int | None = None
    eagle_aux_hidden_state_layer_ids: Annotated[list[int], Field(max_length=256)] | None = None

    def taps(self, trunk_layers: int) -> list[int]:
        """It names a layer for that layer's input, which is the output of the one before."""
        named = self.eagle_aux_hidden_state_layer_ids or [2, trunk_layers // 2, trunk_layers - 3]
        return [layer - 1 for layer in named]


class _Layers(nn.Module):
    def __init__(self, config: _Config, taps: Sequence[int], *, has_embedding: bool) -> None:
        super().__init__()
        self.config, self.taps = config, tuple(taps)
        layer = config.transformer_layer_config
        self.width = width = layer.hidden_size
        self.fc = nn.Linear(len(taps) * width, width, bias=False)
        self.layers = [DecoderLayer(layer, Attention(layer, 2 * width, layer.window(0), True))]
        self.layers[0].hidden_norm = norm(layer)
        self.norm = norm(layer)
        self.lm_head = nn.Linear(width, config.draft_vocab_size, bias=False)
        if has_embedding:
            self.embed_tokens = nn.Embedding(layer.vocab_size, width)

    def join(self, embedded: mx.array, hidden: mx.array) -> mx.array:
        """`hidden` is the trunk's, with its taps, or the head's own from the draft before."""
        if hidden.shape[-1] > self.width:
            hidden = self.fc(hidden[:, self.width :])
        return mx.concatenate([embedded, hidden], axis=-1)


class _Block:
    """A `one_layer.Block` whose outputs come before the norm, as the next draft takes them."""

    def __init__(self, layers: _Layers, row: mx.array, target: Target) -> None:
        """`row` is any input, from which the cache's shapes are told."""
        self._layer, self._norms_residual = layers.layers[0], layers.config.norm_before_residual
        self._can_cut = target.trunk.new_cache().can_cut
        self._most_rows = target.backend.most_chunk + QUEUE_ROWS
        self._sample = self.new_cache()
        self.fill(row, [Span(self._sample, 1)])

    def __call__(self, x: mx.array, spans: Sequence[Span]) -> Any:
        layer, (normed, residual), (cache,) = self._layer, self._read(x), LayerSpans.for_pass(spans)
        x = residual + layer.self_attn(normed, cache.counts, normed, cache)
        return x + layer.mlp(layer.post_attention_layernorm(x))

    def fill(self, x: mx.array, spans: Sequence[Span]) -> None:
        self._layer.self_attn.remember(self._read(x)[0], *LayerSpans.for_pass(spans))

    def new_cache(self) -> LayerCaches:
        return new_cache([self._layer], can_cut=self._can_cut)

    def cache_bytes(self, tokens: int) -> int:
        return self._sample.bytes_at(tokens, self._most_rows)

    def _read(self, x: mx.array) -> tuple[mx.array, mx.array]:
        """The input to attention, and the residual."""
        embedded, hidden = mx.split(x, 2, axis=-1)
        normed = self._layer.hidden_norm(hidden)
        joined = mx.concatenate([self._layer.input_layernorm(embedded), normed], axis=-1)
        return joined, normed if self._norms_residual else hidden


@dataclass(frozen=True)
class _Head(OneLayerHead):
    def cache_bytes(self, tokens: int) -> int:
        """Each row in its queue has the taps too."""
        taps = len(self.layers.taps) * int(self.layers.norm.weight.nbytes)
        return super().cache_bytes(tokens) + QUEUE_ROWS * taps

    least_bytes = cache_bytes


def _check(stored: Config, trunk: Config) -> None:
    config = parse(_Config, stored)
    layer = config.transformer_layer_config
    if config.target_hidden_size not in (None, layer.hidden_size):
        raise ModelError("a target_hidden_size other than its own hidden_size is not implemented")
    layer.require_trunk(trunk)
    require_layers(trunk, config.taps(text_config(trunk).get("num_hidden_layers", 0)))


def _build(model: nn.Module, stored_config: Config, stored: weights.Weights) -> nn.Module:
    config = parse(_Config, stored_config)
    if any(name.startswith("midlayer.") for name in stored):
        raise ModelError("EAGLE-3 with midlayer.* tensors, its authors' layout, is not implemented")
    taps, size = config.taps(len(model.layers)), config.transformer_layer_config.vocab_size
    layers = _Layers(config, taps, has_embedding="embed_tokens.weight" in stored)
    stored.pop("t2d", None)  # It says no more than d2t.
    tokens = mx.arange(config.draft_vocab_size)
    if (offsets := stored.pop("d2t", None)) is not None and offsets.shape == tokens.shape:
        tokens = tokens + offsets.astype(mx.int32)
    elif len(tokens) != size:
        raise ModelError("it lacks a d2t with an offset for each token of its vocabulary")
    if tokens.min() < 0 or tokens.max() >= size:
        raise ModelError("its d2t names tokens that this model lacks")
    weights.fill(layers, stored)
    layers._tokens = tokens  # The underscore keeps it out of the parameters.
    return layers


def _attach(layers: _Layers, target: Target) -> tuple[Drafter, int]:
    tokens = layers.pop("_tokens")
    adapters.adapt_weights(layers, target.backend)
    embed = layers.embed_tokens if "embed_tokens" in layers else target.embedding()
    # Each token's column among the head's logits, or that of the -inf after them.
    columns = mx.full((target.anatomy.vocab_size,), len(tokens), mx.int32)
    columns[tokens] = mx.arange(len(tokens))
    mx.eval(columns)

    def output(hidden: mx.array) -> mx.array:
        logits = layers.lm_head(layers.norm(hidden)).astype(mx.float32)
        return mx.pad(logits, [(0, 0), (0, 1)], constant_values=-mx.inf)[:, columns]

    block = _Block(layers, embed(mx.zeros((2,), mx.int32)).reshape(1, -1), target)
    target.trunk.tap(layers.taps)
    return _Head(embed, layers, block, DraftOutput(output, output)), columns.nbytes


EAGLE3 = Family(
    name="EAGLE-3",
    depths=DepthRange(minimum=1, default=3, maximum=6),
    trunk_types=(),
    head_types=("eagle3",),
    build=_build,
    attach=_attach,
    check=_check,
)
