"""Image files as people have them, and the sizes that they become."""

import struct
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from mtplxd.checkpoints.config import read_config
from mtplxd.errors import RequestError
from mtplxd.vision.files import ImageFile
from mtplxd.vision.gemma4 import GemmaProcessor
from mtplxd.vision.idefics3 import IdeficsProcessor
from mtplxd.vision.qwen3_5 import QwenProcessor
from tests.support.images import FOLDER, declaring, noise, saved

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
PROCESSORS = {"qwen3_5": QwenProcessor, "gemma4": GemmaProcessor, "idefics3": IdeficsProcessor}
RED, WHITE, GREY = (200, 30, 30), (255, 255, 255), (100, 100, 100)


def halves(mode, left, right):
    image = Image.new(mode, (32, 16), left)
    image.paste(Image.new(mode, (16, 16), right), (16, 0))
    return image


def palette():
    image = halves("P", 0, 1)
    image.putpalette([*RED, 0, 0, 0])
    return image


def profile(space, connection, **tags):
    """An ICC profile, of version 2."""
    start, table = 132 + 12 * len(tags), struct.pack(">I", len(tags))
    for name, content in tags.items():
        table += name.encode() + struct.pack(">II", start, len(content))
        start += len(content)
    header = struct.pack(">I4xI4s4s4s12x4s", start, 2 << 24, b"mntr", space, connection, b"acsp")
    return header.ljust(128, b"\0") + table + b"".join(tags.values())


def xyz(*values):
    return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(65536 * each) for each in values))


