"""Every setting with its default and its bounds, where its value came from, and live changes."""

import difflib
import ipaddress
import reprlib
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError

from mtplxd.errors import RequestError, UsageError
from mtplxd.settings.values import (
    AbsolutePath,
    AutoOrOff,
    ByteCount,
    Head,
    Key,
    Names,
    Number,
    Origins,
    Quantize,
    SecondsOrOff,
    Switch,
    Text,
    words,
)

Source = Literal["live", "flag", "variable", "file", "default"]
# The settings that are about the default model only, and not the others that a daemon serves.
MODEL_SETTINGS = ("model", "head", "chat_template")


def _setting(default: object, about: str, takes: str = "", *, live: bool = False) -> Any:
    """`takes` says the allowed values in words. A number or a switch needs none."""
    return Field(default, description=about, json_schema_extra={"takes": takes, "live": live})


_live = partial(_setting, live=True)


class Settings(BaseModel):
    """The values in force. `Settings(...)` reads only its arguments; see `load_settings`."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True
    )

    model: Text | None = _setting(
        None, "The model. The default depends on the back end.", "a hub id or a folder"
    )
    models: Names = _setting(
        "auto",
        "Further models that a request may choose by name; auto is every downloaded one.",
        "off, or auto, hub ids and folders, with commas between",
    )
    head: Head = _setting(
        None, "The drafter; auto finds the model's own.", "auto, none, a hub id or a folder"
    )
    quantize: Quantize = _setting(
        "auto",
        "Bits for unquantized weights; auto quantizes the drafter, and on a CPU the target to 8.",
        "auto, none, 8 or 4",
    )
    kv_bits: Annotated[Literal[8] | None, words({"8": 8}, auto=None, off=None)] = _setting(
        None, "Bits for cached keys and values; 8 nearly halves their memory.", "auto or 8"
    )
    draft_lm_head: Annotated[Literal["auto", "full"], words()] = _setting(
        "auto", "The drafter's output layer; auto is quantized or reduced.", "auto or full"
    )
    trust_remote_code: Switch = _setting(
        False, "Let a checkpoint run the Python code that it ships."
    )
    context_length: Annotated[int | None, Number(16, 2**31, auto=None)] = _setting(
        None,
        "A cap on the tokens of a prompt and its reply; auto is the model's own, if memory allows.",
    )
    split: Annotated[Literal["auto", "tensor", "pipeline"], words()] = _setting(
        "auto",
        "How several ranks share the model; auto is tensor if the model allows it.",
        "auto, tensor or pipeline",
    )
    chat_template: AbsolutePath | None = _setting(
        None, "A Jinja file that replaces the checkpoint's chat template.", "a path"
    )

    draft_block_size: Annotated[int | None, Number(0, auto=None, off=0)] = _live(
        None,
        "Drafts per round, cut to the model's maximum; 0 decodes plainly, auto asks the policy.",
    )
    draft_top_p: Annotated[float, Number(0, 1, above=True)] = _live(
        1.0, "Top-p of the drafter. It changes acceptance, never the text."
    )
    context_drafts: Switch = _live(True, "Also draft n-grams from the context.")

    adaptive_policy: Annotated[
        Literal["expected_value", "none"] | None,
        words({"0": "none", "expected-value": "expected_value"}, auto=None, off="none"),
    ] = _live(
        None,
        "How depth is chosen; none stays at the starting depth, and auto is expected_value "
        "unless tune found that drafting does not pay.",
        "auto, expected_value or none",
    )
    adaptive_ev_base_depth: Annotated[int | None, Number(0, auto=None)] = _live(
        None,
        "The starting depth; auto is the tuned one, else the hardware table's, else the model's.",
    )
    adaptive_ev_warmup_full_depth_cycles: Annotated[int, Number(0, 10_000, off=0)] = _setting(
        4, "Rounds at the maximum depth after loading."
    )
    adaptive_ev_exploration_interval: Annotated[int, Number(1, 1_000_000)] = _live(
        16, "The least number of rounds between probes of another depth."
    )
    adaptive_verify_cost_feedback: Switch = _live(
        True, "Learn what each depth costs; off keeps the tuned or tabled costs."
    )
    long_context_mtp_depth_policy: AutoOrOff = _setting(
        "auto",
        "Take the starting depth and the cap from the hardware and the context length.",
        "auto or off",
    )

    temperature: Annotated[float | None, Number(0, 2, auto=None)] = _live(
        None, "Temperature for requests that give none; 0 is greedy, auto is the model's."
    )
    top_p: Annotated[float | None, Number(0, 1, above=True, auto=None, off=1)] = _live(
        None, "Top-p for requests that give none; auto is the model's."
    )
    top_k: Annotated[int | None, Number(0, 1_000_000, auto=None, off=0)] = _live(
        None, "Top-k for requests that give none; 0 keeps every token, auto is the model's."
    )
    min_p: Annotated[float | None, Number(0, 1, auto=None, off=0)] = _live(
        None, "Min-p for requests that give none; auto is the model's."
    )
    repetition_penalty: Annotated[float | None, Number(0.01, 100, auto=None, off=1)] = _live(
        None, "Repetition penalty for requests that give none; 1 is off, auto is the model's."
    )
    presence_penalty: Annotated[float | None, Number(-2, 2, auto=None, off=0)] = _live(
        None, "Presence penalty for requests that give none; 0 is off, auto is the model's."
    )
    max_reply_tokens: Annotated[int | None, Number(1, 2**31, auto=None, off=None)] = _live(
        None, "The longest reply for requests that give no limit; auto is the context that remains."
    )
    max_image_tokens: Annotated[int | None, Number(16, 2**20, auto=None)] = _live(
        None, "The most tokens that one image becomes; auto depends on the model and the back end."
    )
    thinking: Annotated[bool | None, words(auto=None)] = _live(
        None,
        "Whether a reasoning model thinks first; auto leaves it to the chat template.",
        "auto, on or off",
    )
    thinking_budget: Annotated[int | None, Number(0, 2**31, off=None)] = _live(
        None, "The most tokens of thinking, for requests that give no budget."
    )

    max_running_requests: Annotated[int | None, Number(1, 64, auto=None)] = _live(
        None, "How many requests share a pass; auto is 16."
    )
    prefix_cache_bytes: Annotated[ByteCount | None, words(auto=None, off=0)] = _live(
        None,
        "The prefix cache's budget; 0 turns it off, auto is the memory that is free.",
        "auto, or a size such as 0, 500MB or 2GiB",
    )
    disk_cache_bytes: Annotated[ByteCount, words(off=0)] = _setting(
        0,
        "The prefix cache's budget on disk, where it stores what users wrote; 0 writes nothing.",
        "a size such as 0, 500MB or 20GiB",
    )
    idle_unload_seconds: SecondsOrOff = _live(
        None,
        "Free the model after this long without a request, and load it again on the next.",
        "off (or 0), or seconds up to 31536000",
    )

    socket: AbsolutePath | None = _setting(None, "The daemon's Unix socket.", "a path")
    host: Text = _setting(
        "127.0.0.1", "Where TCP listens. Anything but loopback requires api_key.", "an address"
    )
    port: Annotated[int | None, Number(0, 65535, off=None)] = _setting(
        None, "Also listen on this TCP port; 0 picks a free one."
    )
    api_key: Key | None = _setting(
        None, "The bearer token that TCP clients must send.", "ASCII text with no spaces"
    )
    api_key_file: AbsolutePath | None = _setting(
        None, "A file that holds api_key, which keeps it out of the process list.", "a path"
    )
    allowed_origins: Origins = _setting(
        None,
        "The browser and desktop apps that may call over TCP.",
        "off, or origins such as http://localhost:3000, with commas between",
    )

    _sources: dict[str, Source] = PrivateAttr(default_factory=dict)
    # For each live change, the value that undoing it brings back.
    _before_live: dict[str, object] = PrivateAttr(default_factory=dict)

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

    @property
    def listed_models(self) -> list[str]:
        """The hub ids and folders in `models`."""
        return [] if self.models == "auto" else [n for n in self.models or () if n != "auto"]

    @property
    def allows_downloaded(self) -> bool:
        """Whether a request may choose any downloaded model."""
        return self.models == "auto" or "auto" in (self.models or ())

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


_NOTES: dict[str, Any] = {name: f.json_schema_extra for name, f in Settings.model_fields.items()}
LIVE_SETTINGS = tuple(name for name, notes in _NOTES.items() if notes["live"])
# The live settings that change only the speed, and never the text.
DRAFTING_SETTINGS = tuple(
    name for name in LIVE_SETTINGS if name.startswith(("draft_", "context_drafts", "adaptive_"))
)


def allowed_values(name: str) -> str:
    """The values that a setting takes, in words, for errors, `--help` and the manual."""
    field = Settings.model_fields[name]
    for rule in field.metadata:
        if isinstance(rule, Number):
            return rule.describe(whole=int in (field.annotation, *get_args(field.annotation)))
    return _NOTES[name]["takes"] or "on or off"


def as_typed(name: str, value: object) -> str:
    """One of `Settings.shown()`'s values in the words that a user would type."""
    if value is None:
        word = allowed_values(name).replace(",", " ").split()[0]
        return word if word in ("auto", "off") else "unset"
    if isinstance(value, list):
        return ",".join(value)
    return ("on" if value else "off") if isinstance(value, bool) else str(value)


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
