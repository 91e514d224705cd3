"""Every setting, with its default, its bounds and the words that describe it."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from mtplxd.settings.values import (
    AbsolutePath,
    ByteCount,
    Head,
    Key,
    Names,
    Origins,
    SecondsOrOff,
    Text,
    choice,
    words,
)


def _setting(default: object, takes: str, about: str, *, live: bool = False, **bounds: Any) -> Any:
    """`takes` says the bounds in words, for errors, `--help` and the manual."""
    extra: dict[str, Any] = {"takes": takes, "live": live}
    return Field(default, description=about, json_schema_extra=extra, **bounds)


class Fields(BaseModel):
    # Only Settings is ever built, and every command would wait for this one too.
    model_config = ConfigDict(defer_build=True)

    model: Text | None = _setting(
        None, "a hub id or a folder", "The model. The default depends on the back end."
    )
    models: Names = _setting(
        None,
        "off, or hub ids and folders, with commas between",
        "Further models that a request may choose by name. They load on demand.",
    )
    head: Head = _setting(
        None, "auto, none, a hub id or a folder", "The draft head; auto finds the model's own."
    )
    quantize: Annotated[Literal["auto", "none", "8", "4"], choice(off="none")] = _setting(
        "auto",
        "auto, none, 8 or 4",
        "Bits for unquantized weights; auto quantizes the head, and on a CPU the target to 8.",
    )
    kv_bits: Annotated[Literal[8] | None, words(auto=None, off=None, **{"8": 8})] = _setting(
        None, "auto or 8", "Bits for cached keys and values; 8 nearly halves their memory."
    )
    draft_lm_head: Annotated[Literal["auto", "full"], choice()] = _setting(
        "auto", "auto or full", "The drafter's output layer; auto is quantized or reduced."
    )
    trust_remote_code: Annotated[bool, words()] = _setting(
        False, "on or off", "Let a checkpoint run the Python code that it ships."
    )
    context_length: Annotated[int | None, words(auto=None)] = _setting(
        None,
        "auto, or a whole number from 16",
        "A cap on the tokens of a prompt and its reply; auto is the model's own.",
        ge=16,
        le=2**31,
    )
    split: Annotated[Literal["auto", "tensor", "pipeline"], choice()] = _setting(
        "auto",
        "auto, tensor or pipeline",
        "How several ranks share the model; auto is tensor if the model allows it.",
    )
    chat_template: AbsolutePath | None = _setting(
        None, "a path", "A Jinja file that replaces the checkpoint's chat template."
    )

    draft_block_size: Annotated[int | None, words(auto=None, off=0)] = _setting(
        None,
        "auto, or a whole number from 0",
        "Drafts per round, cut to the model's maximum; 0 decodes plainly, auto asks the policy.",
        live=True,
        ge=0,
    )
    draft_top_p: Annotated[float, words()] = _setting(
        1.0,
        "a number above 0, up to 1",
        "Top-p of the drafter. It changes acceptance, never the text.",
        live=True,
        gt=0,
        le=1,
    )
    context_drafts: Annotated[bool, words()] = _setting(
        True, "on or off", "Also draft by copying from the context.", live=True
    )

    adaptive_policy: Annotated[
        Literal["expected_value", "none"] | None, choice(auto=None, off="none")
    ] = _setting(
        None,
        "auto, expected_value or none",
        "How depth is chosen; none stays at the starting depth, and auto is expected_value "
        "unless tune found that drafting does not pay.",
        live=True,
    )
    adaptive_ev_base_depth: Annotated[int | None, words(auto=None)] = _setting(
        None,
        "auto, or a whole number from 0",
        "The starting depth; auto is the tuned one, else the hardware table's, else the model's.",
        live=True,
        ge=0,
    )
    adaptive_ev_warmup_full_depth_cycles: Annotated[int, words(off=0)] = _setting(
        4,
        "a whole number from 0 to 10000",
        "Rounds at the maximum depth after loading.",
        ge=0,
        le=10_000,
    )
    adaptive_ev_exploration_interval: Annotated[int, words()] = _setting(
        16,
        "a whole number from 1 to 1000000",
        "The least number of rounds between probes of another depth.",
        live=True,
        ge=1,
        le=1_000_000,
    )
    adaptive_verify_cost_feedback: Annotated[bool, words()] = _setting(
        True,
        "on or off",
        "Learn what each depth costs; off keeps the tuned or tabled costs.",
        live=True,
    )
    long_context_mtp_depth_policy: Annotated[Literal["auto", "off"], choice(none="off")] = _setting(
        "auto",
        "auto or off",
        "Take the starting depth and the cap from the hardware and the context length.",
    )

    temperature: Annotated[float | None, words(auto=None)] = _setting(
        None,
        "auto, or a number from 0 to 2",
        "Temperature for requests that give none; 0 is greedy, auto is the model's.",
        live=True,
        ge=0,
        le=2,
    )
    top_p: Annotated[float | None, words(auto=None, off=1)] = _setting(
        None,
        "auto, or a number above 0, up to 1",
        "Top-p for requests that give none; auto is the model's.",
        live=True,
        gt=0,
        le=1,
    )
    top_k: Annotated[int | None, words(auto=None, off=0)] = _setting(
        None,
        "auto, or a whole number from 0 to 1000000",
        "Top-k for requests that give none; 0 keeps every token, auto is the model's.",
        live=True,
        ge=0,
        le=1_000_000,
    )
    min_p: Annotated[float | None, words(auto=None, off=0)] = _setting(
        None,
        "auto, or a number from 0 to 1",
        "Min-p for requests that give none; auto is the model's.",
        live=True,
        ge=0,
        le=1,
    )
    repetition_penalty: Annotated[float | None, words(auto=None, off=1)] = _setting(
        None,
        "auto, or a number from 0.01 to 100",
        "Repetition penalty for requests that give none; 1 is off, auto is the model's.",
        live=True,
        ge=0.01,
        le=100,
    )
    presence_penalty: Annotated[float | None, words(auto=None, off=0)] = _setting(
        None,
        "auto, or a number from -2 to 2",
        "Presence penalty for requests that give none; 0 is off, auto is the model's.",
        live=True,
        ge=-2,
        le=2,
    )
    max_reply_tokens: Annotated[int | None, words(auto=None, off=None)] = _setting(
        None,
        "auto, or a whole number from 1",
        "The longest reply for requests that give no limit; auto is the context that remains.",
        live=True,
        ge=1,
        le=2**31,
    )
    thinking: Annotated[bool | None, words(auto=None)] = _setting(
        None,
        "auto, on or off",
        "Whether a reasoning model thinks first; auto leaves it to the chat template.",
        live=True,
    )

    max_running_requests: Annotated[int | None, words(auto=None)] = _setting(
        None,
        "auto, or a whole number from 1 to 64",
        "How many requests share a pass; auto is 16.",
        live=True,
        ge=1,
        le=64,
    )
    prefix_cache_bytes: Annotated[ByteCount | None, words(auto=None, off=0)] = _setting(
        None,
        "auto, or a size such as 0, 500MB or 2GiB",
        "The prefix cache's budget; 0 turns it off, auto is a share of the machine's memory.",
        live=True,
        ge=0,
        le=2**50,
    )
    disk_cache_bytes: Annotated[ByteCount, words(off=0)] = _setting(
        0,
        "a size such as 0, 500MB or 20GiB",
        "The prefix cache's budget on disk, where it stores what users wrote; 0 writes nothing.",
        ge=0,
        le=2**50,
    )
    idle_unload_seconds: SecondsOrOff = _setting(
        None,
        "off (or 0), or seconds up to 31536000",
        "Free the model after this long without a request, and load it again on the next.",
        live=True,
    )

    socket: AbsolutePath | None = _setting(None, "a path", "The daemon's Unix socket.")
    host: Text = _setting(
        "127.0.0.1", "an address", "Where TCP listens. Anything but loopback requires api_key."
    )
    port: Annotated[int | None, words(off=None)] = _setting(
        None,
        "off, or a whole number from 0 to 65535",
        "Also listen on this TCP port; 0 picks a free one.",
        ge=0,
        le=65535,
    )
    api_key: Key | None = _setting(
        None, "ASCII text with no spaces", "The bearer token that TCP clients must send."
    )
    api_key_file: AbsolutePath | None = _setting(
        None, "a path", "A file that holds api_key, which keeps it out of the process list."
    )
    allowed_origins: Origins = _setting(
        None,
        "off, or origins such as http://localhost:3000, with commas between",
        "The browser and desktop apps that may call over TCP.",
    )


def _note(name: str, key: str) -> object:
    extra = Fields.model_fields[name].json_schema_extra
    assert isinstance(extra, dict)
    return extra[key]


LIVE_SETTINGS = tuple(name for name in Fields.model_fields if _note(name, "live"))


def allowed_values(name: str) -> str:
    return str(_note(name, "takes"))


def as_typed(name: str, value: object) -> str:
    """One of `Settings.shown()`'s values in the words that a user would type."""
    if value is None:
        word = allowed_values(name).replace(",", " ").split()[0]
        return word if word in ("auto", "off") else "unset"
    if isinstance(value, list):
        return ",".join(value)
    return ("on" if value else "off") if isinstance(value, bool) else str(value)
