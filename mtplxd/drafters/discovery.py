"""Finds a target's drafter: named by the user, in its checkpoint, shipped, or on the hub."""

from collections.abc import Iterator
from pathlib import Path

import mlx.nn as nn

from mtplxd.checkpoints import checkpoint, hub
from mtplxd.checkpoints.checkpoint import Checkpoint, Tensors, name_in_head
from mtplxd.checkpoints.config import Config, read_config, read_json
from mtplxd.drafters import draft_model, pairs, registry
from mtplxd.drafters.family import DrafterCheckpoint, Family, blamed_on
from mtplxd.drafters.mtp import trained
from mtplxd.drafters.registry import family_of
from mtplxd.errors import ModelError
from mtplxd.models import weights
from mtplxd.models.reading.config import complete, for_context
from mtplxd.models.reading.repairs import replace_ropes
from mtplxd.schema.model import DepthRange

SHIPPED_HEADS = Path(__file__).parent / "heads"


def read_checkpoint(name: str, folder: Path, context_length: int | None = None) -> Checkpoint:
    config = read_config(folder)
    require_model(name, config)
    tensors = checkpoint.read_headers(checkpoint.shard_files(folder))
    return Checkpoint(name, folder, for_context(complete(name, config), context_length), tensors)


def require_model(name: str, config: Config) -> None:
    if registry.is_drafter_config(config):
        raise ModelError(
            f"{name} is a head, not a model. Pass it as --head, and its target as --model."
        )


def find_drafter(
    target: Checkpoint, named: str | None, *, download: bool = True
) -> DrafterCheckpoint | None:
    """The drafter that the user named, else the one that can be found."""
    if named is not None:
        return _fetch(named, target, download)
    if drafter := _in_checkpoint(target.name, target.folder, target.config):
        return drafter
    for name, folder, owner in shipped_heads():
        if owner["fingerprint"] == target.fingerprint:
            return _in_own_folder(name, folder, trained.FAMILY, target)
    return _known_drafter(target, download)


def shipped_heads() -> Iterator[tuple[str, Path, Config]]:
    """The name and folder of each head in this package, and its record of its target."""
    for path in sorted(SHIPPED_HEADS.glob("*/config.json")):
        yield f"shipped:{path.parent.name}", path.parent, read_json(path)["trunk"]


def candidates(target: Checkpoint) -> list[pairs.Pair]:
    """The separate drafters that suit a target, best first."""
    names = pairs.names_of(target.name, target.folder, target.config)
    sizes = {name: tensor.nbytes for name, tensor in target.tensors.items()}
    return pairs.drafters_for(names, target.config, sizes)


def _known_drafter(target: Checkpoint, download: bool) -> DrafterCheckpoint | None:
    """The best known drafter that is downloaded already, else the best that can be."""
    known = candidates(target)
    failures: dict[str, ModelError] = {}
    for downloading in (False, True) if download else (False,):
        for name, _ in known:
            try:
                return _fetch(name, target, downloading)
            except ModelError as error:
                failures[name] = error
    if not failures:
        return None
    # While one has not been tried, that is what a caller needs to hear.
    raise max(failures.values(), key=lambda error: isinstance(error, hub.NotDownloadedError))


def _fetch(name: str, target: Checkpoint, download: bool) -> DrafterCheckpoint:
    """A drafter by name. Its config is checked before its weights are downloaded."""
    described = hub.locate_description(name, download=download)
    config = read_config(described)
    family = registry.drafter_family(name, config, target.config)
    if family is draft_model.FAMILY:
        small = read_checkpoint(name, hub.locate(name, download=download))
        return DrafterCheckpoint(name, family.name, family, small.config, small.tensors, small)
    is_apart = registry.is_drafter_config(config)
    folder = hub.locate_drafter(
        name, lambda own, tensor: is_apart or bool(name_in_head(own, tensor)), download=download
    )
    if is_apart:
        return _in_own_folder(name, folder, family, target)
    drafter = _in_checkpoint(name, folder, config)
    with blamed_on(name):
        if drafter is None:
            raise ModelError("that checkpoint is a target with no head in it")
    return drafter


