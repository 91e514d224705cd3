"""Finds the head that a whole checkpoint holds, in a sidecar or in the trunk's shards."""

from pathlib import Path

from mtplxd.errors import ModelError
from mtplxd.models import checkpoint
from mtplxd.models.checkpoint import Tensors
from mtplxd.models.families import family_of, name_in_head
from mtplxd.models.family import Config, StoredHead, blamed_on

# What an MTPLX pack may say of its head, for the head to be the one that Qwen defines.
_USUAL_CONTRACT = {
    "base_hidden_variant": "post_norm",
    "hidden_variant": "post_norm",
    "concat_order": "embedding_hidden",
}


def find(name: str, folder: Path, config: Config) -> StoredHead | None:
    """The head of a whole checkpoint, of which only the head's shards need be there."""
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
            return StoredHead(name, sidecar, family, config, tensors, in_own_folder=False)
    index = checkpoint.read_index(folder)
    shards = {file for key, file in index.items() if name_in_head(config, key)}
    checkpoint.require_files(
        folder, shards | (set(sidecars[:1]) if _names_sidecar(config) else set())
    )
    # An index may leave the head out, so look into every shard that is at hand.
    tensors = of_head(
        sorted({*(folder / file for file in shards), *folder.glob("model*.safetensors")})
    )
    if not tensors:
        return None
    return StoredHead(name, "the trunk's shards", family, config, tensors, in_own_folder=False)


def _names_sidecar(config: Config) -> bool:
    return len(checkpoint.sidecar_names(config)) > len(checkpoint.SIDECARS)


def _check_contract(name: str, folder: Path) -> None:
    runtime = checkpoint.read_json(folder / "mtplx_runtime.json")
    with blamed_on(name):
        contract = dict(runtime.get("mtp_contract") or {})
        for key, usual in _USUAL_CONTRACT.items():
            if contract.get(key, usual) != usual:
                raise ModelError(
                    f"its mtplx_runtime.json asks for {key} {contract[key]!r}, "
                    f"and only {usual!r} is supported"
                )
