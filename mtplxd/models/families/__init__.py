"""The families whose publishers ship a head. A new one is a file here and a line below."""

from mtplxd.models.families import gemma4, nextn, qwen
from mtplxd.models.family import Config, Family

FAMILIES = (
    qwen.QWEN3_5,
    qwen.QWEN3_NEXT,
    gemma4.GEMMA4,
    nextn.GLM4_MOE,
    nextn.DEEPSEEK_V3,
)


def family_of(config: Config) -> Family | None:
    return next((each for each in FAMILIES if config["model_type"] in each.trunk_types), None)


def name_in_head(config: Config, tensor: str) -> str | None:
    family = family_of(config)
    return family.name_in_head(config, tensor) if family else None
