"""Loads the target, its drafter and its tokenizer, as the settings say."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import structlog

from mtplxd import cpu
from mtplxd.checkpoints import checkpoint, hub
from mtplxd.checkpoints.checkpoint import Checkpoint
from mtplxd.checkpoints.config import context_length
from mtplxd.checkpoints.pooling import read_pooling, writes_no_text
from mtplxd.drafters import discovery
from mtplxd.drafters.discovery import read_checkpoint
from mtplxd.drafters.family import DrafterCheckpoint, LoadedTarget, blamed_on
from mtplxd.errors import ModelError
from mtplxd.loader import weight_cache
from mtplxd.loader.cache_key import cache_key, checkpoint_identity, watch_files
from mtplxd.models import mlx_lm_loader, weights
from mtplxd.models.backend import Backend, current_backend, default_model
from mtplxd.models.footprint import footprint
from mtplxd.models.language_model import build_model, build_share
from mtplxd.models.parts import ModelParts, find_parts, module_at
from mtplxd.models.protocols import Drafter, LoadedModel
from mtplxd.paths import tag_of
from mtplxd.schema.model import DepthRange, ModelInfo, ModelPath
from mtplxd.settings import Settings
from mtplxd.vision.families import open_tower, why_no_vision

_HEAD_BITS = 4
_DRAFT_MODEL_BITS = 8  # So small a model loses much at 4.

# Cuts a model whose weights are still on disk down to one rank's share, and names that share.
Cut = Callable[[nn.Module], str]

log = structlog.get_logger()


@dataclass(frozen=True)
class _Attached:
    """A drafter that is ready to run, and its weights' size."""

    stored: DrafterCheckpoint
    drafter: Drafter
    nbytes: int


def find_checkpoint(settings: Settings) -> Checkpoint:
    name = settings.model or default_model()
    folder = hub.locate(name, with_code=settings.trust_remote_code)
    if pooling := read_pooling(name, folder):
        raise ModelError(writes_no_text(name, pooling.task))
    return read_checkpoint(name, folder, settings.context_length)


def load_model(settings: Settings, cut: Cut | None = None) -> LoadedModel:
    """Call this on the thread that will run the model. Raises ModelError."""
    backend, trust = current_backend(), settings.trust_remote_code
    backend.prepare()
    stored = find_checkpoint(settings)
    model = mlx_lm_loader.open_model(stored, trust_remote_code=trust)
    parts = find_parts(model)
    # A drafter that the user named is checked before the long wait for the target's weights.
    found = _find_drafter(stored, model, settings)
    is_outdated = watch_files(settings, stored.name)
    tokenizer = mlx_lm_loader.open_tokenizer(stored, trust_remote_code=trust)
    sources = (stored, found[0]) if found else (stored,)
    identities = [checkpoint_identity(each) for each in sources if settings.disk_cache_bytes]

    bits = target_bits(settings, backend, parts)
    quantization, nbytes = read_weights(stored, model, bits, cut=cut)
    left = [f"{packing} matrices" for packing in cpu.unsupported_matrices(model)]
    output = module_at(model, parts.projection) if parts.projection else None
    language_model = (build_share if cut else build_model)(model, parts, backend, settings.kv_bits)
    path = language_model.path
    if backend.native and (left := left + ["attention layers"] * (path == "fallback")):
        log.warning(slow_parts_notice(left))
    passes = footprint(model, stored.config, parts, backend, settings.kv_bits, path)
    target = LoadedTarget(model, parts, output, backend, settings, language_model, tokenizer)
    drafter = _attach(*found, target) if found else None
    blind = _why_no_vision(stored, path, is_shared=cut is not None)
    rounds_tower = settings.quantize != "none" and backend.native
    tower = None if blind else open_tower(stored, backend, model, quantize=rounds_tower)
    nbytes += drafter.nbytes if drafter else 0
    mapped = weight_cache.mapped_files([model, found[1]] if found and drafter else [model], nbytes)
    del target, output, found
    mx.clear_cache()

    quantization = quantization or parts.dtype_name
    longest = context_length(stored.config)
    info = ModelInfo(
        id=stored.name,
        family=stored.config["model_type"],
        backend=backend.name,
        quantization=quantization,
        head=drafter.stored.name if drafter else None,
        fingerprint=_fingerprint(stored, quantization, drafter, settings),
        depths=discovery.depths_of(drafter.stored, stored) if drafter else DepthRange(),
        context_length=min(longest, settings.context_length or longest),
        vocab_size=parts.vocab_size,
        weight_bytes=nbytes,
        path=path,
        drafter_kind=drafter.stored.family.name if drafter else None,
        drafts_in_blocks=drafter.stored.family.drafts_in_blocks if drafter else False,
        why_no_vision=blind,
    )
    return LoadedModel(
        info,
        backend,
        language_model,
        drafter.drafter if drafter else None,
        tokenizer,
        frozenset(tokenizer.eos_token_ids),
        mlx_lm_loader.generation_config(stored),
        passes,
        tag_of(stored.folder)
        + cache_key(identities[: 2 if drafter else 1], language_model, settings)
        if identities
        else "",
        is_outdated,
        tower,
        tower and tower.processor,
        mapped_files=() if tower else mapped,
    )


