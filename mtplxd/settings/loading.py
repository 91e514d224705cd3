"""Settings from flags, then variables, then config.toml, and saving to that file."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import tomlkit
from pydantic import SecretStr
from tomlkit.exceptions import ParseError, TOMLKitError

from mtplxd import paths
from mtplxd.errors import UsageError
from mtplxd.settings.model import Settings, Source, parse_value, setting_name

FORMAT_VERSION = 1
_VERSION_KEY = "format_version"


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_name(name: str) -> str:
    return "MTPLX_" + name.upper()


def load_settings(**flags: object) -> Settings:
    """A flag that is None counts as not given. Raises UsageError, naming the wrong value."""
    given = {setting_name(key): value for key, value in flags.items() if value is not None}
    variables = read_variables()
    layers: dict[Source, dict[str, object]] = {
        "file": read_config(),
        # A flag also gets round a variable that another product has set to something else.
        "variable": {
            name: parse_value(name, value, variable_name(name))
            for name, value in variables.items()
            if name not in given
        },
        "flag": {name: parse_value(name, value, flag_name(name)) for name, value in given.items()},
    }
    _read_key_file(layers)
    for name in given:
        if name in variables:
            import structlog  # Slow to import, and `--help` imports this module.

            structlog.get_logger().info(f"{flag_name(name)} overrides {variable_name(name)}")
    return Settings.from_layers(layers)


def read_variables() -> dict[str, str]:
    """The MTPLX_* variables that name a setting and are not blank, by setting."""
    variables = {name.upper(): text for name, text in os.environ.items()}
    found = {name: variables.get(variable_name(name), "") for name in Settings.model_fields}
    return {name: text for name, text in found.items() if text.strip()}


def read_key(path: Path) -> object:
    return parse_value("api_key", paths.read_user_text(path), f"The key in {path}")


def _read_key_file(layers: dict[Source, dict[str, object]]) -> None:
    """The strongest layer that gives a key, by either setting, decides."""
    for layer in reversed(layers.values()):
        if "api_key" in layer:
            return
        if isinstance(path := layer.get("api_key_file"), Path):
            layer["api_key"] = read_key(path)
            return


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
