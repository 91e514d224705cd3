"""A conversation, independent of any API. Each API's request translates to this."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# `adaptive` thinks unless the `thinking` setting says otherwise.
ThinkingMode = Literal["on", "off", "adaptive"]

# A tool that takes free text is offered to the model as a function of this one string.
FREEFORM_KEY = "input"


@dataclass(frozen=True)
class PastCall:
    """A tool call in an earlier reply."""

    id: str
    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Turn:
    """One message of a conversation."""

    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    reasoning: str = ""
    calls: tuple[PastCall, ...] = ()
    call_id: str = ""  # of a tool's result
    name: str = ""  # of the speaker, or of the tool


@dataclass(frozen=True)
class Tool:
    """A tool that the model may call. A `freeform` one takes text, and not JSON."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    strict: bool = False
    freeform: bool = False
    deferred: bool = False  # It is not listed, and a later turn holds its definition.

    def definition(self) -> str:
        shown = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return json.dumps(shown, ensure_ascii=False)


@dataclass(frozen=True)
class Answer:
    """The JSON Schema of a reply. Unless it is strict, part of it may go unenforced."""

    schema: Mapping[str, Any]
    strict: bool = False
    param: str = "response_format"
    description: str = ""


@dataclass(frozen=True)
class Conversation:
    """The turns so far, and what the reply to them may hold."""

    turns: Sequence[Turn]
    tools: Sequence[Tool] = ()
    tool_mode: Literal["auto", "none", "required"] = "auto"
    allowed_tools: Collection[str] | None = None  # None: all of them
    parallel_calls: bool = True
    answer: Answer | None = None
    thinking: ThinkingMode | None = None
    effort: Effort | None = None
    keeps_thinking: bool | None = None  # of the replies before the last question
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    continues: bool | None = None  # None: if the last turn is an assistant's text
    param: str = "messages"  # the field that held the turns


def call_arguments(written: object) -> dict[str, Any]:
    """A call's arguments as an object. Those that were cut or malformed are kept as they stand."""
    if isinstance(written, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(written.strip() or "{}", strict=False)
            json.dumps(value, allow_nan=False)
            written = value
    if isinstance(written, dict):
        return written
    return {} if written is None else {"arguments": written}
