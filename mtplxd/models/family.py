"""What a family of heads must say about itself, and what it is given to work with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import mlx.nn as nn

from mtplxd.models.anatomy import Anatomy
from mtplxd.models.backend import Backend
from mtplxd.models.checkpoint import Tensors
from mtplxd.models.protocols import Drafter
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


def _nowhere(config: Config, name: str) -> None:
    return None


@dataclass(frozen=True)
class Family:
    name: str
    depths: DepthRange
    # The `model_type` of its trunks, and of heads that come in a folder of their own.
    trunk_types: tuple[str, ...]
    head_types: tuple[str, ...]
    # (trunk, head's config, head's weights) to its layers. Raises ModelError with the reason.
    # A draft model has none: it is opened as any model is.
    build: Callable[[nn.Module, Config, Weights], nn.Module] | None
    # (layers, target) to a drafter, and the bytes of any weights it adds.
    attach: Callable[[nn.Module, Target], tuple[Drafter, int]]
    # A tensor's name within the head, if a checkpoint with this config stores it for the head.
    name_in_head: Callable[[Config, str], str | None] = _nowhere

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
