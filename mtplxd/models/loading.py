"""Settings in, a model that is ready to run out."""

import hashlib
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import structlog

from mtplxd.errors import ModelError
from mtplxd.models import checkpoint, discovery, hub, stock, weights
from mtplxd.models.anatomy import Anatomy, dissect, part
from mtplxd.models.backend import backend, prepare
from mtplxd.models.discovery import StoredTrunk
from mtplxd.models.family import Host, StoredHead
from mtplxd.models.protocols import Head, LoadedModel
from mtplxd.models.trunk import build_trunk
from mtplxd.schema.model import Backend, DepthRange, ModelInfo
from mtplxd.settings import Settings

_CPU_TRUNK_BITS = 8
_HEAD_BITS = 4

log = structlog.get_logger()


@dataclass(frozen=True)
class _Drafter:
    stored: StoredHead
    head: Head
    nbytes: int


def load_model(settings: Settings) -> LoadedModel:
    """Call this on the thread that will run the model. Raises ModelError."""
    device, trust = backend(), settings.trust_remote_code
    prepare(device)
    name = settings.model or hub.default_model()
    stored = StoredTrunk.read(name, hub.locate(name, with_code=trust))
    model = stock.open_model(stored, trust_remote_code=trust)
    anatomy = dissect(model)
    # A head that the user named is checked before the long wait for the trunk's weights.
    found = _find_head(stored, model, settings)
    tokenizer = stock.open_tokenizer(stored, trust_remote_code=trust)

    quantization = weights.describe_quantization(stored.config)
    if quantization is None and (bits := trunk_bits(settings, device, anatomy)):
        log.info(f"quantizing the model to {bits} bits (--quantize none keeps it as stored)")
        weights.quantize(model, bits)
        quantization = f"{bits}-bit"
    nbytes = weights.materialize(model)
    output = part(model, anatomy.projection) if anatomy.projection else None
    trunk = build_trunk(model, anatomy, device)
    host = Host(model, anatomy, output, device, settings)
    drafter = _attach(*found, host) if found else None
    del host, output, found
    mx.clear_cache()

    quantization = quantization or anatomy.dtype_name
    info = ModelInfo(
        id=name,
        family=stored.config["model_type"],
        backend=device,
        quantization=quantization,
        head=drafter.stored.name if drafter else None,
        fingerprint=_fingerprint(stored, quantization, drafter, settings),
        depths=drafter.stored.family.depths if drafter else DepthRange(),
        context_length=checkpoint.context_length(stored.config),
        vocab_size=anatomy.vocab_size,
        weight_bytes=nbytes + (drafter.nbytes if drafter else 0),
    )
    head = drafter.head if drafter else None
    eos_tokens = frozenset(tokenizer.eos_token_ids)
    return LoadedModel(info, trunk, head, tokenizer, eos_tokens, stock.generation_config(stored))


def trunk_bits(settings: Settings, device: Backend, anatomy: Anatomy) -> int | None:
    """The bits to which an unquantized trunk is cut, if it is."""
    if anatomy.projection is None:
        return None  # The model multiplies by its embedding's raw weight, which must stay a matrix.
    if settings.quantize == "auto":
        # Stock MLX on a CPU is slower with quantized weights than without.
        return _CPU_TRUNK_BITS if device == "cpu-native" else None
    return None if settings.quantize == "none" else int(settings.quantize)


def head_bits(settings: Settings) -> int | None:
    if settings.quantize == "auto":
        return _HEAD_BITS
    return None if settings.quantize == "none" else int(settings.quantize)


def _find_head(
    trunk: StoredTrunk, model: nn.Module, settings: Settings
) -> tuple[StoredHead, nn.Module] | None:
    if settings.head == "none":
        return None
    try:
        if head := discovery.find_head(trunk, settings.head):
            return head, discovery.build_head(head, model)
    except ModelError as error:
        _give_up_on_head(error, settings)
    else:
        advice = discovery.advice_without_head(trunk.name, trunk.config)
        log.warning("no head, so decoding plainly", advice=advice)
    return None


def _attach(stored: StoredHead, layers: nn.Module, host: Host) -> _Drafter | None:
    if host.backend != "cpu-native":
        # Mixed with the trunk's, another dtype would turn every product into float32.
        weights.cast(layers, host.anatomy.dtype)
    if bits := head_bits(host.settings):
        weights.quantize(layers, bits)
    nbytes = weights.materialize(layers)
    try:
        with discovery.blamed_on(stored.name):
            head, added = stored.family.attach(layers, host)
    except ModelError as error:
        _give_up_on_head(error, host.settings)
        return None
    return _Drafter(stored, head, nbytes + added)


def _give_up_on_head(error: ModelError, settings: Settings) -> None:
    """A head that was asked for must work. One that was merely found may be done without."""
    if settings.head is not None:
        raise error
    log.warning("the head is unusable, so decoding plainly", reason=str(error))


def _fingerprint(
    trunk: StoredTrunk, quantization: str, drafter: _Drafter | None, settings: Settings
) -> str:
    parts = [trunk.fingerprint, quantization]
    if drafter:
        head = checkpoint.fingerprint(drafter.stored.tensors)
        parts += [head, settings.quantize, settings.draft_lm_head]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]
