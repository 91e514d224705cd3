"""Image files as people have them, read with Pillow within stated limits."""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from io import BytesIO
from typing import Self

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from mtplxd.errors import RequestError

MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535  # Pillow takes memory for each row and column, however short.

# Pillow's other readers are many, and one of them runs Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TOO_LARGE = f"the image is over {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} on a side; scale it down."

# Its remarks on sizes and on odd metadata would reach the log, and no user could act on them.
warnings.filterwarnings("ignore", module=r"PIL\.")


@dataclass(frozen=True)
class ImageFile:
    """A file whose header has been read. Its errors are RequestErrors about the field `param`."""

    param: str
    data: bytes = field(repr=False)
    digest: bytes
    size: tuple[int, int]  # width and height, when upright
    orientation: int

    @classmethod
    def open(cls, param: str, data: bytes) -> Self:
        with _opened(param, data) as image:
            orientation = 1
            with suppress(Exception):  # Viewers show a picture whose metadata is broken, too.
                # A PNG's own method would decode all of it, to look for metadata at its end.
                orientation = int(Image.Image.getexif(image)[ExifTags.Base.Orientation])
            width, height = image.size
        size = (height, width) if 5 <= orientation <= 8 else (width, height)
        return cls(param, data, hashlib.sha256(data).digest(), size, orientation)

    def verify(self) -> None:
        """Read all of the file's first frame."""
        with _opened(self.param, self.data) as image:
            image.draft(None, (1, 1))  # A JPEG is then read at an eighth of its size.
            image.load()

    def decode(self) -> Image.Image:
        """The first frame, upright, in sRGB, on white."""
        with _opened(self.param, self.data) as image:
            image.load()
        profile, is_grey = image.info.get("icc_profile"), Image.getmodebase(image.mode) == "L"
        if image.mode.startswith("I"):  # Pillow would clip 16 bits of grey, and not scale them.
            grey = np.asarray(image)
            is_clear = grey == image.info.get("transparency", -1)
            image = Image.fromarray(np.where(is_clear, 255, grey >> 8).astype(np.uint8))
        if image.has_transparency_data:
            clear, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
            image.paste(clear, mask=clear)
        mode = "L" if is_grey else "CMYK" if image.mode == "CMYK" else "RGB"  # of its profile
        image = image if image.mode == mode else image.convert(mode)
        if profile:
            with suppress(ImageCms.PyCMSError):  # Viewers pass over a broken profile.
                spaces = BytesIO(profile), ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(image, *spaces, outputMode="RGB") or image
        image = image if image.mode == "RGB" else image.convert("RGB")
        turn = _UPRIGHT.get(self.orientation)
        return image if turn is None else image.transpose(turn)


@contextmanager
def _opened(param: str, data: bytes) -> Iterator[Image.Image]:
    try:
        image = Image.open(BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise Image.DecompressionBombError
        yield image
    except Image.DecompressionBombError:
        raise RequestError.at(param, _TOO_LARGE, "image_too_large") from None
    except UnidentifiedImageError:
        problem = (
            "the image is damaged, or is not a PNG, JPEG, WebP or GIF file; send one of those."
        )
        raise RequestError.at(param, problem, "invalid_image") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise errors of many classes.
        problem = f"the image is damaged ({str(error)[:100]}); send the whole file again."
        raise RequestError.at(param, problem, "invalid_image") from None
