"""Finds a trunk's head: where the user says, in the checkpoint, in the package or on the hub."""

from collections.abc import Iterator
from pathlib import Path

import mlx.nn as nn

from mtplxd.errors import ModelError
from mtplxd.models import bundled, checkpoint, draft_model, hub, kinds, pairs, trained, weights
from mtplxd.models.families import family_of, name_in_head
from mtplxd.models.family import Config, Family, StoredHead, blamed_on
from mtplxd.models.stored import StoredTrunk
from mtplxd.schema.model import DepthRange

SHIPPED_HEADS = Path(__file__).parent / "heads"


def read_trunk(name: str, folder: Path) -> StoredTrunk:
    config = checkpoint.read_config(folder)
    require_trunk(name, config)
    return StoredTrunk(
        name, folder, config, checkpoint.read_headers(checkpoint.trunk_files(folder))
    )


def require_trunk(name: str, config: Config) -> None:
    if kinds.is_head(config):
        raise ModelError(
            f"{name} is a head, not a model. Pass it as --head, and its trunk as --model."
        )


def find_head(trunk: StoredTrunk, named: str | None, *, download: bool = True) -> StoredHead | None:
    """The head that the user named, else the one that can be found."""
    if named is not None:
        return _fetch_head(named, trunk, download)
    return _local_head(trunk) or _known_head(trunk, download)


def _local_head(trunk: StoredTrunk) -> StoredHead | None:
    """A head that needs no download."""
    if head := bundled.find(trunk.name, trunk.folder, trunk.config):
        return head
    for name, folder, owner in shipped_heads():
        if owner["fingerprint"] == trunk.fingerprint:
            return _in_own_folder(name, folder, trained.FAMILY, trunk)
    return None


def shipped_heads() -> Iterator[tuple[str, Path, Config]]:
    """The name and folder of each head in this package, and its record of its trunk."""
    for path in sorted(SHIPPED_HEADS.glob("*/config.json")):
        yield f"shipped:{path.parent.name}", path.parent, checkpoint.read_json(path)["trunk"]


def _known_head(trunk: StoredTrunk, download: bool) -> StoredHead | None:
    """The best that is here already, else the best that can be had."""
    known = pairs.known_heads(*pairs.names_of(trunk.name, trunk.folder, trunk.config))
    failures: dict[str, ModelError] = {}
    for downloading in (False, True) if download else (False,):
        for name, _ in known:
            try:
                return _fetch_head(name, trunk, downloading)
            except ModelError as error:
                failures[name] = error
    if not failures:
        return None
    # While one has not been tried, that is what a caller needs to hear.
    raise max(failures.values(), key=lambda error: isinstance(error, hub.NotDownloadedError))


def _fetch_head(name: str, trunk: StoredTrunk, download: bool) -> StoredHead:
    """Its config is checked before its weights are downloaded."""
    described = hub.locate_description(name, download=download)
    config = checkpoint.read_config(described)
    family = kinds.family_of_head(name, config, trunk.config)
    if family is draft_model.FAMILY:
        small = read_trunk(name, hub.locate(name, download=download))
        return StoredHead(name, family.name, family, small.config, small.tensors, True, small)
    folder = hub.locate_head(
        name,
        lambda config, tensor: kinds.is_head(config) or bool(name_in_head(config, tensor)),
        download=download,
    )
    if kinds.is_head(config):
        return _in_own_folder(name, folder, family, trunk)
    head = bundled.find(name, folder, config)
    with blamed_on(name):
        if head is None:
            raise ModelError("that checkpoint is a trunk with no head in it")
    return head


def _in_own_folder(name: str, folder: Path, family: Family, trunk: StoredTrunk) -> StoredHead:
    config = checkpoint.read_config(folder)
    if family is trained.FAMILY:
        with blamed_on(name):
            trained.check_trunk(config, trunk.fingerprint)
    layout = "separate folder" if family.trunk_types else family.name
    tensors = checkpoint.read_headers(checkpoint.trunk_files(folder))
    return StoredHead(name, layout, family, config, tensors, in_own_folder=True)


def depths_of(head: StoredHead, trunk: StoredTrunk) -> DepthRange:
    folder = next(iter(head.tensors.values())).file.parent
    names = pairs.names_of(trunk.name, trunk.folder, trunk.config)
    return head.family.depths_for(
        head.config, names + pairs.names_of(head.name, folder, head.config)
    )


def build_head(
    head: StoredHead, trunk: StoredTrunk, model: nn.Module, *, trust_remote_code: bool = False
) -> nn.Module:
    """A head's layers, checked against the trunk. Of its weights only the norms are read."""
    if head.model:
        with blamed_on(head.name):
            return draft_model.open_checked(
                head.model, trunk, model, trust_remote_code=trust_remote_code
            )
    assert head.family.build
    stored = weights.read(head.tensors)
    if not head.in_own_folder:
        stored = {head.family.name_in_head(head.config, k) or k: v for k, v in stored.items()}
    with blamed_on(head.name):
        return head.family.build(model, head.config, stored)


def advice_without_head(name: str, config: Config) -> str:
    """Why a trunk has no head, and how to get one."""
    family = family_of(config)
    if family is None:
        return (
            "This model has no MTP head. Pass as --head a DFlash, DSpark or EAGLE-3 drafter made "
            "for it, or a much smaller model of its family. Or, if it is a dense attention model, "
            "train a head with "
            f"`mtplxd train-head --model {name} --out DIR`, then pass --head DIR."
        )
    if not family.published_inside:
        return (
            f"{family.name}'s head is published apart. Pass --head with the assistant of the "
            "same size, such as google/gemma-4-E4B-it-assistant."
        )
    other = ", or its -MTP- conversion" if family.head_types else ""
    return (
        f"The MTP head was stripped from this {family.name} checkpoint, as mlx-lm's conversion "
        f"does. Pass --head with the original Hugging Face repository{other}; only the head's "
        "shards are downloaded."
    )
