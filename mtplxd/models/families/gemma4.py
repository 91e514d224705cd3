"""Gemma 4's assistant: a small model that attends to the trunk's keys and values.

It has no cache of its own, so all that it remembers of a sequence is the last hidden state.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gemma4_text

from mtplxd.errors import ModelError
from mtplxd.models import adapters, weights
from mtplxd.models.attention import Context
from mtplxd.models.cache import LayerCaches
from mtplxd.models.family import Config, Family, Target, require_same
from mtplxd.models.protocols import Choose, Drafter
from mtplxd.models.rows import join, take
from mtplxd.schema.model import DepthRange


class _Layers(nn.Module):
    def __init__(self, config: Config, trunk_width: int) -> None:
        super().__init__()
        args = gemma4_text.ModelArgs.from_dict(config["text_config"])
        args.num_kv_shared_layers = args.num_hidden_layers
        self.pre_projection = nn.Linear(2 * trunk_width, args.hidden_size, bias=False)
        self.post_projection = nn.Linear(args.hidden_size, trunk_width, bias=False)
        self.embed_tokens = nn.Embedding(args.vocab_size, args.hidden_size)
        self.layers = [gemma4_text.DecoderLayer(args, i) for i in range(args.num_hidden_layers)]
        self.norm = nn.RMSNorm(args.hidden_size, eps=args.rms_norm_eps)
        self.vocab_size = args.vocab_size
        if config.get("use_ordered_embeddings"):
            self.centroids = nn.Linear(args.hidden_size, config["num_centroids"], bias=False)
            self.top_clusters = config["centroid_intermediate_top_k"]

    def logits(self, y: mx.array) -> mx.array:
        """With ordered embeddings, only the tokens of the likeliest clusters compete."""
        if "centroids" not in self:
            logits: mx.array = self.embed_tokens.as_linear(y)
            return logits.astype(mx.float32)
        ranked = mx.argpartition(-self.centroids(y), self.top_clusters - 1, axis=-1)
        tokens = self._clusters[ranked[:, : self.top_clusters]].flatten(1)
        scores = (self.embed_tokens(tokens) @ y[..., None]).squeeze(-1).astype(mx.float32)
        return mx.put_along_axis(mx.full((len(y), self.vocab_size), -mx.inf), tokens, scores, 1)


def _owners(trunk: Any) -> dict[str, int]:
    """The last layer of each kind that has keys and values of its own."""
    return {trunk.layers[index].layer_type: index for index in sorted(trunk.previous_kvs)}


def _build(model: nn.Module, config: Config, stored: weights.Weights) -> nn.Module:
    trunk = adapters.text_model(model).model
    head = _Layers(config, trunk.config.hidden_size)
    stored = {
        name.removeprefix("model.").removeprefix("masked_embedding."): array
        for name, array in stored.items()
        if name != "lm_head.weight"  # Tied to the embedding.
    }
    ordering = stored.pop("token_ordering", None)
    if "centroids" in head:
        if ordering is None or ordering.size != head.vocab_size:
            raise ModelError("it lacks a masked_embedding.token_ordering of all its tokens")
        # The underscore keeps it out of the parameters.
        head._clusters = ordering.astype(mx.int32).reshape(config["num_centroids"], -1)
    weights.fill(head, stored)
    owners = _owners(trunk)
    for layer in head.layers:
        ours, theirs = layer.self_attn, trunk.layers[owners[layer.layer_type]].self_attn
        if (ours.head_dim, ours.n_kv_heads) != (theirs.head_dim, theirs.n_kv_heads):
            raise ModelError("its attention has the wrong shape, so it was made for another model")
    if head.vocab_size != trunk.vocab_size:
        raise ModelError("its vocabulary has the wrong size, so it was made for another model")
    return head


@dataclass(frozen=True)
class _Assistant:
    layers: _Layers
    trunk: Any
    owners: dict[str, int]

    def new_state(self) -> "_State":
        return _State()

    def cache_bytes(self, tokens: int) -> int:
        return 0

    least_bytes = cache_bytes

    def draft(
        self,
        states: Sequence["_State"],
        last_tokens: Sequence[int],
        caches: Sequence[LayerCaches],
        choose: Choose,
    ) -> None:
        layers, trunk = self.layers, self.trunk
        tokens = mx.array(list(last_tokens), mx.int32)
        hidden = join([state.hidden for state in states if state.hidden is not None])
        contexts = list(map(self._contexts, caches))
        while True:
            embedded = trunk.embed_tokens(tokens) * trunk.embed_scale
            x = layers.pre_projection(mx.concatenate([embedded, hidden], axis=-1))[None]
            for layer in layers.layers:
                x, _, _ = layer(x, shared_kv=[each[layer.layer_type] for each in contexts])
            y = layers.norm(x[0])
            going, tokens = choose(layers.logits(y))
            if not going:
                return
            contexts, hidden = [contexts[i] for i in going], layers.post_projection(take(y, going))

    def _contexts(self, cache: LayerCaches) -> dict[str, Context]:
        """Every draft of a round asks from the same position."""
        contexts = {}
        for kind, index in self.owners.items():
            keys, values = cache.layers[index].visible(cache.offset - 1)
            contexts[kind] = Context(keys, values, cache.offset, 1)
        return contexts


@dataclass
class _State:
    hidden: mx.array | None = None
    backlog, cache, can_catch_up = 0, None, False

    @property
    def nbytes(self) -> int:
        return 0 if self.hidden is None else self.hidden.nbytes

    def arrays(self) -> list[mx.array]:
        # Left lazy, the state of an inner prefill chunk is replaced unevaluated. That spares the
        # trunk its layers that own no keys and values, as it is spared them without a head.
        return []

    def observe(self, token_ids: Sequence[int], hidden: mx.array) -> None:
        self.hidden = mx.contiguous(hidden[-1:])

    def catch_up(self, tokens: int) -> None:
        """It reads nothing of its own."""

    def release(self) -> None:
        """It has no cache."""

    def copy(self, length: int | None = None) -> "_State":
        return _State()  # A copy always reads more of a prompt before it drafts.

    def export_rest(self) -> list[mx.array]:
        return []

    def restore_rest(self, token_ids: Sequence[int], rest: list[mx.array] | None) -> None:
        """It is like a copy."""


def _attach(layers: _Layers, target: Target) -> tuple[Drafter, int]:
    trunk = adapters.text_model(target.model).model
    windows = [trunk.window_size if each.self_attn.is_sliding else None for each in layers.layers]
    adapters.adapt_layers(layers.layers, windows, target.backend)
    adapters.adapt_weights(layers, target.backend)
    return _Assistant(layers, trunk, _owners(trunk)), 0


GEMMA4 = Family(
    name="Gemma 4",
    depths=DepthRange(minimum=1, default=3, maximum=6),
    trunk_types=("gemma4", "gemma4_text", "gemma4_unified"),
    head_types=("gemma4_assistant", "gemma4_unified_assistant"),
    build=_build,
    attach=_attach,
    check=lambda head, trunk: require_same(trunk, hidden_size=head.get("backbone_hidden_size")),
)
