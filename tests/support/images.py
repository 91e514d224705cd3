"""The tiny checkpoints that see, and images to show them.

Their weights are random. PyTorch and transformers 5.27 computed each case's values in float32.
"""

import io
import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from mtplxd import image_part
from mtplxd.settings import Settings

FOLDER = Path(__file__).parents[1] / "vision" / "cases"
CASES = sorted(path.name for path in FOLDER.iterdir())
FAMILIES = [case for case in CASES if not case.endswith("converted")]


def flags(case, **changes):
    return {"model": str(FOLDER / case / "target"), "quantize": "none"} | changes


def settings(case, **changes):
    return Settings(**flags(case, **changes))


def copy_of(case, folder):
    return shutil.copytree(FOLDER / case / "target", folder / case)


def conversations(case):
    """The two with images, as data URLs, and the one without."""
    stored = json.loads((FOLDER / case / "case.json").read_text())
    for conversation in stored["conversations"]:
        for message in conversation["messages"]:
            for part in message["content"] if isinstance(message["content"], list) else ():
                if part["type"] == "image_url":
                    part |= image_part(FOLDER / case / part["image_url"]["url"], "high")
    return [*stored["conversations"], stored["text_only"]]


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def noise(seed, size=(64, 48)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return saved(Image.fromarray(pixels))


def declaring(format, width, height):
    """A small file whose header claims this size."""
    frames = {"save_all": True, "append_images": [Image.new("RGB", (8, 8), "red")]}
    data = bytearray(saved(Image.new("RGB", (8, 8)), format, **frames if format == "WEBP" else {}))
    if format == "PNG":
        data[16:24] = struct.pack(">II", width, height)
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    elif format == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, height, width)
    elif format == "GIF":
        struct.pack_into("<HH", data, 6, width, height)
    else:
        data[24:30] = b"".join((side - 1).to_bytes(3, "little") for side in (width, height))
    return bytes(data)


def asking(*parts):
    """One question, of texts and image files."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else image_part(part)
        for part in parts
    ]
    return [{"role": "user", "content": content}]
