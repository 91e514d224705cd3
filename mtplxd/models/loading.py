"""Settings in, a model that is ready to run out."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import structlog

from mtplxd.errors import ModelError
from mtplxd.models import adapters, checkpoint, discovery, hub, quantized, stock, weights
from mtplxd.models.anatomy import Anatomy, dissect, part
from mtplxd.models.backend import Backend, current_backend
from mtplxd.models.discovery import read_trunk
from mtplxd.models.family import StoredHead, Target, blamed_on
from mtplxd.models.identity import cache_key, checkpoint_identity
from mtplxd.models.protocols import Drafter, LoadedModel
from mtplxd.models.sizing import footprint
from mtplxd.models.stored import StoredTrunk
from mtplxd.models.trunk import build_trunk
from mtplxd.schema.model import DepthRange, ModelInfo
from mtplxd.settings import Settings

_HEAD_BITS = 4
_DRAFT_MODEL_BITS = 8  # So small a model loses much at 4.

# Cuts a model whose weights are still on disk down to one rank's share, and names that share.
Cut = Callable[[nn.Module], str]

log = structlog.get_logger()


@dataclass(frozen=True)
class _Attached:
    stored: StoredHead
    drafter: Drafter
    nbytes: int


def find_trunk(settings: Settings) -> StoredTrunk:
    name = settings.model or hub.default_model()
    return read_trunk(name, hub.locate(name, with_code=settings.trust_remote_code))


def load_model(settings: Settings, cut: Cut | None = None) -> LoadedModel:
    """Call this on the thread that will run the model. Raises ModelError."""
    backend, trust = current_backend(), settings.trust_remote_code
    backend.prepare()
    stored = find_trunk(settings)
    model = stock.open_model(stored, trust_remote_code=trust)
    anatomy = dissect(model)
    # A head that the user named is checked before the long wait for the trunk's weights.
    found = _find_head(stored, model, settings)
    tokenizer = stock.open_tokenizer(stored, trust_remote_code=trust)
    sources = (stored, found[0]) if found else (stored,)
    identities = [checkpoint_identity(each) for each in sources if settings.disk_cache_bytes]

    bits = trunk_bits(settings, backend, anatomy)
    quantization, nbytes = read_weights(stored, model, bits, cut=cut)
    if backend.native and (left := adapters.left_to_mlx(model)):
        log.warning(adapters.slow_parts_notice(left))
    output = part(model, anatomy.projection) if anatomy.projection else None
    passes = footprint(model, stored.config, anatomy, backend, settings.kv_bits)
    kv_bits = share_kv_bits(settings, backend, quantization) if cut else settings.kv_bits
    trunk = build_trunk(model, anatomy, backend, kv_bits)
    target = Target(model, anatomy, output, backend, settings, trunk)
    head = _attach(*found, target) if found else None
    del target, output, found
    mx.clear_cache()

    quantization = quantization or anatomy.dtype_name
    context_length = checkpoint.context_length(stored.config)
    info = ModelInfo(
        id=stored.name,
        family=stored.config["model_type"],
        backend=backend.name,
        quantization=quantization,
        head=head.stored.name if head else None,
        fingerprint=_fingerprint(stored, quantization, head, settings),
        depths=discovery.depths_of(head.stored, stored) if head else DepthRange(),
        context_length=min(context_length, settings.context_length or context_length),
        vocab_size=anatomy.vocab_size,
        weight_bytes=nbytes + (head.nbytes if head else 0),
        drafts_in_blocks=head.stored.family.drafts_in_blocks if head else False,
    )
    return LoadedModel(
        info,
        backend,
        trunk,
        head.drafter if head else None,
        tokenizer,
        frozenset(tokenizer.eos_token_ids),
        stock.generation_config(stored),
        passes,
        cache_key(identities[: 2 if head else 1], trunk, settings) if identities else "",
    )


def read_weights(
    stored: StoredTrunk,
    model: nn.Module,
    bits: int | None,
    role: str = "model",
    cut: Cut | None = None,
) -> tuple[str | None, int]:
    """Read a trunk's weights, cut to `bits` if they are stored unquantized.

    Returns how they are quantized, if they are, and their size in bytes.
    """
    quantization = weights.describe_quantization(stored.config)
    if bits := None if quantization else bits:
        weights.quantize_trunk(model, bits)
    share = cut(model) if cut else ""
    if not bits:
        return quantization, weights.materialize(model)
    backend = current_backend()
    entry = quantized.Entry(stored, model, backend.name + share)
    if not entry.restore():
        log.info(f"quantizing the {role} to {bits} bits (--quantize none keeps it as stored)")
        weights.materialize(model)
        entry.save()
    # The native kernels repack each matrix, so they read it then, and it is never there twice.
    return f"{bits}-bit", weights.nbytes(model) if backend.native else weights.materialize(model)


def trunk_bits(settings: Settings, backend: Backend, anatomy: Anatomy) -> int | None:
    """The bits to which an unquantized trunk is cut, if it is."""
    if anatomy.projection is None:
        return None  # The model multiplies by its embedding's raw weight, which must stay a matrix.
    if settings.quantize == "auto":
        return backend.trunk_bits
    return None if settings.quantize == "none" else int(settings.quantize)


def share_kv_bits(settings: Settings, backend: Backend, quantization: str | None) -> int | None:
    """A rank's share is never fused, but halves its keys and values where the fused stack would."""
    return settings.kv_bits or (16 if backend.native and quantization else None)