def _why_no_vision(stored: Checkpoint, path: ModelPath, *, is_shared: bool) -> str | None:
    if reason := why_no_vision(stored):
        return reason
    if is_shared:
        return "several ranks share it; serve it on one machine"
    return "its layers run as mlx-lm wrote them" if path == "fallback" else None


def read_weights(
    stored: Checkpoint,
    model: nn.Module,
    bits: int | None,
    role: str = "model",
    cut: Cut | None = None,
) -> tuple[str | None, int]:
    """Read a target's weights, cut to `bits` if they are stored unquantized.

    Returns how they are quantized, if they are, and their size in bytes.
    """
    quantization = weights.describe_quantization(stored.config)
    if bits := None if quantization else bits:
        weights.quantize_model(model, bits)
    share = cut(model) if cut else ""
    backend = current_backend()
    if not (bits or (backend.native and any(map(cpu.can_tile, model.modules())))):
        return quantization, weights.materialize(model)
    kind = weight_cache.MappedEntry if backend.native else weight_cache.Entry
    entry = kind(stored, model, backend.name + share)
    if not entry.restore():
        if bits:
            log.info(f"quantizing the {role} to {bits} bits (--quantize none keeps it as stored)")
        entry.save()
    # The native kernels read what is left when they pack it, so that it is never there twice.
    nbytes = weights.nbytes(model) if backend.native else weights.materialize(model)
    return quantization or f"{bits}-bit", nbytes


def target_bits(settings: Settings, backend: Backend, parts: ModelParts) -> int | None:
    """The bits to which an unquantized target is cut, if it is."""
    if parts.projection is None:
        return None  # The model multiplies by its embedding's raw weight, which must stay a matrix.
    if settings.quantize == "auto":
        return backend.target_bits
    return None if settings.quantize == "none" else int(settings.quantize)


def slow_parts_notice(left: Sequence[str]) -> str:
    return (
        f"this model's {' and '.join(left)} run on MLX's slow stock CPU kernels, where the text "
        "can differ at a near tie"
    )


def drafter_bits(settings: Settings, drafter: DrafterCheckpoint) -> int | None:
    backend = current_backend()
    if settings.quantize == "none":
        return None
    if drafter.model:
        return _DRAFT_MODEL_BITS if backend.native or backend.on_gpu else None
    return _HEAD_BITS if settings.quantize == "auto" else int(settings.quantize)


def _find_drafter(
    target: Checkpoint, model: nn.Module, settings: Settings
) -> tuple[DrafterCheckpoint, nn.Module] | None:
    if settings.head == "none":
        return None
    try:
        if drafter := discovery.find_drafter(target, settings.head):
            return drafter, discovery.build_drafter(
                drafter, target, model, trust_remote_code=settings.trust_remote_code
            )
    except ModelError as error:
        _give_up_on_drafter(error, settings)
    else:
        advice = discovery.advice_without_drafter(target.name, target.config)
        log.warning("no head, so decoding plainly", advice=advice)
    return None


def _attach(stored: DrafterCheckpoint, layers: nn.Module, target: LoadedTarget) -> _Attached | None:
    bits = drafter_bits(target.settings, stored)
    try:
        with blamed_on(stored.name):
            if stored.model:
                bits = bits if find_parts(layers).projection else None
                _, nbytes = read_weights(stored.model, layers, bits, "draft model")
            else:
                nbytes = _read_drafter(layers, bits, target)
            drafter, added = stored.family.attach(layers, target)
    except ModelError as error:
        _give_up_on_drafter(error, target.settings)
        return None
    return _Attached(stored, drafter, nbytes + added)


def _read_drafter(layers: nn.Module, bits: int | None, target: LoadedTarget) -> int:
    if not target.backend.native:
        # Mixed with the target's, another dtype would turn every product into float32.
        weights.cast(layers, target.parts.dtype)
    if bits:
        weights.quantize(layers, bits)
    return weights.materialize(layers)


def _give_up_on_drafter(error: ModelError, settings: Settings) -> None:
    """A drafter that was asked for must work. One that was merely found may be done without."""
    if settings.head is not None:
        raise error
    log.warning("the head is unusable, so decoding plainly", reason=str(error))


def _fingerprint(
    target: Checkpoint, quantization: str, drafter: _Attached | None, settings: Settings
) -> str:
    parts = [target.fingerprint, quantization]
    if drafter:
        weights_id = checkpoint.fingerprint(drafter.stored.tensors)
        parts += [weights_id, settings.quantize, settings.draft_lm_head]
    if settings.kv_bits:
        parts.append(f"kv{settings.kv_bits}")
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]
