"""Reading and saving config.toml."""

import re
from collections.abc import Mapping
from pathlib import Path

import tomlkit
from pydantic import SecretStr
from tomlkit.exceptions import ParseError, TOMLKitError

from mtplxd import paths
from mtplxd.errors import UsageError
from mtplxd.settings.model import parse_value, setting_name

FORMAT_VERSION = 1
_VERSION_KEY = "format_version"


def read_config() -> dict[str, object]:
    """The checked values of the config file, which need not exist."""
    path = paths.config_file()
    return _check(_parse(path), path)


def _check(document: tomlkit.TOMLDocument, path: Path) -> dict[str, object]:
    entries = document.unwrap()
    values: dict[str, object] = {}
    try:
        if (version := entries.pop(_VERSION_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
            raise UsageError(
                f"{_VERSION_KEY} is {version!r}, and this mtplxd reads {FORMAT_VERSION}. "
                "Upgrade mtplxd."
            )
        for key, value in entries.items():
            if isinstance(value, dict):
                raise UsageError(f"Settings have no sections. Remove the heading [{key}].")
            name = setting_name(key)
            if name in values:
                raise UsageError(f"{name} is set twice, in two spellings. Remove one.")
            values[name] = parse_value(name, value, key)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return values


def save_settings(changes: Mapping[str, object]) -> Path:
    """Write all of the changes or none, keeping comments and order. None removes a key."""
    path = paths.config_file()
    document = _parse(path)
    spellings = {key.lower().replace("-", "_"): key for key in document}
    if _VERSION_KEY not in document:
        document[_VERSION_KEY] = FORMAT_VERSION
    for key, value in changes.items():
        name = setting_name(key)
        if value is None:
            document.pop(spellings.get(name, name), None)
        else:
            document[spellings.get(name, name)] = _stored(name, value)
    _check(document, path)  # Never write a file that the daemon would refuse.
    paths.write_atomically(path, tomlkit.dumps(document))
    return path


def _stored(name: str, value: object) -> object:
    parsed = parse_value(name, value)
    if parsed is None:  # TOML has no null, so keep the word: auto or off.
        return value.strip().lower() if isinstance(value, str) else value
    if isinstance(parsed, SecretStr):
        return parsed.get_secret_value()
    return str(parsed) if isinstance(parsed, Path) else parsed


def _parse(path: Path) -> tomlkit.TOMLDocument:
    try:
        text = paths.read_user_text(path) if path.exists() else ""
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        return tomlkit.parse(text)
    except ParseError as error:
        # The parser's own message may quote the line, which may hold the API key.
        line = "".join(text.split("\n")[error.line - 1 : error.line])
        cause = "" if "key" in line.lower() else re.sub(r" at line .*", "", f" ({error})") + ")"
        raise UsageError(
            f"{path}, line {error.line}, is not valid TOML{cause}. Write each setting once, as "
            'name = value, with words in straight quotes: draft_block_size = "auto".'
        ) from None
    except TOMLKitError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
