"""How users may spell a setting's value. Flags and variables arrive as text."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, ByteSize, SecretStr, TypeAdapter


def words(**meanings: object) -> BeforeValidator:
    """Read words in any letter case, giving some of them a meaning, as in `auto=None`."""

    def read(value: object) -> object:
        if isinstance(value, bool):
            # Left as it is, a TOML or JSON `true` would pass for the number 1.
            value = "on" if value else "off"
        if not isinstance(value, str):
            return value
        word = value.strip().lower()
        return meanings.get({"false": "off", "no": "off"}.get(word, word), word)

    return BeforeValidator(read)


def choice(**meanings: object) -> BeforeValidator:
    """Read one of a list of names, where `8` is "8" and `expected-value` is "expected_value"."""

    def read(value: object) -> object:
        if not isinstance(value, str | int):
            return value
        word = str(value).strip().lower().replace("-", "_")
        return meanings.get("off" if word in ("false", "no", "0") else word, word)

    return BeforeValidator(read)


def _byte_count(value: object) -> object:
    return int(TypeAdapter(ByteSize).validate_python(value)) if isinstance(value, str) else value


def _text(value: object) -> object:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        return value
    if not value.strip() or any(ord(c) < 32 or 0xD800 <= ord(c) < 0xE000 for c in value.strip()):
        raise ValueError("empty, or not text on one line")
    # No shell expands `~` in a config file, a service file or `--flag=~/x`.
    return os.path.expanduser(value.strip())  # noqa: PTH111


def _head(value: object) -> object:
    word = str(value).strip().lower()
    return {"auto": None, "none": "none", "off": "none", "false": "none"}.get(word, value)


def _key(value: object) -> object:
    text = value.get_secret_value() if isinstance(value, SecretStr) else value
    if not isinstance(text, str):
        return value
    if not text.strip() or not all("!" <= character <= "~" for character in text.strip()):
        raise ValueError("cannot be sent in a header")
    return text.strip()


Text = Annotated[str, BeforeValidator(_text)]
Head = Annotated[Text | None, BeforeValidator(_head)]
AbsolutePath = Annotated[Path, BeforeValidator(_text), AfterValidator(Path.absolute)]
ByteCount = Annotated[int, BeforeValidator(_byte_count)]
Key = Annotated[SecretStr, BeforeValidator(_key)]
