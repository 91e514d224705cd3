"""What a checkpoint is and whether it can draft, found without loading or downloading weights."""

from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from mtplxd import cpu
from mtplxd.checkpoints import checkpoint, hub
from mtplxd.checkpoints.checkpoint import Checkpoint, name_in_head
from mtplxd.checkpoints.config import Config, context_length, read_config, read_json
from mtplxd.checkpoints.pooling import ROUTES, PoolingConfig, read_pooling
from mtplxd.drafters import discovery, draft_model, pairs, registry
from mtplxd.drafters.discovery import read_checkpoint
from mtplxd.drafters.mtp import trained
from mtplxd.drafters.registry import family_of
from mtplxd.engine.kv import memory
from mtplxd.errors import ModelError, MtplxError
from mtplxd.loader import loading, pooling
from mtplxd.models import mlx_lm_loader, weights
from mtplxd.models.backend import current_backend, default_model
from mtplxd.models.caches.mlx_lm import mlx_lm_cache_bytes
from mtplxd.models.language_model import why_unpackable
from mtplxd.models.parts import find_parts
from mtplxd.models.reading.config import complete, for_context
from mtplxd.models.reading.refusals import require_implemented
from mtplxd.paths import read_user_text
from mtplxd.schema.model import DepthRange, Task
from mtplxd.settings import Settings
from mtplxd.vision.families import why_no_vision

CACHE_TOKENS = 8192


@dataclass
class Report:
    """What `mtplxd inspect` says of a model."""

    model: str
    family: str
    layout: str
    quantization: str
    context_length: int
    downloaded: bool
    # In memory with these settings; for a model that is not downloaded, on disk.
    weight_bytes: int = 0
    cache_bytes: int | None = None  # For CACHE_TOKENS tokens.
    head: str | None = None
    head_layout: str | None = None
    # usable, unchecked (not downloaded), unusable, stripped, missing, or off.
    head_status: str = "missing"
    depths: DepthRange = field(default_factory=DepthRange)
    next_step: str = ""
    shares_passes: bool | None = None  # None until it is downloaded
    no_shared_passes: str | None = None  # the reason
    left_to_mlx: list[str] = field(default_factory=list)  # by the native CPU kernels

    @property
    def passes(self) -> str:
        if self.shares_passes is None:
            return "known once it is downloaded"
        if self.shares_passes:
            return "requests share passes"
        return f"each request has passes of its own, since {self.no_shared_passes}"


def inspect(name: str, settings: Settings) -> Report:
    """Raises ModelError for a target that cannot run. A faulty head is only reported."""
    try:
        folder = hub.locate(name, with_code=settings.trust_remote_code, download=False)
    except hub.NotDownloadedError:
        return _inspect_remote(name, settings)
    if own := read_pooling(name, folder):
        target, model = pooling.open_model(name, folder, own)
        mlx_lm_loader.require_vocabulary(target)
        report = _of_pooler(name, target.config, own, downloaded=True)
        if report.quantization == "none" and (bits := pooling.pooling_bits(settings, model)):
            report.quantization += f", {bits}-bit at load"
            weights.quantize_model(model, bits)
        report.weight_bytes = weights.nbytes(model)
        return report
    target = read_checkpoint(name, folder, settings.context_length)
    model = mlx_lm_loader.open_model(target, trust_remote_code=settings.trust_remote_code)
    mlx_lm_loader.require_vocabulary(target)
    report = _start(name, target.config, list(target.tensors), downloaded=True)
    _check_head(report, target, model, settings)
    parts = find_parts(model)
    if weights.describe_quantization(target.config) is None:
        report.quantization = f"none ({parts.dtype_name})"
        if bits := loading.target_bits(settings, current_backend(), parts):
            report.quantization += f", {bits}-bit at load"
            weights.quantize_model(model, bits)
    report.weight_bytes += weights.nbytes(model)
    cache = make_prompt_cache(model)
    model(mx.zeros((1, 2), mx.int32), cache=cache)
    left = [f"{packing} matrices" for packing in cpu.unsupported_matrices(model)]
    channel_bytes: float | None = (
        _native_channel_bytes(model, cache) if current_backend().native else None
    )
    report.no_shared_passes = why_unpackable(model, parts)
    report.shares_passes = report.no_shared_passes is None
    if settings.kv_bits and report.shares_passes:
        channel_bytes = 17 / 16  # with the scales
    report.cache_bytes = mlx_lm_cache_bytes(cache, CACHE_TOKENS, channel_bytes=channel_bytes)
    if current_backend().native:
        report.left_to_mlx = left if report.shares_passes else [*left, "attention layers"]
    return report


