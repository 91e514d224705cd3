"""A loaded model as a `LanguageModel`, on the fastest path that gives the model's own results.

Fused: the decoder layers are one native operation. Packed: mlx-lm's layers take all sequences' rows
in one pass. Fallback: mlx-lm's model as it is, with a pass for each sequence.
"""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import structlog
from mlx_lm.models.cache import make_prompt_cache

from mtplxd import cpu
from mtplxd.errors import ModelError, describe
from mtplxd.models import adapters
from mtplxd.models.adapters import UnpackableError
from mtplxd.models.aux_hidden import check_aux_layers
from mtplxd.models.backend import CPU_STOCK, Backend
from mtplxd.models.caches.mlx_lm import TRIAL_TOKENS, MlxLmCache, mlx_lm_cache_bytes
from mtplxd.models.halves import Halves
from mtplxd.models.layers.batch import begin_pass
from mtplxd.models.parts import ModelParts, model_input, module_at
from mtplxd.models.protocols import ForwardBatch, LanguageModel, Span
from mtplxd.models.rows import join, split
from mtplxd.models.trial import Trial
from mtplxd.schema.model import ModelPath

# Of what a layer adds to a row. Rounding to 16 or 8 bits comes to a few percent.
_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 0.1

log = structlog.get_logger()


def build_model(
    model: nn.Module, parts: ModelParts, backend: Backend, kv_bits: int | None = None
) -> LanguageModel:
    """Take over a loaded model, and admit it to each faster path by a trial pass."""
    is_rounded = any("scales" in each for each in model.modules()) or kv_bits is not None
    is_rounded |= parts.dtype != mx.float32 and not backend.native
    adapters.adapt_weights(model, backend)
    halves, verdict = Halves(model, parts), getattr(model, "verdict", None)
    if verdict and (path := verdict.read(kv_bits)) in ("fused", "packed"):
        packed = PackedModel(halves, backend, kv_bits)
        return (_fused(halves, kv_bits) if path == "fused" else None) or packed
    built = _by_trial(halves, backend, kv_bits, _ROUNDED_TOLERANCE if is_rounded else _TOLERANCE)
    if verdict:
        verdict.write(kv_bits, built.path)
    return built


def _by_trial(
    halves: Halves, backend: Backend, kv_bits: int | None, tolerance: float
) -> LanguageModel:
    trial = Trial(halves)
    try:
        with adapters.restored_on_error(halves.model):
            packed = PackedModel(halves, backend, kv_bits)
            error = trial.packed_error(packed)
            if not error <= tolerance:
                raise UnpackableError(f"packed rows differ from its own pass by {error:.1%}")
    except UnpackableError as reason:
        if trial.causal_error() > tolerance:
            raise ModelError(
                "mlx-lm's code for this type of model lets a token see later ones, so its text "
                "would be wrong. Choose another model."
            ) from None
        also = ", and kv_bits does not apply" if kv_bits else ""
        log.warning(f"this model's requests do not share passes{also}", reason=str(reason))
        return FallbackModel(halves, backend)
    if backend.native and not packed.has_windows and (fused := _fused(halves, kv_bits)):
        if (error := trial.fused_error(fused, packed)) <= tolerance:
            return fused
        log.info("this model's layers do not run fused", reason=f"they would differ by {error:.1%}")
    return packed


def build_share(
    model: nn.Module, parts: ModelParts, backend: Backend, kv_bits: int | None
) -> LanguageModel:
    """Take over one rank's share of a model. A trial pass would need the other ranks."""
    # Never fused, it still halves its keys and values where the fused stack would.
    is_quantized = any("scales" in each for each in model.modules())
    kv_bits = kv_bits or (16 if backend.native and is_quantized else None)
    adapters.adapt_weights(model, backend)
    return PackedModel(Halves(model, parts), backend, kv_bits)


def why_unpackable(model: nn.Module, parts: ModelParts) -> str | None:
    """What building a pass shows, with no weights read. The model is unusable afterwards."""
    try:
        PackedModel(Halves(model, parts), CPU_STOCK, None)
    except UnpackableError as reason:
        return str(reason)
    return None


def _fused(halves: Halves, kv_bits: int | None) -> "FusedModel | None":
    body = module_at(halves.model, halves.parts.body)
    blocks = cpu.fuse(getattr(body, "layers", []), body.get("norm"), kv_bits)
    return FusedModel(halves, blocks) if blocks and halves.parts.embedding else None


