"""The two ways to run a trunk: through mlx-lm's own model, or on the fused CPU blocks."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from mtplxd import cpu
from mtplxd.models import weights
from mtplxd.models.anatomy import Anatomy, intercept, part
from mtplxd.models.cache import LayerCaches
from mtplxd.models.delta import DeltaCache, ReversibleDeltaNet
from mtplxd.models.latent import LatentAttention
from mtplxd.models.protocols import Trunk, TrunkCache
from mtplxd.schema.model import Backend

Layer = Callable[[mx.array], mx.array]

# Nothing but an embedding, plain blocks, a norm and a projection.
_FUSIBLE = {f"mlx_lm.models.{name}" for name in ("llama", "qwen2", "qwen3")}
_DELTA_NETS = {"mlx_lm.models.qwen3_5", "mlx_lm.models.qwen3_next"}
_LATENT_ATTENTION = "mlx_lm.models.deepseek_v3"


def build_trunk(model: nn.Module, anatomy: Anatomy, backend: Backend) -> Trunk:
    """Take over a loaded model, whose layers are replaced by those that the back end runs best."""
    fusible = backend == "cpu-native" and type(model).__module__ in _FUSIBLE
    if fusible and (blocks := cpu.fuse(model.layers, model.model.norm)) is not None:
        model.model.layers = []
        weights.adapt(model, backend)
        return FusedTrunk(model.model.embed_tokens, blocks, projection(model, anatomy))
    weights.adapt(model, backend)
    return ModelTrunk(model, anatomy, backend)


def projection(model: nn.Module, anatomy: Anatomy) -> Layer:
    """The output matrix, without any scale or cap that the model applies after it."""
    assert anatomy.projection is not None
    matrix = part(model, anatomy.projection)
    layer: Layer = getattr(matrix, "as_linear", matrix)
    return layer


class FusedTrunk:
    def __init__(self, embed: Layer, blocks: cpu.FusedBlocks, project: Layer) -> None:
        self._embed, self._blocks, self._project = embed, blocks, project

    def new_cache(self) -> TrunkCache:
        return self._blocks.new_cache()

    def forward(self, tokens: mx.array, cache: Any, *, reversible: bool = False) -> mx.array:
        return self._blocks(self._embed(tokens), cache)

    def logits(self, hidden: mx.array) -> mx.array:
        return self._project(hidden)

    def cache_bytes(self, tokens: int) -> int:
        return self._blocks.cache_bytes(tokens)


class ModelTrunk:
    """Calls the whole model for either half of a pass; what is never evaluated costs nothing."""

    def __init__(self, model: nn.Module, anatomy: Anatomy, backend: Backend) -> None:
        self._model, self._backend = model, backend
        self._cut = _Cut()
        intercept(part(model, anatomy.body), self._cut)
        self._delta_layers = []
        for index, layer in enumerate(model.layers):
            if type(layer).__module__ in _DELTA_NETS and layer.is_linear:
                layer.linear_attn = ReversibleDeltaNet(layer.linear_attn, backend)
                self._delta_layers.append(index)
            elif type(layer).__module__ == _LATENT_ATTENTION:
                layer.self_attn = LatentAttention(layer.self_attn)
        self._sample = self.new_cache()
        self.forward(mx.zeros((2,), mx.int32), self._sample)

    def new_cache(self) -> LayerCaches:
        layers = make_prompt_cache(self._model)
        for index in self._delta_layers:
            layers[index] = DeltaCache()
        return LayerCaches(layers)

    def forward(self, tokens: mx.array, cache: TrunkCache, *, reversible: bool = False) -> mx.array:
        assert isinstance(cache, LayerCaches)
        reread = (lambda rows: self.forward(tokens[:rows], cache)) if reversible else None
        cache.begin_pass(tokens.size, reread)
        self._cut.given = None
        with weights.operations(self._backend):
            self._model(tokens[None], cache=cache.layers)
        return self._cut.seen.pop().squeeze(0)

    def logits(self, hidden: mx.array) -> mx.array:
        self._cut.given = hidden[None]
        with weights.operations(self._backend):
            logits: mx.array = self._model(mx.zeros((1, len(hidden)), mx.int32), cache=None)
        self._cut.given = None
        return logits.squeeze(0).astype(mx.float32)

    def cache_bytes(self, tokens: int) -> int:
        return self._sample.size_at(tokens)


class _Cut:
    """Stands in for a model's body: notes the hidden states, or hands over the given ones."""

    def __init__(self) -> None:
        self.given: mx.array | None = None
        self.seen: list[mx.array] = []

    def __call__(self, body: Callable[..., mx.array], *args: Any, **kwargs: Any) -> mx.array:
        if self.given is not None:
            return self.given
        self.seen = [body(*args, **kwargs)]
        return self.seen[0]
