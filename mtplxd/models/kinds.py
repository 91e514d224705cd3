"""Tells from their configs what kind of drafter a checkpoint is to a trunk."""

from mtplxd.errors import ModelError
from mtplxd.models import checkpoint, draft_model, published, trained
from mtplxd.models.families import FAMILIES, family_of
from mtplxd.models.family import Config, Family, blamed_on


def is_head(config: Config) -> bool:
    kind, families = config["model_type"], (*FAMILIES, trained.FAMILY)
    return published.is_drafter(config) or any(kind in each.head_types for each in families)


def family_of_head(name: str, config: Config, trunk: Config) -> Family:
    """What a checkpoint is to this trunk. Raises ModelError if their configs do not fit."""
    kind, family = config["model_type"], family_of(trunk)
    with blamed_on(name):
        if published.is_drafter(config):
            family = published.family_of(config)
        elif kind == trained.MODEL_TYPE:
            family = trained.FAMILY
        elif _is_draft_model(config, trunk):
            family = draft_model.FAMILY
        elif family is None or kind not in (*family.head_types, *family.trunk_types):
            raise ModelError(
                f"it is a {kind}, which cannot draft for a {trunk['model_type']} trunk"
            )
        family.check(config, trunk)
    return family


def _is_draft_model(config: Config, trunk: Config) -> bool:
    """Whether `--head` names another model, and not the original with the trunk's head."""

    def shape(config: Config) -> tuple[object, ...]:
        text = checkpoint.text_config(config)
        return family_of(config), text.get("hidden_size"), text.get("num_hidden_layers")

    holds_its_head = (family := family_of(trunk)) and family.published_inside
    return not is_head(config) and not (holds_its_head and shape(config) == shape(trunk))