def inspect_downloaded(settings: Settings) -> Report:
    """Raises ModelError, too, for a model that is yet to be downloaded."""
    name = settings.model or default_model()
    hub.locate(name, with_code=settings.trust_remote_code, download=False)
    memory.forget_random_keys()
    with hub.offline():
        return inspect(name, settings)


def estimate_context(settings: Settings) -> int:
    """A context that there will be memory for, before loading. Raises as `inspect_downloaded`."""
    try:
        report = inspect_downloaded(settings)
    finally:
        mx.clear_streams()  # This thread is no engine's.
    capacity = current_backend().capacity()
    free = memory.left_for_caches(memory.usable(capacity) - report.weight_bytes, capacity)
    # The other half is for what only a loaded model shows: its drafter's cache, and its passes.
    fitting = free // 2 * CACHE_TOKENS // (report.cache_bytes or 1)
    return min(report.context_length, settings.context_length or fitting, fitting)


def task_of(settings: Settings) -> Task:
    """What a model that is downloaded, and not loaded, would do."""
    name = settings.model or default_model()
    with suppress(ModelError):
        if own := read_pooling(name, hub.locate_description(name, download=False)):
            return own.task
    return "generate"


def template_source(settings: Settings) -> str:
    """The text of a downloaded model's chat templates, which is empty if it has none."""
    with suppress(MtplxError, OSError):
        folder = hub.locate_description(settings.model or default_model(), download=False)
        if (file := settings.chat_template or folder / "chat_template.jinja").exists():
            return read_user_text(file)
        files = (folder / "tokenizer_config.json", folder / "chat_template.json")
        return "".join(str(read_json(file).get("chat_template") or "") for file in files)
    return ""


def has_vision(settings: Settings) -> bool:
    """Whether a model that is downloaded, and not loaded, would take images."""
    with suppress(ModelError), hub.offline():
        return why_no_vision(loading.find_checkpoint(settings)) is None
    return False


def _native_channel_bytes(model: nn.Module, cache: list[Any]) -> int:
    """The native kernels cache float32, or beside quantized weights in fused blocks float16."""
    is_quantized = any("scales" in each for each in model.modules())
    has_windows = any(hasattr(each, "max_size") for each in cache)
    has_windows |= any(hasattr(each, "window") for each in model.layers)
    return 2 if is_quantized and not has_windows and cpu.may_fuse(model.layers) else 4


def _check_head(report: Report, target: Checkpoint, model: nn.Module, settings: Settings) -> None:
    if settings.head == "none":
        return _note_no_head(report, target.config, settings)
    try:
        if (head := discovery.find_drafter(target, settings.head, download=False)) is None:
            return _note_no_head(report, target.config, settings)
        report.head, report.head_layout = head.name, head.layout
        layers = discovery.build_drafter(
            head, target, model, trust_remote_code=settings.trust_remote_code
        )
    except hub.NotDownloadedError:
        names = pairs.names_of(target.name, target.folder, target.config)
        return _note_absent_head(
            report, target.config, names, discovery.candidates(target), settings
        )
    except ModelError as error:
        report.head_status, report.next_step = "unusable", str(error)
        return None
    if bits := loading.drafter_bits(settings, head):
        weights.quantize(layers, bits)
    report.weight_bytes += weights.nbytes(layers)
    return _note_head(report, head.name, discovery.depths_of(head, target), "usable", settings)


