"""What the request bodies of every dialect are built from. `null` always means "left out"."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticSerializationError, to_json

from mtplxd.errors import RequestError
from mtplxd.schema.conversation import FREEFORM_KEY, Attachment, Effort, ThinkingMode, Tool, Turn
from mtplxd.schema.spellings import as_given

# Only the first fault is reported, and listing them all can hold the GIL for seconds.
_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
Role = Literal["system", "developer", "user", "assistant", "tool", "function"]

_TEXT = ("text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text")
_THOUGHT = ("thinking", "reasoning", "redacted_thinking")


class Shape(BaseModel):
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False, populate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


def as_parts(value: object) -> object:
    parts = [value] if isinstance(value, str | dict) else value
    if not isinstance(parts, list):
        raise ValueError("give a string or a list of parts")
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def _joined(value: object) -> object:
    """Mistral's thinking is a list of parts in its turn."""
    if not isinstance(value, list):
        return value
    return "".join(str(part.get("text", "")) for part in value if isinstance(part, dict))


class ContentPart(Shape):
    """Text, thinking, or an attachment, of which only the type is kept."""

    type: str = "text"
    text: Annotated[str, BeforeValidator(_joined)] = Field(
        "", validation_alias=AliasChoices("text", "refusal", "thinking")
    )


Content = Annotated[
    Items[ContentPart],
    BeforeValidator(as_parts, json_schema_input_type=str | list[ContentPart] | None),
]


def turn_of(role: Role, parts: Iterable[tuple[int, ContentPart]], param: str) -> Turn:
    """`parts` come with their places in the list that `param` names."""
    texts, thoughts, attachment = [], [], None
    for index, part in parts:
        if part.type in _TEXT:
            texts.append(part.text)
        elif part.type in _THOUGHT:
            thoughts.append(part.text)
        else:
            kind = part.type[:40]
            attachment = attachment or Attachment(kind, f"{param}[{index}]")
            noun = kind.removeprefix("input_").removesuffix("_url")
            texts.append(f"[{noun} left out: this model reads only text]")
    text = "\n".join(texts)
    if role == "assistant":
        return Turn(role, text, "\n".join(filter(None, thoughts)))
    if role == "user":
        return Turn(role, text, attachment=attachment)
    return Turn("tool" if role in ("tool", "function") else "system", text)


class Function(Shape):
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: StrictBool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


def freeform_tool(name: str, description: str, format: dict[str, Any]) -> Tool:
    """A custom tool. Its grammar, if it has one, is shown to the model and not enforced."""
    grammar = format.get("grammar", format)  # Chat completions wrap it once more.
    about = "The tool's whole input, as plain text."
    if isinstance(grammar, dict) and (definition := grammar.get("definition")):
        about += f" It must match this {grammar.get('syntax', 'lark')} grammar:\n{definition}"
    properties = {FREEFORM_KEY: {"type": "string", "description": about}}
    parameters = {"type": "object", "properties": properties, "required": [FREEFORM_KEY]}
    return Tool(name, description, parameters, freeform=True)


def only_allowed(tools: Sequence[Tool], names: Iterable[str]) -> list[Tool]:
    allowed = set(names)
    if unknown := sorted(allowed - {tool.name for tool in tools}):
        raise RequestError(f"tool_choice: {unknown[0]} is not in tools.", param="tool_choice")
    return [tool for tool in tools if tool.name in allowed]


class Thinking(Shape):
    type: Literal["enabled", "disabled", "adaptive"] = "enabled"

    @property
    def mode(self) -> ThinkingMode:
        return "on" if self.type == "enabled" else "off" if self.type == "disabled" else self.type


class Reasoning(Shape):
    effort: Effort | None = None
    summary: str | None = None


def replace_lone_surrogates(text: str) -> str:
    """JavaScript clients leave half an emoji where they cut a string. No tokenizer takes it."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def encodable(data: dict[str, Any]) -> dict[str, Any]:
    try:
        to_json(data, fallback=str)  # Many times faster than json.dumps, which holds the GIL.
    except PydanticSerializationError:
        text = json.dumps(data, ensure_ascii=False, default=str)
        return dict(json.loads(replace_lone_surrogates(text)))
    return data


def explain(error: ValidationError, given: dict[str, Any], unions: dict[str, str]) -> RequestError:
    """The path into a union names its members, so `unions` has what to say of each instead."""
    problem = error.errors(include_input=False, include_url=False)[0]
    path, message = problem["loc"], problem["msg"].removeprefix("Value error, ")
    if path[0] in unions:
        path, message = path[:1], unions[str(path[0])]
    path = (as_given(str(path[0]), given), *path[1:])
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in path)[1:]
    return RequestError(f"{param}: {message}.", param=param, code="invalid_value")
