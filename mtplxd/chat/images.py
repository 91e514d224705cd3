"""A request's images: the text that stands for each in a prompt, and each one's rows there.

Only headers are read to lay a prompt out. An image is decoded once to see that it is whole, and
again only if the engine does not have its rows, so no waiting request holds pixels.
"""

import hashlib
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mtplxd.chat.grammar.sandbox import CPU_BUDGET
from mtplxd.engine.request import PromptImage
from mtplxd.errors import RequestError
from mtplxd.schema.base import ContentPart
from mtplxd.schema.conversation import Conversation
from mtplxd.schema.images import IMAGE_MARK, MAX_IMAGES, image_bytes
from mtplxd.vision.files import ImageFile
from mtplxd.vision.processor import ImageProcessor, Layout

T = TypeVar("T")

# The tower's time goes by patches, of which a token has 4 to 16.
_AUTO_PATCHES_ON_CPU, _AUTO_PATCHES_ON_GPU, _LOW_PATCHES = 5120, 20480, 1280
_REMEMBERED_FILES = 4096
_BETWEEN_PARTS = re.compile(f"\n?{IMAGE_MARK.pattern}\n?")
# For all models, since a decoded photo takes hundreds of megabytes.
_READERS = ThreadPoolExecutor(2, "mtplxd-images")


class Picture(NamedTuple):
    """One image of a request, and what it becomes."""

    file: ImageFile
    layout: Layout


def without_gaps(conversation: Conversation) -> Conversation:
    """A newline joins two parts of a message, unless one is an image."""
    turns = [replace(t, text=_BETWEEN_PARTS.sub(r"\1", t.text)) for t in conversation.turns]
    return replace(conversation, turns=turns)


class ImageReader:
    """The reader of one model's images. Several threads may use it at once."""

    def __init__(self, processor: ImageProcessor, *, on_gpu: bool) -> None:
        self.processor = processor
        self._auto_patches = _AUTO_PATCHES_ON_GPU if on_gpu else _AUTO_PATCHES_ON_CPU
        self._whole: set[bytes] = set()  # the digests of files that have been verified

    def read(self, parts: dict[str, ContentPart], most_tokens: int | None) -> dict[str, Picture]:
        """The picture for each mark. `parts` are by their places in the request."""
        if len(parts) > MAX_IMAGES:
            problem = f"send at most {MAX_IMAGES} images; shorten the history."
            raise RequestError.at(list(parts)[MAX_IMAGES], problem, "context_length_exceeded")
        return {
            part.text: _uncounted(partial(self._read, place, part, most_tokens))
            for place, part in parts.items()
        }

    def verify(self, pictures: Sequence[Picture]) -> None:
        """Refuse a damaged file now, before the status of a stream has gone out."""
        for file, _ in pictures:
            if file.digest not in self._whole:
                _uncounted(file.verify)
                if len(self._whole) >= _REMEMBERED_FILES:
                    self._whole.clear()
                self._whole.add(file.digest)

    def place(self, pictures: Sequence[Picture], rows: Sequence[int]) -> list[PromptImage]:
        """`rows` are the indices of the prompt's image tokens."""
        counts = [layout.tokens for _, layout in pictures]
        if sum(counts) != len(rows):
            raise RequestError(
                "The chat template or the tokenizer does not give this model's image tokens as "
                "its checkpoint should. Use the checkpoint's own.",
                code="template_error",
            )
        images, processor = [], self.processor
        for picture, own in zip(pictures, np.split(rows, np.cumsum(counts)), strict=False):
            runs = np.split(own, np.flatnonzero(np.diff(own) > 1) + 1)
            identity = repr((picture.file.digest, picture.layout.size, processor.identity))
            images.append(
                PromptImage(
                    hashlib.sha256(identity.encode()).digest(),
                    [range(run[0], run[-1] + 1) for run in runs],
                    partial(self._pixels, picture),
                    processor.is_splittable,
                    picture.layout.columns,
                )
            )
        return images

    def _read(self, place: str, part: ContentPart, most_tokens: int | None) -> Picture:
        try:
            data = image_bytes(part.url)
        except ValueError:
            problem = "the image's base64 is cut short or malformed; encode the file again."
            raise RequestError.at(place, problem, "invalid_image") from None
        file, each = ImageFile.open(place, data), self.processor.merge**2
        limits = [most_tokens or 2**31]
        if part.detail == "low":
            limits.append(_LOW_PATCHES // each)
        elif part.detail == "auto" and not most_tokens:
            limits.append(self._auto_patches // each)
        return Picture(file, self.processor.layout(*file.size, min(limits)))

    def _pixels(self, picture: Picture) -> Any:
        return self.processor.preprocess(picture.file.decode(), picture.layout)


def _uncounted(work: Callable[[], T]) -> T:
    """Run work that the limits on images bound, outside the request's CPU budget."""
    started = monotonic()
    try:
        return _READERS.submit(work).result()
    finally:
        if budget := CPU_BUDGET.get(None):  # On macOS, waiting counts too.
            budget.seconds += (monotonic() - started) / 4
