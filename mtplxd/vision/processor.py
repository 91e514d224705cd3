"""What each family's image processor does: choose an image's size, and cut it into patches."""

from abc import ABC, abstractmethod
from dataclasses import fields
from functools import cached_property
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from mtplxd.checkpoints.config import AGAIN, Config, read_json
from mtplxd.errors import ModelError


class Layout(NamedTuple):
    """What an image of some size becomes."""

    size: tuple[int, int]  # width and height, after resizing
    tokens: int  # how many rows the tower makes of it
    text: str  # in the prompt: an image token for each row, and the markers around them
    columns: int = 0  # of its grid of rows, if the language model's positions follow that


class Patches(NamedTuple):
    """An image or a tile. The patches that make one token lie together, row by row."""

    values: NDArray[np.float32]  # [N, channels]
    places: NDArray[np.int64]  # [N, 2]: each one's row and column

    @classmethod
    def of(cls, rows: int, columns: int, merge: int, values: Any, *, ordered: bool = False) -> Self:
        """From patches that go row by row over all the image, unless they are `ordered` already."""
        blocks = np.arange(rows * columns).reshape(rows // merge, merge, columns // merge, merge)
        order = blocks.swapaxes(1, 2).ravel()
        return cls(values if ordered else values[order], np.stack(divmod(order, columns), axis=1))


class ImageProcessor(ABC):
    """One checkpoint's preprocessing. It holds no arrays, and several threads may use it."""

    placeholder: ClassVar[str]  # what the chat template writes for an image
    token: ClassVar[str]  # what stands in the prompt for each of its rows
    pil_class: ClassVar[str]  # in transformers.models, as is the next
    config_class: ClassVar[str]

    def __init__(self, folder: Path, config: Config) -> None:
        self.model_config = config
        whole = read_json(folder / "processor_config.json").get("image_processor")
        self._settings: Any = read_json(folder / "preprocessor_config.json") or whole
        if not isinstance(self._settings, dict) or not self._settings:
            raise ModelError(f"{folder} has no preprocessor_config.json. {AGAIN}")

    @cached_property
    def pil(self) -> Any:
        """Transformers' processor, which is imported at the first image."""
        return _imported(self.pil_class).from_dict(dict(self._settings))

    @cached_property
    def config(self) -> Any:
        """The tower's config, with transformers' defaults."""
        defaults = {each.name: each.default for each in fields(_imported(self.config_class))}
        return SimpleNamespace(**defaults | self.model_config["vision_config"])

    @cached_property
    def identity(self) -> str:
        """All but the file and its layout that decides the pixels."""
        return repr((self._settings, version("pillow"), version("transformers")))

    @property
    def is_splittable(self) -> bool:
        """Whether a run of its rows may be prefilled in several passes."""
        return True

    @property
    @abstractmethod
    def merge(self) -> int:
        """The side of the square of patches that makes one token."""

    @abstractmethod
    def layout(self, width: int, height: int, most_tokens: int) -> Layout:
        """The checkpoint's own layout, or else the largest of at most `most_tokens`."""

    @abstractmethod
    def patches(self, image: Image) -> list[Patches]:
        """Each run of rows of an image that has its layout's size."""

    def preprocess(self, image: Image, layout: Layout) -> list[Patches]:
        # Resized here, since the processor would first copy all of a large photo several times.
        return self.patches(image.resize(layout.size, self.pil.resample))

    def _run(self, image: Image, **options: Any) -> Any:
        return self.pil(image, do_resize=False, **options)


def _imported(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(import_module(f"transformers.models.{module}"), attribute)