def _in_own_folder(
    name: str, folder: Path, family: Family, target: Checkpoint
) -> DrafterCheckpoint:
    config = read_config(folder)
    if family is trained.FAMILY:
        with blamed_on(name):
            trained.check_target(config, target.fingerprint)
    layout = "separate folder" if family.target_types else family.name
    tensors = checkpoint.read_headers(checkpoint.shard_files(folder))
    return DrafterCheckpoint(name, layout, family, config, tensors)


def depths_of(drafter: DrafterCheckpoint, target: Checkpoint) -> DepthRange:
    folder = next(iter(drafter.tensors.values())).file.parent
    names = pairs.names_of(target.name, target.folder, target.config)
    names += pairs.names_of(drafter.name, folder, drafter.config)
    return drafter.family.depths_for(drafter.config, names)


def build_drafter(
    drafter: DrafterCheckpoint,
    target: Checkpoint,
    model: nn.Module,
    *,
    trust_remote_code: bool = False,
) -> nn.Module:
    """A drafter's layers, checked against the target. Of its weights only the norms are read."""
    if drafter.model:
        with blamed_on(drafter.name):
            return draft_model.open_checked(
                drafter.model, target, model, trust_remote_code=trust_remote_code
            )
    assert drafter.family.build
    stored = weights.read(drafter.tensors)
    stored = {name_in_head(drafter.config, k) or k: v for k, v in stored.items()}
    with blamed_on(drafter.name):
        layers = drafter.family.build(model, drafter.config, stored)
        if drafter.family.published_inside:  # Its layer is one of the target's kind.
            replace_ropes(layers, target.name, target.config)
    return layers


def advice_without_drafter(name: str, config: Config) -> str:
    """Why a target has no drafter, and how to get one."""
    family = family_of(config)
    if family is None:
        return (
            "This model has no MTP head, and the general drafter would not pay beside it here. "
            "Pass as --head a DFlash, DSpark or EAGLE-3 drafter made for it, or any much smaller "
            "model. Or, if it is a dense attention model, train a head with "
            f"`mtplxd train-head --model {name} --out DIR`, then pass --head DIR."
        )
    if not family.published_inside:
        return (
            f"{family.name}'s head is published apart. Pass --head with the assistant of the "
            "same size, such as google/gemma-4-E4B-it-assistant."
        )
    other = ", or its -MTP- conversion" if family.drafter_types else ""
    return (
        f"The MTP head was stripped from this {family.name} checkpoint, as mlx-lm's conversion "
        f"does. Pass --head with the original Hugging Face repository{other}; only the head's "
        "shards are downloaded."
    )


# What an MTPLX pack may say of its head, for the head to be the one that Qwen defines.
_USUAL_CONTRACT = {
    "base_hidden_variant": "post_norm",
    "hidden_variant": "post_norm",
    "concat_order": "embedding_hidden",
}


def _in_checkpoint(name: str, folder: Path, config: Config) -> DrafterCheckpoint | None:
    """The MTP head of a whole checkpoint, of which only the head's shards need be there."""
    family = family_of(config)
    if family is None:
        return None

    def of_head(files: list[Path]) -> Tensors:
        tensors = checkpoint.read_headers(files)
        return {key: tensor for key, tensor in tensors.items() if name_in_head(config, key)}

    sidecars = checkpoint.sidecar_names(config)
    for sidecar in sidecars:
        if (folder / sidecar).is_file() and (tensors := of_head([folder / sidecar])):
            _check_contract(name, folder)
            return DrafterCheckpoint(name, sidecar, family, config, tensors)
    index = checkpoint.read_index(folder)
    shards = {file for key, file in index.items() if name_in_head(config, key)}
    named_in_config = sidecars[: -len(checkpoint.SIDECARS)]
    checkpoint.require_files(folder, {*shards, *named_in_config})
    # An index may leave the head out, so look into every shard that is at hand.
    tensors = of_head(
        sorted({*(folder / file for file in shards), *folder.glob("model*.safetensors")})
    )
    if not tensors:
        return None
    return DrafterCheckpoint(name, "the target's shards", family, config, tensors)


def _check_contract(name: str, folder: Path) -> None:
    runtime = read_json(folder / "mtplx_runtime.json")
    with blamed_on(name):
        contract = dict(runtime.get("mtp_contract") or {})
        for key, usual in _USUAL_CONTRACT.items():
            if contract.get(key, usual) != usual:
                raise ModelError(
                    f"its mtplx_runtime.json asks for {key} {contract[key]!r}, "
                    f"and only {usual!r} is supported"
                )
