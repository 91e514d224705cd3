"""Drafters that third parties publish for a trunk, and that read its inner states."""

import re

from mtplxd.errors import ModelError
from mtplxd.models.family import Config, Family
from mtplxd.models.published.dflash import DFLASH
from mtplxd.models.published.dflash2 import DFLASH2
from mtplxd.models.published.dspark import DSPARK
from mtplxd.models.published.eagle3 import EAGLE3

__all__ = ["DFLASH", "DFLASH2", "DSPARK", "EAGLE3", "family_of", "is_drafter"]

_NAMES = re.compile(r"(dflash|dspark).*draft|dspark(model)?$|eagle3|speculator", re.IGNORECASE)


def is_drafter(config: Config) -> bool:
    """Whether it is a drafter of this kind, implemented or not. Most pose as a Qwen3 or a Llama."""
    # A whole model may describe a drafter that comes with it, so other keys prove nothing.
    marked = "speculators_model_type" in config or "num_target_layers" in config
    return marked or _is_original_eagle3(config) or bool(_NAMES.search(_architecture(config)))


def family_of(config: Config) -> Family:
    """Raises ModelError, with the name of the variant, for one that is not implemented."""
    architecture, speculator = _architecture(config), config.get("speculators_model_type")
    for family in (EAGLE3,) if speculator else (DFLASH, DFLASH2, DSPARK):
        if (speculator or architecture) in family.head_types:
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
