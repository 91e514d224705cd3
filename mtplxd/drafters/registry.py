"""The families of drafters, and which one a checkpoint belongs to."""

import re

from mtplxd.checkpoints.config import Config, text_config
from mtplxd.drafters import draft_model
from mtplxd.drafters.dflash.dflash import DFLASH
from mtplxd.drafters.dflash.dflash2 import DFLASH2
from mtplxd.drafters.dflash.dspark import DSPARK
from mtplxd.drafters.eagle3 import EAGLE3
from mtplxd.drafters.family import Family, blamed_on
from mtplxd.drafters.mtp import gemma4, nextn, qwen, trained
from mtplxd.errors import ModelError

# The MTP heads that come from a model's publisher. A new one is a file in `mtp/` and a line here.
FAMILIES = (qwen.QWEN3_5, qwen.QWEN3_NEXT, gemma4.GEMMA4, nextn.GLM4_MOE, nextn.DEEPSEEK_V3)
_NAMES = re.compile(r"(dflash|dspark).*draft|dspark(model)?$|eagle3|speculator", re.IGNORECASE)


def family_of(target: Config) -> Family | None:
    """The family of a model's own MTP head, if it has one."""
    return next((each for each in FAMILIES if target["model_type"] in each.target_types), None)


def is_drafter_config(config: Config) -> bool:
    kind, families = config["model_type"], (*FAMILIES, trained.FAMILY)
    return _is_third_party(config) or any(kind in each.drafter_types for each in families)


def drafter_family(name: str, config: Config, target: Config) -> Family:
    """What a checkpoint is to this target. Raises ModelError if their configs do not fit."""
    kind, family = config["model_type"], family_of(target)
    with blamed_on(name):
        if _is_third_party(config):
            family = _third_party_family(config)
        elif kind == trained.MODEL_TYPE:
            family = trained.FAMILY
        elif _is_draft_model(config, target):
            family = draft_model.FAMILY
        elif family is None or kind not in (*family.drafter_types, *family.target_types):
            raise ModelError(
                f"it is a {kind}, which cannot draft for a {target['model_type']} target"
            )
        family.check(config, target)
    return family


def _is_draft_model(config: Config, target: Config) -> bool:
    """Whether `--head` names another model, and not the original with the target's head."""

    def shape(config: Config) -> tuple[object, ...]:
        text = text_config(config)
        return family_of(config), text.get("hidden_size"), text.get("num_hidden_layers")

    holds_its_head = (family := family_of(target)) and family.published_inside
    return not is_drafter_config(config) and not (holds_its_head and shape(config) == shape(target))


def _is_third_party(config: Config) -> bool:
    """Whether a config is an EAGLE's or a block drafter's. Most pose as a Qwen3 or a Llama."""
    # A whole model may describe a drafter that comes with it, so other keys prove nothing.
    marked = "speculators_model_type" in config or "num_target_layers" in config
    return marked or _is_original_eagle3(config) or bool(_NAMES.search(_architecture(config)))


def _third_party_family(config: Config) -> Family:
    """Raises ModelError, with the name of the variant, for one that is not implemented."""
    architecture, speculator = _architecture(config), config.get("speculators_model_type")
    for family in (EAGLE3,) if speculator else (DFLASH, DFLASH2, DSPARK):
        if (speculator or architecture) in family.drafter_types:
            return family
    if speculator:
        raise ModelError(f"{speculator} drafters in the speculators layout are not implemented")
    if _is_original_eagle3(config):
        raise ModelError(
            f"it is an EAGLE-3 in its authors' layout ({architecture}, with midlayer.* tensors), "
            "and only the speculators layout is implemented"
        )
    raise ModelError(f"drafters of the architecture {architecture} are not implemented")


def _is_original_eagle3(config: Config) -> bool:
    return "draft_vocab_size" in config and config.get("num_hidden_layers") == 1


def _architecture(config: Config) -> str:
    names = config.get("architectures")
    return str(names[0] if isinstance(names, list) and names else config["model_type"])
