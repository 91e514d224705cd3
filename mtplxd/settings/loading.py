"""Settings from flags, then variables, then the config file."""

from pathlib import Path

from pydantic_settings import EnvSettingsSource

from mtplxd import paths
from mtplxd.settings.file import read_config
from mtplxd.settings.model import Settings, Source, parse_value, setting_name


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
            import structlog  # Slow to import, and a command's --help imports this module.

            structlog.get_logger().info(f"{flag_name(name)} overrides {variable_name(name)}")
    return Settings.from_layers(layers)


def read_variables() -> dict[str, str]:
    """The MTPLX_* variables that name a setting and are not blank, by setting."""
    return {name: text for name, text in EnvSettingsSource(Settings)().items() if text.strip()}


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
