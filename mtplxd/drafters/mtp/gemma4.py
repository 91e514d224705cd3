"""Gemma 4's assistant: a small model that attends to the target's keys and values.

It has no cache of its own, so all that it remembers of a sequence is the last hidden state.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gemma4_text

from mtplxd.checkpoints.config import Config
from mtplxd.drafters.family import Family, LoadedTarget, require_same
from mtplxd.errors import ModelError
from mtplxd.models import adapters, weights
from mtplxd.models.caches.layers import LayerCaches
from mtplxd.models.layers.batch import CachedKV
from mtplxd.models.operations import Operations
from mtplxd.models.protocols import Drafter, DrafterState, DraftPasses
from mtplxd.models.rows import join, take
from mtplxd.schema.model import DepthRange


class _Layers(nn.Module):
    """The assistant's weights."""

    def __init__(self, config: Config, target_width: int) -> None:
        super().__init__()
        args = gemma4_text.ModelArgs.from_dict(config["text_config"])
        args.num_kv_shared_layers = args.num_hidden_layers
        self.pre_projection = nn.Linear(2 * target_width, args.hidden_size, bias=False)
        self.post_projection = nn.Linear(args.hidden_size, target_width, bias=False)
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


def _owners(body: Any) -> dict[str, int]:
    """The last layer of each kind that has keys and values of its own."""
    return {body.layers[index].layer_type: index for index in sorted(body.previous_kvs)}


def _build(model: nn.Module, config: Config, stored: weights.Weights) -> nn.Module:
    body = adapters.text_model(model).model
    head = _Layers(config, body.config.hidden_size)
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
    owners = _owners(body)
    for layer in head.layers:
        ours, theirs = layer.self_attn, body.layers[owners[layer.layer_type]].self_attn
        if (ours.head_dim, ours.n_kv_heads) != (theirs.head_dim, theirs.n_kv_heads):
            raise ModelError("its attention has the wrong shape, so it was made for another model")
    if head.vocab_size != body.vocab_size:
        raise ModelError("its vocabulary has the wrong size, so it was made for another model")
    return head


@dataclass(frozen=True)
class _Assistant(Drafter):
    """The assistant as a `Drafter`. `body` is the target's."""

    layers: _Layers
    body: Any
    owners: dict[str, int]
    operations: Operations

    def new_state(self) -> "_State":
        return _State()

    def cache_bytes(self, tokens: int) -> int:
        return 0

    def draft(
        self,
        states: Sequence["_State"],
        last_tokens: Sequence[int],
        target_caches: Sequence[LayerCaches],
    ) -> DraftPasses:
        layers, body = self.layers, self.body
        tokens = mx.array(list(last_tokens), mx.int32)
        hidden = join([state.hidden for state in states if state.hidden is not None])
        while True:
            embedded = body.embed_tokens(tokens) * body.embed_scale
            x = layers.pre_projection(mx.concatenate([embedded, hidden], axis=-1))[:, None]
            shared = {kind: self._shared(target_caches, kind) for kind in self.owners}
            # Every draft of a round asks from the same position.
            positions = mx.array([cache.offset for cache in target_caches], mx.int32)
            for layer in layers.layers:
                x, _, _ = layer(x, shared_kv=[shared[layer.layer_type]] * 2, offset=positions)
            y = layers.norm(x[:, 0])
            going, tokens = yield layers.logits(y), None
            target_caches = [target_caches[index] for index in going]
            hidden = layers.post_projection(take(y, going))

    def _shared(self, caches: Sequence[LayerCaches], kind: str) -> CachedKV:
        """The target's keys and values for one kind of layer."""
        layers = [cache.layers[self.owners[kind]] for cache in caches]
        size = self.body.layers[self.owners[kind]].self_attn.head_dim
        visible = [layer.visible(layer.offset - 1) for layer in layers]
        return CachedKV(visible, [1] * len(layers), self.operations, size, layers[0].window)


@dataclass
class _State(DrafterState):
    """The target's last hidden state."""

    hidden: mx.array | None = None
    cache = None

    @property
    def nbytes(self) -> int:
        return 0 if self.hidden is None else self.hidden.nbytes

    def arrays(self) -> list[mx.array]:
        # Left lazy, the state of an inner prefill chunk is replaced unevaluated. That spares the
        # body its layers that own no keys and values, as it is spared them without a head.
        return []

    def observe(self, token_ids: Sequence[int], hidden: mx.array) -> None:
        self.hidden = mx.contiguous(hidden[-1:])

    def copy(self, length: int | None = None) -> "_State":
        return _State()  # A copy always prefills more of a prompt before it drafts.


def _attach(layers: _Layers, target: LoadedTarget) -> tuple[Drafter, int]:
    body = adapters.text_model(target.model).model
    if target.language_model.path == "fallback":
        raise ModelError("it reads the model's keys and values, which mlx-lm's own caches hold")
    adapters.adapt_weights(layers, target.backend)
    adapters.adapt_layers(layers, [], target.backend)
    return _Assistant(layers, body, _owners(body), target.backend.operations), 0


GEMMA4 = Family(
    name="Gemma 4",
    depths=DepthRange(minimum=1, default=3, maximum=6),
    target_types=("gemma4", "gemma4_text", "gemma4_unified"),
    drafter_types=("gemma4_assistant", "gemma4_unified_assistant"),
    build=_build,
    attach=_attach,
    check=lambda head, target: require_same(target, hidden_size=head.get("backbone_hidden_size")),
)
