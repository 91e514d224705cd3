"""What a family of heads must say about itself, and what it is given to work with."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mtplxd.errors import ModelError
from mtplxd.models.anatomy import Anatomy, part
from mtplxd.models.backend import Backend
from mtplxd.models.checkpoint import Tensors, text_config
from mtplxd.models.protocols import Drafter, Trunk
from mtplxd.models.stored import StoredTrunk
from mtplxd.models.weights import Weights
from mtplxd.schema.model import DepthRange
from mtplxd.settings import Settings

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Target:
    """The trunk that a drafter serves, once it is ready to run."""

    model: nn.Module
    anatomy: Anatomy
    stored_output: nn.Module | None  # The output matrix, from before the back end repacked it.
    backend: Backend
    settings: Settings
    trunk: Trunk

    def embedding(self) -> Callable[[mx.array], mx.array]:
        if self.anatomy.embedding is None or self.anatomy.projection is None:
            raise ModelError(
                "this model has no embedding and output matrix that a head could share"
            )
        embed: Callable[[mx.array], mx.array] = part(self.model, self.anatomy.embedding)
        return embed


def _nowhere(config: Config, name: str) -> None:
    return None


@dataclass(frozen=True)
class Family:
    name: str
    depths: DepthRange
    # The `model_type` of its trunks, and that or the architecture of heads in their own folder.
    trunk_types: tuple[str, ...]
    head_types: tuple[str, ...]
    # (trunk, head's config, head's weights) to its layers. Raises ModelError with the reason.
    # A draft model has none: it is opened as any model is.
    build: Callable[[nn.Module, Config, Weights], nn.Module] | None
    # (layers, target) to a drafter, and the bytes of any weights it adds.
    attach: Callable[[nn.Module, Target], tuple[Drafter, int]]
    # A tensor's name within the head, if a checkpoint with this config stores it for the head.
    name_in_head: Callable[[Config, str], str | None] = _nowhere
    # (head's config, trunk's config). Raises ModelError if they alone show that it cannot serve.
    check: Callable[[Config, Config], None] = lambda head, trunk: None
    # (head's config or else {}, names of trunk and head) to a lower limit on the depth, if any.
    most_drafts: Callable[[Config, Sequence[str]], int | None] = lambda head, names: None
    drafts_in_blocks: bool = False

    def depths_for(self, head: Config, names: Sequence[str]) -> DepthRange:
        usual = self.depths
        most = min(usual.maximum, self.most_drafts(head, names) or usual.maximum)
        return DepthRange(minimum=usual.minimum, default=min(usual.default, most), maximum=most)

    @property
    def published_inside(self) -> bool:
        """Whether the original checkpoint holds the head."""
        return self.name_in_head is not _nowhere


@dataclass(frozen=True)
class StoredHead:
    name: str
    layout: str
    family: Family
    config: Config
    tensors: Tensors
    in_own_folder: bool
    model: StoredTrunk | None = None  # if it is a draft model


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


def require_same(trunk: Config, **sizes: int | None) -> None:
    """Refuse a head that expects other sizes than a trunk's config has, where both state them."""
    for key, expected in sizes.items():
        found = text_config(trunk).get(key)
        if None not in (found, expected) and found != expected:
            raise ModelError(
                f"it has the wrong shape: it expects a {key} of {expected} where this model has "
                f"{found}, so it was made for another model"
            )
