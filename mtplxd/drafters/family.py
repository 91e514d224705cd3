"""A family of drafters: what it must say about itself, and what it is given to work with."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mtplxd.checkpoints.checkpoint import Checkpoint, Tensors
from mtplxd.checkpoints.config import Config, text_config
from mtplxd.errors import ModelError, describe
from mtplxd.models.backend import Backend
from mtplxd.models.parts import ModelParts, module_at
from mtplxd.models.protocols import Drafter, LanguageModel
from mtplxd.models.weights import Weights
from mtplxd.schema.model import DepthRange
from mtplxd.settings import Settings


@dataclass(frozen=True)
class LoadedTarget:
    """The target that a drafter serves, once it is ready to run."""

    model: nn.Module
    parts: ModelParts
    stored_output: nn.Module | None  # The output matrix, from before the back end repacked it.
    backend: Backend
    settings: Settings
    language_model: LanguageModel
    tokenizer: Any

    def embedding(self) -> Callable[[mx.array], mx.array]:
        if self.parts.embedding is None or self.parts.projection is None:
            raise ModelError(
                "this model has no embedding and output matrix that a drafter could share"
            )
        embed: Callable[[mx.array], mx.array] = module_at(self.model, self.parts.embedding)
        return embed


@dataclass(frozen=True)
class Family:
    """Drafters that are built and run in one way."""

    name: str
    depths: DepthRange
    # (layers, target) to a drafter, and the bytes of any weights it adds.
    attach: Callable[[nn.Module, LoadedTarget], tuple[Drafter, int]]
    # (target, drafter's config and weights) to its layers. Raises ModelError with the reason.
    # A draft model has none: it is opened as any model is.
    build: Callable[[nn.Module, Config, Weights], nn.Module] | None = None
    # The `model_type` of its targets, and that of its drafters.
    target_types: tuple[str, ...] = ()
    drafter_types: tuple[str, ...] = ()
    published_inside: bool = False  # whether the target's original checkpoint holds the drafter
    # (drafter's config, target's config). Raises ModelError if the two do not fit.
    check: Callable[[Config, Config], None] = lambda drafter, target: None
    # (drafter's config or else {}, both models' names) to a lower limit on the depth, if any.
    most_drafts: Callable[[Config, Sequence[str]], int | None] = lambda drafter, names: None
    drafts_in_blocks: bool = False

    def depths_for(self, head: Config, names: Sequence[str]) -> DepthRange:
        usual = self.depths
        most = min(usual.maximum, self.most_drafts(head, names) or usual.maximum)
        return DepthRange(minimum=usual.minimum, default=min(usual.default, most), maximum=most)


@dataclass(frozen=True)
class DrafterCheckpoint:
    """A drafter as it lies on disk."""

    name: str
    layout: str
    family: Family
    config: Config
    tensors: Tensors
    model: Checkpoint | None = None  # if it is a draft model


@contextmanager
def blamed_on(head: str) -> Iterator[None]:
    """Make a sentence of the reason for which a drafter is refused."""
    try:
        yield
    except Exception as error:  # A config's values go unchecked into each model's own code.
        cause = describe(error)
        damage = f"its config.json or weights are incomplete or damaged ({cause})"
        reason = str(error) if isinstance(error, ModelError) else damage
        raise ModelError(
            f"Cannot use the head in {head}: {reason}. Pass this model's own head as --head, "
            "or --head none."
        ) from error


def require_same(target: Config, **sizes: int | None) -> None:
    """Refuse a drafter that expects other sizes than the target's, where both state them."""
    for key, expected in sizes.items():
        found = text_config(target).get(key)
        if None not in (found, expected) and found != expected:
            raise ModelError(
                f"it has the wrong shape: it expects a {key} of {expected} where this model has "
                f"{found}, so it was made for another model"
            )
