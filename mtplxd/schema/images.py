"""Images in requests: each API's part for one, the limits, and how a turn's text holds one."""

import base64
import os
import re
import secrets
from pathlib import Path
from typing import Any, Literal

from mtplxd.errors import UsageError

MAX_IMAGE_BYTES = 32 * 2**20
MAX_IMAGES = 512

Detail = Literal["auto", "low", "high"]
IMAGE_TYPES = ("image", "image_url", "input_image")
# An image's place in a turn's text. No client can guess the mark of a real one.
IMAGE_MARK = re.compile("(\ufdd2[0-9a-f]{16}\ufdd2)")

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_DETAILS = {"low": "low", "high": "high", "original": "high"}
_AS_DATA = "this server fetches no URL and reads no path or file id; send the image as base64 data"
_TOO_LARGE = f"the image is over {MAX_IMAGE_BYTES >> 20} MiB; compress it or scale it down"


def image_fields(part: dict[str, Any]) -> dict[str, Any]:
    """An image part of any API as a `ContentPart`'s fields. Raises ValueError."""
    detail = part.get("detail")
    match part:
        case {"image_url": {"url": str(url)} as inner}:
            detail = inner.get("detail") or detail
        case {"image_url": str(url)} | {"source": {"url": str(url)}} | {"url": str(url)}:
            pass
        case {"source": {"data": str(data)}} | {"data": str(data)}:  # the second is MCP's
            url = data if _DATA_URL.match(data) else f"data:;base64,{data}"
        case _:
            url = ""
    if not (start := _DATA_URL.match(url)):
        raise ValueError(_AS_DATA)
    letters = len(url) - start.end() - sum(map(url.count, "\r\n")) - url[-2:].count("=")
    if letters * 3 // 4 > MAX_IMAGE_BYTES:
        raise ValueError(_TOO_LARGE)
    mark, detail = f"\ufdd2{secrets.token_hex(8)}\ufdd2", _DETAILS.get(str(detail), "auto")
    return {"type": "image", "text": mark, "url": url, "detail": detail}


def image_bytes(url: str) -> bytes:
    """The file in a data URL. Raises ValueError."""
    return base64.urlsafe_b64decode(url.partition(",")[2] + "==")


def image_part(image: str | os.PathLike[str] | bytes, detail: Detail = "auto") -> dict[str, Any]:
    """A part of a chat message that holds an image file, given by its path or its bytes."""
    name = "" if isinstance(image, bytes) else f"{os.fspath(image)}: "
    if not isinstance(image, bytes):
        try:
            with Path(image).expanduser().open("rb") as file:
                image = file.read(MAX_IMAGE_BYTES + 1)
        except (OSError, RuntimeError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise UsageError(f"Cannot read the image {name}{reason}.") from error
    if len(image) > MAX_IMAGE_BYTES:
        raise UsageError(f"{name}{_TOO_LARGE}.")
    url = f"data:image/*;base64,{base64.b64encode(image).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}