def _inspect_remote(name: str, settings: Settings) -> Report:
    folder = hub.locate_description(name)
    stored = read_config(folder)
    if own := read_pooling(name, folder):
        report = _of_pooler(name, stored, own, downloaded=False)
        sizes = hub.remote_weights(name)
        report.weight_bytes = sum(sizes[f] for f in sizes if fnmatch(f, "model*.safetensors"))
        return report
    discovery.require_model(name, stored)
    config = for_context(complete(name, stored), settings.context_length)
    require_implemented(name, config)
    sidecars, family = checkpoint.sidecar_names(config), family_of(config)
    sizes = hub.remote_weights(name)
    files = [file for file in sizes if fnmatch(file, "model*.safetensors") or file in sidecars]
    if not files:
        raise ModelError(f"{name} has no model*.safetensors. Other weight formats cannot be read.")
    tensors = list(checkpoint.read_index(folder))
    if family and not tensors:
        tensors = [tensor for file in files for tensor in hub.remote_tensors(name, file)]
    report = _start(name, config, tensors, downloaded=False)
    report.weight_bytes = sum(sizes[file] for file in files)

    names = pairs.names_of(name, folder, config)
    inside = any(name_in_head(config, tensor) for tensor in tensors) or set(files) & set(sidecars)
    shipped = [
        each for each, _, owner in discovery.shipped_heads() if owner["id"].lower() == name.lower()
    ]
    if settings.head is None and family and inside:
        _note_head(report, name, family.depths_for(config, names), "unchecked", settings)
    elif settings.head is None and shipped:
        _note_head(report, shipped[0], trained.FAMILY.depths, "unchecked", settings)
    else:
        _note_absent_head(report, config, names, pairs.drafters_for(names, config, sizes), settings)
    return report


def _note_absent_head(
    report: Report, target: Config, names: list[str], known: list[pairs.Pair], settings: Settings
) -> None:
    """A head that is named or known, when it or its target is yet to be downloaded."""
    if settings.head == "none" or not (settings.head or known):
        return _note_no_head(report, target, settings)
    name = settings.head or known[0].drafter
    # Until its config is at hand, a head that is unheard of is taken for the usual kind.
    usual = known[0].family if not settings.head else family_of(target) or draft_model.FAMILY
    names, report.head = [*names, pairs.base_name(name)], name
    try:
        folder = hub.locate_description(name, download=bool(settings.head))
    except ModelError:
        return _note_head(report, name, usual.depths_for({}, names), "unchecked", settings)
    try:
        config = read_config(folder)
        family = registry.drafter_family(name, config, target)
    except ModelError as error:
        report.head_status, report.next_step = "unusable", str(error)
        return None
    report.head_layout = None if family.target_types else family.name
    return _note_head(report, name, family.depths_for(config, names), "unchecked", settings)


def _start(name: str, config: Config, tensors: list[str], *, downloaded: bool) -> Report:
    family, kind = family_of(config), config["model_type"]
    return Report(
        model=name,
        family=f"{kind} ({family.name})" if family else kind,
        layout=_layout(config, tensors),
        quantization=weights.describe_quantization(config) or "none",
        context_length=context_length(config),
        downloaded=downloaded,
    )


def _of_pooler(name: str, config: Config, own: PoolingConfig, *, downloaded: bool) -> Report:
    report = _start(name, config, [], downloaded=downloaded)
    report.family, report.context_length = f"{config['model_type']} ({own.task})", own.max_tokens
    report.head_status, report.shares_passes = "off", True
    report.next_step = f"It writes no text. Name it in requests to {ROUTES[own.task]}."
    return report


def _layout(config: Config, tensors: list[str]) -> str:
    if any(key.startswith(("mtplx_", "mlx_lm_extra_tensors")) for key in config):
        return "MTPLX pack"
    # Converting renames these. A plain model at full precision is the same in both layouts.
    renamed = any(name.startswith("language_model.") or ".switch_mlp." in name for name in tensors)
    return "mlx-lm conversion" if renamed or "quantization" in config else "Hugging Face original"


def _note_head(
    report: Report, name: str, depths: DepthRange, status: str, settings: Settings
) -> None:
    report.head, report.head_status, report.depths = name, status, depths
    flag = f" --head {settings.head}" if settings.head else ""
    report.next_step = f"Run `mtplxd serve --model {report.model}{flag}`."
    if status == "unchecked":
        report.next_step += " It downloads what is missing, and checks the head then."


def _note_no_head(report: Report, config: Config, settings: Settings) -> None:
    family = family_of(config)
    if settings.head == "none":
        report.head_status, report.next_step = "off", "Set head to auto to look for a head."
        return
    report.head_status = "stripped" if family and family.published_inside else "missing"
    report.next_step = discovery.advice_without_drafter(report.model, config)