class FusedModel:
    """A model whose decoder layers run as one native operation."""

    path: ModelPath = "fused"

    def __init__(self, halves: Halves, blocks: cpu.FusedBlocks) -> None:
        body = module_at(halves.model, halves.parts.body)
        self._embed = module_at(halves.model, halves.parts.embedding or "")
        self._scale = getattr(body, "embedding_multiplier", 1)
        self._blocks, self._num_layers = blocks, len(body.layers)
        self._aux_layers: list[int] = []
        self.logits, self.new_cache = halves.logits, blocks.new_cache
        self.cache_bytes = blocks.cache_bytes
        self.cache_format = f"{cpu.variant()} fused kv{blocks.kv_bits}"

    def capture(self, layers: Sequence[int]) -> None:
        self._aux_layers = check_aux_layers(layers, self._num_layers)

    def forward(self, batch: ForwardBatch) -> mx.array:
        x = self._embed(batch.tokens) if batch.embeddings is None else batch.embeddings
        x = x if self._scale == 1 else x * self._scale
        if batch.fills_only:
            self._blocks.fill(batch._replace(embeddings=x))
            return mx.full(x.shape, mx.nan)
        return self._blocks(batch._replace(embeddings=x), self._aux_layers)


class PackedModel:
    """A model whose layers run on MLX's graph, with all sequences' rows in one pass."""

    path: ModelPath = "packed"

    def __init__(self, halves: Halves, backend: Backend, kv_bits: int | None) -> None:
        """Raises UnpackableError."""
        self._halves, self._backend, self.logits = halves, backend, halves.logits
        self.cache_format = cache_format(backend, halves.parts, f"packed kv{kv_bits or 'auto'}")
        theirs = make_prompt_cache(halves.model)
        self.new_cache = adapters.adapt_layers(halves.model, theirs, backend, kv_bits)
        self.has_windows = any(hasattr(each, "max_size") for each in theirs)
        self.has_windows |= any(hasattr(each, "window") for each in halves.aux.layers)
        self._sample = self.new_cache()
        try:
            # Never evaluated: it shows the caches' shapes, and whether the code takes such rows.
            self.forward(ForwardBatch([Span(self._sample, 2)], [0, 1]))
        except Exception as error:
            log.debug("a packed pass could not be built", cause=describe(error))
            raise UnpackableError("its attention or its positions are not mlx-lm's usual") from None
        if any(getattr(layer, "offset", 2) != 2 for layer in self._sample.layers):
            raise UnpackableError("its layers do not cache one row for each token")

    def capture(self, layers: Sequence[int]) -> None:
        if getattr(module_at(self._halves.model, self._halves.parts.body), "pipeline_size", 1) > 1:
            raise ModelError("it reads inner layers, which a pipeline keeps on other ranks")
        spans = [Span(self.new_cache(), 2)]
        self._halves.aux.choose(layers, lambda: self.forward(ForwardBatch(spans, [0, 1]))[:, None])

    def forward(self, batch: ForwardBatch) -> mx.array:
        halves = self._halves
        with model_input(halves.model, halves.parts, batch) as tokens:
            layers = begin_pass(batch, self._backend.operations)
            return halves.hidden(tokens[:, None], layers).squeeze(1)

    def cache_bytes(self, tokens: int) -> int:
        return self._sample.bytes_at(tokens, self._backend.most_chunk)


class FallbackModel:
    """Any other model of mlx-lm, run as it is."""

    path: ModelPath = "fallback"

    def __init__(self, halves: Halves, backend: Backend) -> None:
        self._halves, self._chunk, self.logits = halves, backend.most_chunk, halves.logits
        self.cache_format = cache_format(backend, halves.parts, "fallback")
        self._sample = make_prompt_cache(halves.model)
        self._trial(self._sample)

    def capture(self, layers: Sequence[int]) -> None:
        self._halves.aux.choose(layers, lambda: self._trial(self.new_cache().layers)[None])

    def new_cache(self) -> MlxLmCache:
        return MlxLmCache(make_prompt_cache(self._halves.model), self._hidden, self._sample)

    def forward(self, batch: ForwardBatch) -> mx.array:
        """mlx-lm's layers count positions themselves, and may compute a token again."""
        spans = batch.spans
        if batch.tokens is None or batch.embeddings is not None:
            raise ModelError("this model runs as mlx-lm wrote it, and takes only tokens")
        if list(batch.positions) != ForwardBatch.appending(spans).positions:
            raise ModelError(
                "this model runs as mlx-lm wrote it, and takes only positions in order"
            )
        parts = zip(spans, split(batch.tokens, [span.rows for span in spans]), strict=True)
        return join([span.cache.forward(own, reversible=span.reversible) for span, own in parts])

    def cache_bytes(self, tokens: int) -> int:
        # mlx-lm grows every layer by a copy, and all in the same pass.
        return 2 * mlx_lm_cache_bytes(self._sample, tokens, self._chunk)

    def _hidden(self, tokens: mx.array, layers: list[Any]) -> mx.array:
        return self._halves.hidden(tokens[None], layers).squeeze(0)

    def _trial(self, layers: list[Any]) -> mx.array:
        """Never evaluated: it only shows the shapes."""
        return self._hidden(mx.zeros((TRIAL_TOKENS,), mx.int32), layers)


def cache_format(backend: Backend, parts: ModelParts, path: str) -> str:
    kernels = cpu.variant() if backend.native else backend.name
    return f"{kernels} {path} {parts.dtype_name} mlx {version('mlx')}"