# Display P3, as phones save photos. Its (184, 49, 41) is sRGB's (200, 30, 30).
SRGB_CURVE = b"para\0\0\0\0\0\3\0\0" + struct.pack(">5i", 157286, 62119, 3417, 5072, 2651)
P3 = profile(
    b"RGB ",
    b"XYZ ",
    rXYZ=xyz(0.5151, 0.2412, -0.0011),
    gXYZ=xyz(0.2920, 0.6922, 0.0419),
    bXYZ=xyz(0.1571, 0.0666, 0.7841),
    **dict.fromkeys(("rTRC", "gTRC", "bTRC"), SRGB_CURVE),
)
LINEAR_GREY = profile(b"GRAY", b"XYZ ", kTRC=b"curv" + bytes(8))
# A press on which any colour prints grey: a table of L, a and b for the 16 corners.
RAMP = bytes(range(256))
CORNERS = bytes([255, 128, 128, *[0, 128, 128, 108, 128, 128] * 7, 0, 128, 128])
PRESS = b"mft1\0\0\0\0\4\3\2\0" + struct.pack(">i12xi12xi", *[65536] * 3)
PRESS = profile(b"CMYK", b"Lab ", A2B0=PRESS + 4 * RAMP + CORNERS + 3 * RAMP)
COLOURS = halves("RGB", RED, WHITE)
ANIMATED = {"save_all": True, "append_images": [halves("RGB", GREY, GREY)]}
FILES = {
    **{format: (saved(COLOURS, format, quality=100), RED) for format in FORMATS},
    **{f"animated {f}": (saved(COLOURS, f, **ANIMATED), RED) for f in ("PNG", "WEBP", "GIF")},
    "a phone's two JPEGs in one": (saved(COLOURS, "MPO", **ANIMATED), RED),
    "progressive": (saved(COLOURS, "JPEG", progressive=True), RED),
    "CMYK": (saved(COLOURS.convert("CMYK"), "JPEG"), RED),
    "alpha": (saved(halves("RGBA", (*RED, 255), (0, 0, 0, 0))), RED),
    "alpha WebP": (saved(halves("RGBA", (*RED, 255), (0, 0, 0, 0)), "WEBP", lossless=True), RED),
    "half clear": (saved(halves("LA", (0, 155), (0, 0))), GREY),
    "a clear colour": (saved(halves("RGB", RED, (0, 0, 0)), transparency=(0, 0, 0)), RED),
    "palette": (saved(palette(), transparency=1), RED),
    "clear GIF": (saved(palette(), "GIF", transparency=1), RED),
    "one bit": (saved(halves("1", 0, 1)), (0, 0, 0)),
    "grey": (saved(halves("L", 100, 255), "JPEG"), GREY),
    "16 bits": (saved(halves("I;16", 100 * 257, 65535)), GREY),
    "16 bits, clear": (saved(halves("I;16", 100 * 257, 7), transparency=7), GREY),
    "Display P3": (saved(halves("RGB", (184, 49, 41), WHITE), "JPEG", icc_profile=P3), RED),
    "clear P3": (saved(halves("RGBA", (184, 49, 41, 255), 0), icc_profile=P3), RED),
    "linear grey": (saved(halves("LA", (33, 255), 0), icc_profile=LINEAR_GREY), GREY),
    "for a press": (saved(halves("CMYK", (255, 0, 0, 0), 0), "JPEG", icc_profile=PRESS), GREY),
    "broken profile": (saved(COLOURS, icc_profile=P3[:140]), RED),
    "another mode's profile": (saved(COLOURS, icc_profile=LINEAR_GREY), RED),
    "broken EXIF": (saved(COLOURS, "JPEG", exif=b"Exif\0\0MM\0*\xff\xff\xff\xffjunk"), RED),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_looks_as_it_does_in_a_viewer(name):
    data, left = FILES[name]
    (file := ImageFile.open("here", data)).verify()
    image = file.decode()
    assert (image.mode, image.size, file.size) == ("RGB", (32, 16), (32, 16))
    assert image.getpixel((4, 8)) == pytest.approx(left, abs=6)
    assert image.getpixel((28, 8)) == pytest.approx(WHITE, abs=6)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(format, tmp_path):
    for orientation in range(10):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        ImageFile.open("here", noise(0)).decode().save(tmp_path / "photo", format, exif=exif)
        expected = ImageOps.exif_transpose(Image.open(tmp_path / "photo"))
        file = ImageFile.open("here", (tmp_path / "photo").read_bytes())
        assert (file.size, file.decode().tobytes()) == (expected.size, expected.tobytes())


@pytest.mark.parametrize("format", FORMATS)
def test_a_size_past_the_limit_is_refused_by_its_header(format):
    for size in (40_000, 25_000), (9_000, 9_000):
        with pytest.raises(RequestError, match="here: the image is over 80,000,000 pixels"):
            ImageFile.open("here", declaring(format, *size))


@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_file_is_refused_unless_it_can_be_decoded(format):
    whole, random = saved(ImageFile.open("", noise(0)).decode(), format), np.random.default_rng(0)
    for length in (0, 5, 30, len(whole) // 2):
        with pytest.raises(RequestError, match="here: the image is damaged"):
            ImageFile.open("here", whole[:length]).verify()
    for _ in range(60):
        data, file = bytearray(whole), None
        data[random.integers(min(len(data), 700))] ^= 1 << random.integers(8)
        with suppress(RequestError):
            (opened := ImageFile.open("here", bytes(data))).verify()
            file = opened
        assert file is None or file.decode().size == file.size


def test_other_formats_are_refused():
    for data in (saved(COLOURS, "TIFF"), saved(COLOURS, "EPS"), b"<svg/>"):
        with pytest.raises(RequestError, match="not a PNG, JPEG, WebP or GIF"):
            ImageFile.open("here", data)


@cache
def processor_of(case):
    folder = FOLDER / case / "target"
    return PROCESSORS[case](folder, read_config(folder))


@pytest.mark.parametrize("case", PROCESSORS)
@settings(max_examples=40)
@given(st.integers(1, 400), st.integers(1, 400), st.integers(16, 90))
@example(1, 5000, 16)
@example(5000, 1, 1000)
@example(1, 1, 16)
def test_any_size_has_as_many_patches_as_its_prompt_has_tokens(case, width, height, most):
    processor = processor_of(case)
    layout = processor.layout(width, height, most)
    assert 0 < layout.text.count(processor.token) == layout.tokens <= most
    runs = processor.preprocess(Image.new("RGB", (width, height)), layout)
    assert sum(len(run.values) for run in runs) == layout.tokens * processor.merge**2


@pytest.mark.parametrize("case", PROCESSORS)
@settings(max_examples=25)
@given(st.integers(8, 300), st.integers(8, 300))
def test_with_no_cap_the_pixels_are_those_of_transformers_own_resizing(case, width, height):
    processor, image = processor_of(case), ImageFile.open("", noise(0, (width, height))).decode()
    runs = processor.preprocess(image, processor.layout(width, height, 2**31))
    ours, theirs = np.concatenate([run.values for run in runs]), processor.pil(image)
    expected = theirs["pixel_values"]
    if case == "gemma4":
        expected = expected[0][theirs["image_position_ids"][0, :, 0] >= 0]
    assert np.array_equal(np.sort(ours, axis=None), np.sort(expected, axis=None))