def head_bits(settings: Settings, head: StoredHead) -> int | None:
    backend = current_backend()
    if settings.quantize == "none":
        return None
    if head.model:
        return _DRAFT_MODEL_BITS if backend.native or backend.on_gpu else None
    return _HEAD_BITS if settings.quantize == "auto" else int(settings.quantize)


def _find_head(
    trunk: StoredTrunk, model: nn.Module, settings: Settings
) -> tuple[StoredHead, nn.Module] | None:
    if settings.head == "none":
        return None
    try:
        if head := discovery.find_head(trunk, settings.head):
            return head, discovery.build_head(
                head, trunk, model, trust_remote_code=settings.trust_remote_code
            )
    except ModelError as error:
        _give_up_on_head(error, settings)
    else:
        advice = discovery.advice_without_head(trunk.name, trunk.config)
        log.warning("no head, so decoding plainly", advice=advice)
    return None


def _attach(stored: StoredHead, layers: nn.Module, target: Target) -> _Attached | None:
    bits = head_bits(target.settings, stored)
    try:
        with blamed_on(stored.name):
            if stored.model:
                bits = bits if dissect(layers).projection else None
                _, nbytes = read_weights(stored.model, layers, bits, "draft model")
            else:
                nbytes = _read_head(layers, bits, target)
            drafter, added = stored.family.attach(layers, target)
    except ModelError as error:
        _give_up_on_head(error, target.settings)
        return None
    return _Attached(stored, drafter, nbytes + added)


def _read_head(layers: nn.Module, bits: int | None, target: Target) -> int:
    if not target.backend.native:
        # Mixed with the trunk's, another dtype would turn every product into float32.
        weights.cast(layers, target.anatomy.dtype)
    if bits:
        weights.quantize(layers, bits)
    return weights.materialize(layers)


def _give_up_on_head(error: ModelError, settings: Settings) -> None:
    """A head that was asked for must work. One that was merely found may be done without."""
    if settings.head is not None:
        raise error
    log.warning("the head is unusable, so decoding plainly", reason=str(error))


def _fingerprint(
    trunk: StoredTrunk, quantization: str, drafter: _Attached | None, settings: Settings
) -> str:
    parts = [trunk.fingerprint, quantization]
    if drafter:
        head = checkpoint.fingerprint(drafter.stored.tensors)
        parts += [head, settings.quantize, settings.draft_lm_head]
    if settings.kv_bits:
        parts.append(f"kv{settings.kv_bits}")
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]
