"""The settings in force: where each came from, and changes while the daemon runs."""

import difflib
import ipaddress
import reprlib
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import PrivateAttr, ValidationError
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from mtplxd.errors import RequestError, UsageError
from mtplxd.settings.fields import LIVE_SETTINGS, Fields, allowed_values

Source = Literal["live", "flag", "variable", "file", "default"]
# These are about one model, and the others that a daemon serves do without them.
MODEL_SETTINGS = ("model", "head", "chat_template")


class Settings(BaseSettings, Fields):
    """Values in force. `Settings(...)` reads only its arguments; see `load_settings`."""

    model_config = SettingsConfigDict(
        env_prefix="MTPLX_",
        extra="forbid",
        frozen=True,
        defer_build=False,
        allow_inf_nan=False,
        hide_input_in_errors=True,
    )

    _sources: dict[str, Source] = PrivateAttr(default_factory=dict)
    # For each live change, the value that undoing it brings back.
    _before_live: dict[str, object] = PrivateAttr(default_factory=dict)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        *others: PydanticBaseSettingsSource,
        **named: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # load_settings reads each source by itself, so that it can say where a value came from.
        return (init_settings,)

    @classmethod
    def from_layers(cls, layers: Mapping[Source, Mapping[str, object]]) -> Self:
        """Merge values that have been through `parse_value`. Later layers win."""
        merged: dict[str, Any] = {k: v for layer in layers.values() for k, v in layer.items()}
        settings = cls(**merged)
        settings._sources = {name: source for source, layer in layers.items() for name in layer}
        return settings

    def source(self, name: str) -> Source:
        """Where the value in force came from."""
        if name in self._before_live:
            return "live"
        return self._sources.get(name, "default")

    def shown(self) -> dict[str, Any]:
        """Every value, ready for JSON, with the API key masked."""
        return self.model_dump(mode="json")

    def with_changes(self, changes: Mapping[str, object]) -> Self:
        """A copy with all of the live changes, or RequestError. None undoes a live change."""
        values, before = {}, dict(self._before_live)
        for key, value in changes.items():
            name = setting_name(key)
            if name not in LIVE_SETTINGS:
                raise RequestError(
                    f"{name} cannot change while the daemon runs. "
                    "Set it in config.toml or as a flag, and restart the daemon.",
                    param=name,
                )
            if value is not None:
                values[name] = parse_value(name, value)
                before.setdefault(name, getattr(self, name))
            elif name in before:
                values[name] = before.pop(name)
        changed = self.model_copy(update=values)
        changed._before_live = before
        return changed

    def for_another_model(self, name: str) -> Self:
        """A copy for a model other than `model`, without what was meant for that one alone."""
        head = "none" if self.head == "none" else None
        return self.model_copy(update={"model": name, "head": head, "chat_template": None})

    def check_listening(self) -> None:
        """Refuse a TCP set-up that is unsafe or would do nothing. Only a server needs this."""
        if not is_loopback(self.host) and self.api_key is None:
            raise UsageError(
                f"host {self.host} can be reached from other machines, so it requires api_key. "
                "Set MTPLX_API_KEY or --api-key-file, or leave host out."
            )
        if "*" in (self.allowed_origins or "").split(",") and self.api_key is None:
            raise UsageError(
                "allowed_origins * lets every web page call the daemon, so it requires api_key. "
                "Set one, or name the origins."
            )
        if not is_loopback(self.host) and self.port is None:
            raise UsageError(f"host {self.host} has no effect without a port. Add --port.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def setting_name(key: str) -> str:
    """The setting that a key names, in any letter case and with `-` for `_`."""
    name = key.strip().lower().replace("-", "_")
    if name in Settings.model_fields:
        return name
    known = {setting: setting for setting in Settings.model_fields} | {"depth": "draft_block_size"}
    nearest = difflib.get_close_matches(name[:80].removeprefix("mtplx_"), known, n=1, cutoff=0.5)
    advice = f"Did you mean {known[nearest[0]]}?" if nearest else "See `mtplxd serve --help`."
    raise RequestError(f"There is no setting {key[:80]!r}. {advice}", param=key[:80])


def parse_value(name: str, value: object, label: str | None = None) -> object:
    """One setting's value in its own type. `label` is the name as the user wrote it."""
    given: dict[str, Any] = {name: value}
    try:
        return getattr(Settings(**given), name)
    except (ValidationError, OverflowError):
        wrong = "" if name == "api_key" else f", not {reprlib.repr(value)}"
        message = f"{label or name} must be {allowed_values(name)}{wrong}."
        raise RequestError(message, param=name) from None
