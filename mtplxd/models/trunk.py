"""A loaded model as a `Trunk`: on the fused CPU blocks, on adapted layers, or traced."""

from collections.abc import Callable, Sequence
from importlib.metadata import version

import mlx.core as mx
import mlx.nn as nn
import structlog
from mlx_lm.models.cache import make_prompt_cache

from mtplxd import cpu
from mtplxd.errors import ModelError
from mtplxd.models import adapters
from mtplxd.models.anatomy import Anatomy, part
from mtplxd.models.backend import Backend
from mtplxd.models.cache import LayerCaches, LayerSpans
from mtplxd.models.protocols import Cache, Span, Trunk
from mtplxd.models.taps import Taps, check_taps, untapped
from mtplxd.models.traced import TracedTrunk

Layer = Callable[[mx.array], mx.array]

log = structlog.get_logger()


def build_trunk(
    model: nn.Module, anatomy: Anatomy, backend: Backend, kv_bits: int | None = None
) -> Trunk:
    """Take over a loaded model, whose layers are replaced by those that the back end runs best."""
    if not adapters.has_adapter(model):
        if kv_bits:
            log.warning("kv_bits does not apply to this model, whose attention is mlx-lm's own")
        adapters.adapt_weights(model, backend, adapted=False)
        return TracedTrunk(model, anatomy, backend, _cache_format(backend, anatomy, "traced"))
    body = part(model, anatomy.body)
    fuses = backend.native and not _is_stage(body)
    if fuses and (blocks := cpu.fuse(body.layers, body.norm, kv_bits)) is not None:
        layers, body.layers = len(body.layers), []
        adapters.adapt_weights(model, backend)
        return FusedTrunk(body.embed_tokens, blocks, layers, projection(model, anatomy))
    return PackedTrunk(model, anatomy, backend, kv_bits)


def projection(model: nn.Module, anatomy: Anatomy) -> Layer:
    """The output matrix, without any scale or cap that the model applies after it."""
    assert anatomy.projection is not None
    matrix = part(model, anatomy.projection)
    layer: Layer = getattr(matrix, "as_linear", matrix)
    return layer


class FusedTrunk:
    def __init__(self, embed: Layer, blocks: cpu.FusedBlocks, layers: int, project: Layer) -> None:
        self._embed, self._blocks, self._project = embed, blocks, project
        self.cache_format = f"{cpu.variant()} fused kv{blocks.kv_bits}"
        self._layers = layers
        self._taps: list[int] = []
        self._width = embed(mx.zeros((1,), mx.int32)).shape[-1]

    def tap(self, layers: Sequence[int]) -> None:
        self._taps = check_taps(layers, self._layers)

    def new_cache(self) -> Cache:
        return self._blocks.new_cache()

    def forward(self, tokens: mx.array, spans: Sequence[Span]) -> mx.array:
        return self._blocks(self._embed(tokens), spans, self._taps)

    def logits(self, hidden: mx.array) -> mx.array:
        return self._project(untapped(hidden, self._width))

    def cache_bytes(self, tokens: int) -> int:
        return self._blocks.cache_bytes(tokens)


class PackedTrunk:
    def __init__(
        self, model: nn.Module, anatomy: Anatomy, backend: Backend, kv_bits: int | None
    ) -> None:
        self._body, self._chunk = part(model, anatomy.body), backend.most_chunk
        self._make_cache = adapters.adapt_layers(model.layers, _windows(model), backend, kv_bits)
        adapters.adapt_weights(model, backend)
        self.cache_format = _cache_format(backend, anatomy, f"adapted kv{kv_bits or 'auto'}")
        self._project = projection(model, anatomy)
        self._cap = getattr(adapters.text_model(model), "final_logit_softcapping", None)
        self._taps = Taps(self._body.layers)
        # Never evaluated: it only tells the shapes.
        self._sample = self._make_cache()
        self._width = self.forward(mx.zeros((1,), mx.int32), [Span(self._sample, 1)]).shape[-1]

    def tap(self, layers: Sequence[int]) -> None:
        if _is_stage(self._body):
            raise ModelError("it reads inner layers, which a pipeline keeps on other ranks")
        self._taps.choose(layers)

    def new_cache(self) -> LayerCaches:
        return self._make_cache()

    def forward(self, tokens: mx.array, spans: Sequence[Span]) -> mx.array:
        hidden: mx.array = self._body(tokens[None], cache=LayerSpans.for_pass(spans))
        return self._taps.beside(hidden).squeeze(0)

    def logits(self, hidden: mx.array) -> mx.array:
        logits = self._project(untapped(hidden, self._width))
        if self._cap:
            logits = mx.tanh(logits / self._cap) * self._cap
        return logits.astype(mx.float32)

    def cache_bytes(self, tokens: int) -> int:
        return self._sample.bytes_at(tokens, self._chunk)


def _cache_format(backend: Backend, anatomy: Anatomy, path: str) -> str:
    kernels = cpu.variant() if backend.native else backend.name
    return f"{kernels} {path} {anatomy.dtype_name} mlx {version('mlx')}"


def _is_stage(body: nn.Module) -> bool:
    """Whether these are only the layers of one rank in a pipeline."""
    return getattr(body, "pipeline_size", 1) > 1


def _windows(model: nn.Module) -> list[int | None]:
    """Each layer's window. One that borrows another's keys has that one's."""
    own = [getattr(cache, "max_size", None) for cache in make_prompt_cache(model)]
    owners = getattr(adapters.text_model(model).model, "previous_kvs", range(len(own)))
    return [own[owner] for owner in owners]
