"""EAGLE-3: a one-layer head that starts from auxiliary hidden states, with its own vocabulary."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, cast

import mlx.core as mx
import mlx.nn as nn
from pydantic import Field

from mtplxd.checkpoints.config import Config, text_config
from mtplxd.drafters.config import LayerConfig, Section, Size, parse, require_layers
from mtplxd.drafters.family import Family, LoadedTarget
from mtplxd.drafters.layers import DecoderLayer, DrafterAttention, new_cache, norm
from mtplxd.drafters.mtp.one_layer import QUEUE_ROWS, OneLayerHead
from mtplxd.drafters.output import DraftOutput
from mtplxd.errors import ModelError
from mtplxd.models import adapters, weights
from mtplxd.models.caches.layers import LayerCaches
from mtplxd.models.layers.batch import begin_pass
from mtplxd.models.protocols import Drafter, ForwardBatch, Span
from mtplxd.schema.model import DepthRange


class _LayerConfig(LayerConfig):
    """The config of EAGLE-3's one layer."""

    model_type: Literal["llama", "qwen3"]
    num_hidden_layers: Literal[1]


class _Config(Section):
    """EAGLE-3's config.json, in the speculators layout."""

    model_type: str
    transformer_layer_config: _LayerConfig
    draft_vocab_size: Size
    norm_before_residual: bool  # Its readers disagree on the default.
    norm_before_fc: bool = False
    target_hidden_size: int | None = None
    eagle_aux_hidden_state_layer_ids: Annotated[list[int], Field(max_length=256)] | None = None

    def aux_layers(self, target_layers: int) -> list[int]:
        """The layers to capture. The config names each by the next, whose input it gives."""
        named = self.eagle_aux_hidden_state_layer_ids or [2, target_layers // 2, target_layers - 3]
        return [layer - 1 for layer in named]


class _Layers(nn.Module):
    """EAGLE-3's weights."""

    def __init__(self, config: _Config, aux_layers: Sequence[int], *, has_embedding: bool) -> None:
        super().__init__()
        self.config, self.aux_layers = config, tuple(aux_layers)
        layer = config.transformer_layer_config
        self.width = width = layer.hidden_size
        if config.norm_before_fc:
            self.input_norm = nn.RMSNorm(len(aux_layers) * width, eps=layer.rms_norm_eps)
        self.fc = nn.Linear(len(aux_layers) * width, width, bias=False)
        self.layers = [
            DecoderLayer(layer, DrafterAttention(layer, 2 * width, layer.window(0), True))
        ]
        self.layers[0].hidden_norm = norm(layer)
        self.norm = norm(layer)
        self.lm_head = nn.Linear(width, config.draft_vocab_size, bias=False)
        if has_embedding:
            self.embed_tokens = nn.Embedding(layer.vocab_size, width)

    def join(self, embedded: mx.array, hidden: mx.array) -> mx.array:
        """`hidden` is the target's with the auxiliary states, or the head's from the last draft."""
        if hidden.shape[-1] > self.width:
            aux = hidden[:, self.width :]
            hidden = self.fc(self.input_norm(aux) if "input_norm" in self else aux)
        return mx.concatenate([embedded, hidden], axis=-1)


class _Block:
    """A `one_layer.Block` whose outputs come before the norm, as the next draft takes them."""

    def __init__(self, layers: _Layers, row: mx.array, target: LoadedTarget) -> None:
        """`row` is any input, and shows the cache's shapes."""
        self._layer, self._norms_residual = layers.layers[0], layers.config.norm_before_residual
        self._is_trimmable = target.language_model.new_cache().is_trimmable
        self._operations = target.backend.operations
        self._most_rows = target.backend.most_chunk + QUEUE_ROWS
        self._aux_bytes = len(layers.aux_layers) * int(layers.norm.weight.nbytes)
        self._sample = self.new_cache()
        self.fill(ForwardBatch([Span(self._sample, 1)], [0], embeddings=row))

    def __call__(self, batch: ForwardBatch) -> Any:
        layer = self._layer
        normed, residual = self._inputs(batch)
        (cache,) = begin_pass(batch, self._operations)
        x = residual + layer.self_attn(normed, cache.counts, normed, cache)
        return x + layer.mlp(layer.post_attention_layernorm(x))

    def fill(self, batch: ForwardBatch) -> None:
        self._layer.self_attn.append(self._inputs(batch)[0], *begin_pass(batch, self._operations))

    def new_cache(self) -> LayerCaches:
        return new_cache([self._layer], is_trimmable=self._is_trimmable)

    def cache_bytes(self, tokens: int) -> int:
        """Each row in the head's queue has the auxiliary hidden states too."""
        return self._sample.bytes_at(tokens, self._most_rows) + QUEUE_ROWS * self._aux_bytes

    def _inputs(self, batch: ForwardBatch) -> tuple[mx.array, mx.array]:
        """The input to attention, and the residual."""
        embedded, hidden = mx.split(cast(mx.array, batch.embeddings), 2, axis=-1)
        normed = self._layer.hidden_norm(hidden)
        joined = mx.concatenate([self._layer.input_layernorm(embedded), normed], axis=-1)
        return joined, normed if self._norms_residual else hidden


def _check(stored: Config, target: Config) -> None:
    config = parse(_Config, stored)
    layer = config.transformer_layer_config
    if config.target_hidden_size not in (None, layer.hidden_size):
        raise ModelError("a target_hidden_size other than its own hidden_size is not implemented")
    layer.require_target(target)
    require_layers(target, config.aux_layers(text_config(target).get("num_hidden_layers", 0)))


def _build(model: nn.Module, stored_config: Config, stored: weights.Weights) -> nn.Module:
    config = parse(_Config, stored_config)
    if any(name.startswith("midlayer.") for name in stored):
        raise ModelError("EAGLE-3 with midlayer.* tensors, its authors' layout, is not implemented")
    aux_layers = config.aux_layers(len(model.layers))
    size = config.transformer_layer_config.vocab_size
    layers = _Layers(config, aux_layers, has_embedding="embed_tokens.weight" in stored)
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


def _attach(layers: _Layers, target: LoadedTarget) -> tuple[Drafter, int]:
    tokens = layers.pop("_tokens")
    adapters.adapt_weights(layers, target.backend)
    adapters.adapt_layers(layers, [], target.backend)
    embed = layers.embed_tokens if "embed_tokens" in layers else target.embedding()
    # Each token's column among the head's logits, or that of the -inf after them.
    columns = mx.full((target.parts.vocab_size,), len(tokens), mx.int32)
    columns[tokens] = mx.arange(len(tokens))
    mx.eval(columns)

    def output(hidden: mx.array) -> mx.array:
        logits = layers.lm_head(layers.norm(hidden)).astype(mx.float32)
        return mx.pad(logits, [(0, 0), (0, 1)], constant_values=-mx.inf)[:, columns]

    block = _Block(layers, embed(mx.zeros((2,), mx.int32)).reshape(1, -1), target)
    target.language_model.capture(layers.aux_layers)
    return OneLayerHead(embed, layers, block, DraftOutput(output, output)), columns.nbytes


EAGLE3 = Family(
    name="EAGLE-3",
    depths=DepthRange(minimum=1, default=3, maximum=6),
    drafter_types=("eagle3",),
    build=_build,
    attach=_attach,
    check=_check,
)
