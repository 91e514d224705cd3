"""How users may spell a setting's value. Flags and variables arrive as text."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import GroupedMetadata, Interval
from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, SecretStr, TypeAdapter

from mtplxd import paths

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w.+-]*(/\w[\w.+-]*)*)?", re.ASCII)
_ORIGIN = re.compile(
    r"(?!https?://\*)[a-z][a-z0-9+.-]*://(\*|[a-z0-9_.-]+|\[[0-9a-f:]+\])(:([0-9]{1,5}|\*))?"
)


def words(spellings: Mapping[str, object] = {}, **meanings: object) -> BeforeValidator:
    """Read words in any letter case, giving some of them a meaning, as in `auto=None`."""
    meanings |= spellings

    def read(value: object) -> object:
        # As a word, a TOML or JSON `true` cannot pass for the number 1.
        if not isinstance(value, str | int):
            return value
        word = str(value).strip().lower()
        return meanings.get("off" if word in ("false", "no") else word, word)

    return BeforeValidator(read)


class Number(GroupedMetadata):
    """The bounds of a numeric setting, and the words that stand for some of its values."""

    def __init__(
        self, least: float, most: float | None = None, *, above: bool = False, **meanings: object
    ) -> None:
        self._least, self._most, self._above, self._meanings = least, most, above, meanings

    def __iter__(self) -> Iterator[object]:
        yield Interval(gt=self._least) if self._above else Interval(ge=self._least)
        yield Interval(le=self._most)
        yield words(self._meanings)

    def describe(self, *, whole: bool) -> str:
        """Such as "auto, or a number from 0 to 2". A bound of 32 bits goes without saying."""
        unset = [f"{word}, or " for word, value in self._meanings.items() if value is None]
        bounds = f"above {self._least}, up" if self._above else f"from {self._least}"
        if self._most not in (None, 2**31):
            bounds += f" to {self._most}"
        return f"{''.join(unset[:1])}a {'whole ' * whole}number {bounds}"


def _byte_count(value: object) -> object:
    if not isinstance(value, str):
        return value
    # ByteSize reads only the start of the text, and would take "1,500MB" for one byte.
    if not re.fullmatch(r"[\d.]+ *([kmgt]i?b?|b)?", value):
        raise ValueError("not a size")
    return int(TypeAdapter(ByteSize).validate_python(value.removesuffix("b") + "b"))


def _text(value: object) -> object:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        return value
    if not value.strip() or any(ord(c) < 32 or 0xD800 <= ord(c) < 0xE000 for c in value.strip()):
        raise ValueError("empty, or not text on one line")
    text = value.strip()
    return str(paths.absolute(text)) if text.startswith("~") else text


def _head(value: object) -> object:
    word = "auto" if value is None else str(value).strip().lower()
    return {"auto": None, "none": "none", "off": "none", "false": "none"}.get(word, value)


def _names(value: object) -> object:
    """Model names, each as it was written, `~` included, since requests name them so."""
    if value is False or (isinstance(value, str) and value.strip().lower() in ("off", "none")):
        return None
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        return value
    names = ["auto" if n.strip().lower() == "auto" else n.strip() for n in names if n.strip()]
    kept = tuple(dict.fromkeys(filter(_text, names)))
    return "auto" if kept == ("auto",) else kept or None


def _key(value: object) -> object:
    text = value.get_secret_value() if isinstance(value, SecretStr) else value
    if not isinstance(text, str):
        return value
    if not text.strip() or not all("!" <= character <= "~" for character in text.strip()):
        raise ValueError("cannot be sent in a header")
    return text.strip()


def _origins(value: object) -> object:
    """Origins as browsers send them, joined by commas. `*` may stand for a port or an app's id."""
    if isinstance(value, list | tuple) and all(isinstance(origin, str) for origin in value):
        value = ",".join(value)
    if not isinstance(value, str | bool):
        return value
    origins = [origin.rstrip("/") for origin in str(value).lower().replace(",", " ").split()]
    if origins in ([], ["off"], ["none"], ["false"]):
        return None
    if not all(origin == "*" or _ORIGIN.fullmatch(origin) for origin in origins):
        raise ValueError("not an origin")
    return ",".join(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", o) for o in origins)


Text = Annotated[str, BeforeValidator(_text)]
Head = Annotated[Text | None, BeforeValidator(_head)]
Names = Annotated[Literal["auto"] | tuple[str, ...] | None, BeforeValidator(_names)]
AbsolutePath = Annotated[Path, BeforeValidator(_text), AfterValidator(Path.absolute)]
ByteCount = Annotated[int, Field(ge=0, le=2**50), BeforeValidator(_byte_count)]
AutoOrOff = Annotated[Literal["auto", "off"], words({"0": "off"}, off="off", none="off")]
Quantize = Annotated[Literal["auto", "none", "8", "4"], words({"0": "none"}, off="none")]
Switch = Annotated[bool, words()]
SecondsOrOff = Annotated[
    Annotated[float, Field(ge=0, le=365 * 24 * 3600)] | None,
    words(off=None),
    AfterValidator(lambda seconds: seconds or None),
]
Origins = Annotated[str | None, BeforeValidator(_origins)]
Key = Annotated[SecretStr, BeforeValidator(_key)]
