"""What a checkpoint is and whether it can draft, found without loading or downloading weights."""

from dataclasses import dataclass, field
from fnmatch import fnmatch

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from mtplxd.errors import ModelError
from mtplxd.models import (
    adapters,
    checkpoint,
    discovery,
    draft_model,
    hub,
    kinds,
    loading,
    pairs,
    stock,
    trained,
    weights,
)
from mtplxd.models.anatomy import dissect
from mtplxd.models.backend import current_backend
from mtplxd.models.discovery import read_trunk
from mtplxd.models.families import family_of, name_in_head
from mtplxd.models.family import Config
from mtplxd.models.stored import StoredTrunk
from mtplxd.models.traced import stock_cache_bytes
from mtplxd.schema.model import DepthRange
from mtplxd.settings import Settings

CACHE_TOKENS = 8192


@dataclass
class Report:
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
    left_to_mlx: list[str] = field(default_factory=list)  # by the native CPU kernels


def inspect(name: str, settings: Settings) -> Report:
    """Raises ModelError for a trunk that cannot run. A faulty head is only reported."""
    try:
        folder = hub.locate(name, with_code=settings.trust_remote_code, download=False)
    except hub.NotDownloadedError:
        return _inspect_remote(name, settings)
    trunk = read_trunk(name, folder)
    model = stock.open_model(trunk, trust_remote_code=settings.trust_remote_code)
    stock.require_vocabulary(trunk)
    report = _start(name, trunk.config, list(trunk.tensors), downloaded=True)
    _check_head(report, trunk, model, settings)
    anatomy = dissect(model)
    if weights.describe_quantization(trunk.config) is None:
        report.quantization = f"none ({anatomy.dtype_name})"
        if bits := loading.trunk_bits(settings, current_backend(), anatomy):
            report.quantization += f", {bits}-bit at load"
            weights.quantize_trunk(model, bits)
    report.weight_bytes += weights.nbytes(model)
    cache = make_prompt_cache(model)
    model(mx.zeros((1, 2), mx.int32), cache=cache)
    narrow = bool(settings.kv_bits) and adapters.has_adapter(model)
    report.cache_bytes = stock_cache_bytes(cache, CACHE_TOKENS, narrow=narrow)
    report.left_to_mlx = adapters.left_to_mlx(model) if current_backend().native else []
    return report


def _check_head(report: Report, trunk: StoredTrunk, model: nn.Module, settings: Settings) -> None:
    if settings.head == "none":
        return _note_no_head(report, trunk.config, settings)
    try:
        if (head := discovery.find_head(trunk, settings.head, download=False)) is None:
            return _note_no_head(report, trunk.config, settings)
        report.head, report.head_layout = head.name, head.layout
        layers = discovery.build_head(
            head, trunk, model, trust_remote_code=settings.trust_remote_code
        )
    except hub.NotDownloadedError:
        names = pairs.names_of(trunk.name, trunk.folder, trunk.config)
        return _note_absent_head(report, trunk.config, names, settings)
    except ModelError as error:
        report.head_status, report.next_step = "unusable", str(error)
        return None
    if bits := loading.head_bits(settings, head):
        weights.quantize(layers, bits)
    report.weight_bytes += weights.nbytes(layers)
    return _note_head(report, head.name, discovery.depths_of(head, trunk), "usable", settings)


def _inspect_remote(name: str, settings: Settings) -> Report:
    folder = hub.locate_description(name)
    config = checkpoint.read_config(folder)
    discovery.require_trunk(name, config)
    if config.get("model_file") is None:
        stock.model_classes(name, config)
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
        _note_absent_head(report, config, names, settings)
    return report


def _note_absent_head(report: Report, trunk: Config, names: list[str], settings: Settings) -> None:
    """A head that is named or known, when it or its trunk is yet to be downloaded."""
    known = pairs.known_heads(*names)
    if settings.head == "none" or not (settings.head or known):
        return _note_no_head(report, trunk, settings)
    name = settings.head or known[0].head
    # Until its config is at hand, a head that is unheard of is taken for the usual kind.
    usual = known[0].family if not settings.head else family_of(trunk) or draft_model.FAMILY
    names, report.head = [*names, pairs.base_name(name)], name
    try:
        folder = hub.locate_description(name, download=bool(settings.head))
    except ModelError:
        return _note_head(report, name, usual.depths_for({}, names), "unchecked", settings)
    try:
        config = checkpoint.read_config(folder)
        family = kinds.family_of_head(name, config, trunk)
    except ModelError as error:
        report.head_status, report.next_step = "unusable", str(error)
        return None
    report.head_layout = None if family.trunk_types else family.name
    return _note_head(report, name, family.depths_for(config, names), "unchecked", settings)


def _start(name: str, config: Config, tensors: list[str], *, downloaded: bool) -> Report:
    family, kind = family_of(config), config["model_type"]
    return Report(
        model=name,
        family=f"{kind} ({family.name})" if family else kind,
        layout=_layout(config, tensors),
        quantization=weights.describe_quantization(config) or "none",
        context_length=checkpoint.context_length(config),
        downloaded=downloaded,
    )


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
    report.next_step = discovery.advice_without_head(report.model, config)
