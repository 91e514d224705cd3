"""Finds a trunk's head: where the user says, in the checkpoint, in the package or on the hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlx.nn as nn

from mtplxd.errors import ModelError
from mtplxd.models import checkpoint, draft_model, hub, trained, weights
from mtplxd.models.checkpoint import Tensors
from mtplxd.models.families import FAMILIES, family_of, name_in_head
from mtplxd.models.family import Config, StoredHead
from mtplxd.models.stored import StoredTrunk

SHIPPED_HEADS = Path(__file__).parent / "heads"

# Trunks whose head is published apart. Any quantization of a trunk takes the same head.
_PACKING = r"(?:-MLX)?(?:-(?:\dbit|bf16|mxfp\d|nvfp4))?"
_KNOWN_PAIRS = (
    (
        rf"(?:mlx|lmstudio)-community/(Qwen3\.5-4B|Qwen3\.5-9B|Qwen3\.[68]-27B){_PACKING}",
        "mlx-community/{}-MTP-4bit",
    ),
    (
        rf"(?:google|mlx-community)/gemma-4-(E2B|E4B|12B|26B-A4B|31B)-it{_PACKING}",
        "google/gemma-4-{}-it-assistant",
    ),
)
# Models with no head, and the smallest of their family, where that is small enough to pay.
# Llama and Gemma are gated at their publishers.
_DRAFT_MODELS = (
    (r"SmolLM2-(?:360M|1\.7B)(-Instruct|)", "HuggingFaceTB/SmolLM2-135M{}"),
    (r"Qwen2\.5(-Coder|)-(?:3|7|14|32|72)B(-Instruct|)", "Qwen/Qwen2.5{}-0.5B{}"),
    (r"Qwen3-(?:4|8|14|32)B(?:-(?:Instruct|Thinking)-2507)?", "Qwen/Qwen3-0.6B"),
    (
        r"(?:Meta-)?Llama-3(?:\.[13])?-(?:8|70)B-Instruct",
        "mlx-community/Llama-3.2-1B-Instruct-8bit",
    ),
    (r"gemma-3-(?:text-)?4b-it(?:-qat)?", "mlx-community/gemma-3-270m-it-8bit"),
    (r"gemma-3-(?:text-)?(?:12|27)b-it(?:-qat)?", "mlx-community/gemma-3-1b-it-8bit"),
)
_PUBLISHERS = "HuggingFaceTB|Qwen|meta-llama|google|(?:mlx|lmstudio)-community"
# What an MTPLX pack may say of its head, for the head to be the one that Qwen defines.
_USUAL_CONTRACT = {
    "base_hidden_variant": "post_norm",
    "hidden_variant": "post_norm",
    "concat_order": "embedding_hidden",
}


def read_trunk(name: str, folder: Path) -> StoredTrunk:
    config = checkpoint.read_config(folder)
    require_trunk(name, config)
    return StoredTrunk(
        name, folder, config, checkpoint.read_headers(checkpoint.trunk_files(folder))
    )


def require_trunk(name: str, config: Config) -> None:
    if _is_head(config):
        raise ModelError(
            f"{name} is a head, not a model. Pass it as --head, and its trunk as --model."
        )


def find_head(trunk: StoredTrunk, named: str | None, *, download: bool = True) -> StoredHead | None:
    """The head that the user named, else the one that can be found."""
    if named is None and (head := _local_head(trunk)):
        return head
    name = named or known_head(trunk.name)
    if name is None:
        return None
    described = hub.local_folder(name) or hub.locate_description(name, download=download)
    if is_draft_model(checkpoint.read_config(described), trunk.config):
        small = read_trunk(name, hub.locate(name, download=download))
        family = draft_model.FAMILY
        return StoredHead(name, family.name, family, small.config, small.tensors, True, small)
    folder = hub.locate_head(
        name, lambda config, tensor: bool(name_in_head(config, tensor)), download=download
    )
    return _read_head(name, folder, trunk)


def is_draft_model(config: Config, trunk: Config) -> bool:
    """Whether `--head` names another model, and not the original with the trunk's head."""

    def shape(config: Config) -> tuple[object, ...]:
        text = config.get("text_config") or config
        return family_of(config), text.get("hidden_size"), text.get("num_hidden_layers")

    holds_its_head = (family := family_of(trunk)) and family.published_inside
    return not _is_head(config) and not (holds_its_head and shape(config) == shape(trunk))


def _is_head(config: Config) -> bool:
    return any(config["model_type"] in each.head_types for each in (*FAMILIES, trained.FAMILY))


def _local_head(trunk: StoredTrunk) -> StoredHead | None:
    """A head that needs no download."""
    if head := _head_beside(trunk.name, trunk.folder, trunk.config):
        return head
    for name, folder, owner in shipped_heads():
        if owner["fingerprint"] == trunk.fingerprint:
            return _read_head(name, folder, trunk)
    return None


def shipped_heads() -> Iterator[tuple[str, Path, Config]]:
    """The name and folder of each head in this package, and its record of its trunk."""
    for path in sorted(SHIPPED_HEADS.glob("*/config.json")):
        yield f"shipped:{path.parent.name}", path.parent, checkpoint.read_json(path)["trunk"]


def known_head(model: str) -> str | None:
    # A folder of the Hugging Face cache spells out its repository.
    if cached := re.search(r"/models--([^/]+?)--([^/]+)/snapshots/", model):
        model = "/".join(cached.groups())
    for pattern, head in _KNOWN_PAIRS:
        if match := re.fullmatch(pattern, model, re.IGNORECASE):
            return head.format(match[1].upper().replace("QWEN", "Qwen"))
    for pattern, small in _DRAFT_MODELS:
        if match := re.fullmatch(f"(?:{_PUBLISHERS})/{pattern}{_PACKING}", model, re.IGNORECASE):
            return small.format(*(part.title() for part in match.groups()))
    return None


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
            "This model has no MTP head. Pass a much smaller model of its family as --head. Or, if "
            "it is a dense attention model, train a head with "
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


@contextmanager
def blamed_on(head: str) -> Iterator[None]:
    """Make a sentence of the reason for which a head is refused."""
    try:
        yield
    except Exception as error:  # A config's values go unchecked into each model's own code.
        cause = f"{type(error).__name__}: {error}"
        damage = f"its config.json or weights are incomplete or damaged ({cause})"
        reason = str(error) if isinstance(error, ModelError) else damage
        raise ModelError(
            f"Cannot use the head in {head}: {reason}. Pass this model's own head as --head, "
            "or --head none."
        ) from error


def _read_head(name: str, folder: Path, trunk: StoredTrunk) -> StoredHead:
    config, family = checkpoint.read_config(folder), family_of(trunk.config)
    kind, layout = config["model_type"], "separate folder"
    with blamed_on(name):
        if kind == trained.MODEL_TYPE:
            trained.check_trunk(config, trunk.fingerprint)
            family, layout = trained.FAMILY, "train-head"
        elif family is None or kind not in (*family.head_types, *family.trunk_types):
            raise ModelError(
                f"it is a {kind}, which cannot draft for a {trunk.config['model_type']} trunk"
            )
    if kind in family.head_types:
        tensors = checkpoint.read_headers(checkpoint.trunk_files(folder))
        return StoredHead(name, layout, family, config, tensors, in_own_folder=True)
    head = _head_beside(name, folder, config)
    with blamed_on(name):
        if head is None:
            raise ModelError("that checkpoint is a trunk with no head in it")
    return head


def _head_beside(name: str, folder: Path, config: Config) -> StoredHead | None:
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
