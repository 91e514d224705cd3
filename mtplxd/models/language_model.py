"""A loaded model as a `LanguageModel`: on the fused CPU stack, on packed rows, or as a fallback."""

from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import structlog
from mlx_lm.models.cache import make_prompt_cache

from mtplxd import cpu
from mtplxd.errors import ModelError
from mtplxd.models import adapters
from mtplxd.models.aux_hidden import AuxHiddenStates, check_aux_layers, without_aux
from mtplxd.models.backend import Backend
from mtplxd.models.caches.layers import LayerCaches
from mtplxd.models.fallback import FallbackModel
from mtplxd.models.layers.batch import begin_pass
from mtplxd.models.parts import ModelParts, model_input, module_at
from mtplxd.models.protocols import Cache, ForwardBatch, LanguageModel, Span

Layer = Callable[[Any], mx.array]

log = structlog.get_logger()


def build_model(
    model: nn.Module, parts: ModelParts, backend: Backend, kv_bits: int | None = None
) -> LanguageModel:
    """Take over a loaded model, whose layers are replaced by those that the back end runs best."""
    if not adapters.has_adapter(model):
        if kv_bits:
            log.warning("kv_bits does not apply to this model, whose attention is mlx-lm's own")
        adapters.adapt_weights(model, backend, adapted=False)
        return FallbackModel(model, parts, backend, _cache_format(backend, parts, "fallback"))
    body = module_at(model, parts.body)
    fuses = backend.native and not _is_stage(body)
    if fuses and (blocks := cpu.fuse(body.layers, body.norm, kv_bits)) is not None:
        layers, body.layers = len(body.layers), []
        adapters.adapt_weights(model, backend)
        return FusedModel(body.embed_tokens, blocks, layers, projection(model, parts))
    return PackedModel(model, parts, backend, kv_bits)


def projection(model: nn.Module, parts: ModelParts) -> Layer:
    """The output matrix, without any scale or cap that the model applies after it."""
    assert parts.projection is not None
    matrix = module_at(model, parts.projection)
    layer: Layer = getattr(matrix, "as_linear", matrix)
    return layer


class FusedModel:
    """A model whose decoder layers run as one native operation."""

    def __init__(self, embed: Layer, blocks: cpu.FusedBlocks, layers: int, project: Layer) -> None:
        self._embed, self._blocks, self._project = embed, blocks, project
        self.cache_format = f"{cpu.variant()} fused kv{blocks.kv_bits}"
        self._layers = layers
        self._aux: list[int] = []
        self._width = embed(mx.zeros((1,), mx.int32)).shape[-1]

    def capture(self, layers: Sequence[int]) -> None:
        self._aux = check_aux_layers(layers, self._layers)

    def new_cache(self) -> Cache:
        return self._blocks.new_cache()

    def forward(self, batch: ForwardBatch) -> mx.array:
        if batch.embeddings is None:
            batch = batch._replace(embeddings=self._embed(batch.tokens))
        return self._blocks(batch, self._aux)

    def logits(self, hidden: mx.array) -> mx.array:
        return self._project(without_aux(hidden, self._width))

    def cache_bytes(self, tokens: int) -> int:
        return self._blocks.cache_bytes(tokens)


class PackedModel:
    """A model whose layers run on MLX's graph, with all sequences' rows in one pass."""

    def __init__(
        self, model: nn.Module, parts: ModelParts, backend: Backend, kv_bits: int | None
    ) -> None:
        self._model, self._parts = model, parts
        self._body, self._chunk = module_at(model, parts.body), backend.most_chunk
        self._make_cache = adapters.adapt_layers(model.layers, _windows(model), backend, kv_bits)
        adapters.adapt_weights(model, backend)
        self.cache_format = _cache_format(backend, parts, f"adapted kv{kv_bits or 'auto'}")
        self._project = projection(model, parts)
        self._cap = getattr(adapters.text_model(model), "final_logit_softcapping", None)
        self._aux = AuxHiddenStates(self._body.layers)
        # Never evaluated: it only tells the shapes.
        self._sample = self._make_cache()
        self._width = self.forward(ForwardBatch([Span(self._sample, 1)], [0])).shape[-1]

    def capture(self, layers: Sequence[int]) -> None:
        if _is_stage(self._body):
            raise ModelError("it reads inner layers, which a pipeline keeps on other ranks")
        self._aux.choose(layers)

    def new_cache(self) -> LayerCaches:
        return self._make_cache()

    def forward(self, batch: ForwardBatch) -> mx.array:
        with model_input(self._model, self._parts, batch) as tokens:
            hidden: mx.array = self._body(tokens[None], cache=begin_pass(batch))
        return self._aux.append_to(hidden).squeeze(0)

    def logits(self, hidden: mx.array) -> mx.array:
        logits = self._project(without_aux(hidden, self._width))
        if self._cap:
            logits = mx.tanh(logits / self._cap) * self._cap
        return logits.astype(mx.float32)

    def cache_bytes(self, tokens: int) -> int:
        return self._sample.bytes_at(tokens, self._chunk)


def _cache_format(backend: Backend, parts: ModelParts, path: str) -> str:
    kernels = cpu.variant() if backend.native else backend.name
    return f"{kernels} {path} {parts.dtype_name} mlx {version('mlx')}"


def _is_stage(body: nn.Module) -> bool:
    """Whether these are only the layers of one rank in a pipeline."""
    return getattr(body, "pipeline_size", 1) > 1


def _windows(model: nn.Module) -> list[int | None]:
    """Each layer's window. One that borrows another's keys has the other's window."""
    own = [getattr(cache, "max_size", None) for cache in make_prompt_cache(model)]
    owners = getattr(adapters.text_model(model).model, "previous_kvs", range(len(own)))
    return [own[owner] for owner in owners]
