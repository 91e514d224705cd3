"""A whole model as it lies on disk."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mtplxd.models import checkpoint
from mtplxd.models.checkpoint import Tensors


@dataclass(frozen=True)
class StoredTrunk:
    name: str
    folder: Path
    config: Mapping[str, Any]
    tensors: Tensors  # Of its shards, so with the head's if they lie there.

    @cached_property
    def fingerprint(self) -> str:
        return checkpoint.fingerprint(self.tensors)
