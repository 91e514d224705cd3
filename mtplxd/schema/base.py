"""What the requests of every API are built from: shared fields, content parts and tools."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import PydanticSerializationError, to_json

from mtplxd.errors import RequestError
from mtplxd.schema.aliases import UNSUPPORTED, as_given, resolve_aliases
from mtplxd.schema.conversation import (
    FREEFORM_KEY,
    Answer,
    Conversation,
    Effort,
    ThinkingMode,
    Tool,
    Turn,
)
from mtplxd.schema.images import IMAGE_TYPES, Detail, image_fields

MAX_MESSAGES = 4096
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 20
MAX_CHOICES = 128
MAX_BIASES = 300_000  # more than any vocabulary


# Only the first fault is reported, and listing them all can hold the GIL for seconds.
_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
Role = Literal["system", "developer", "user", "assistant", "tool", "function"]

_TEXT = ("text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text")
_THOUGHT = ("thinking", "reasoning", "redacted_thinking")
# A tool's result may be any JSON, so there a part is told by its type and its payload together.
_PAYLOADS = {
    "text": _TEXT,
    "source": ("image", "document", "search_result"),
    "mimeType": ("image", "audio"),
    "file": ("file",),
    "tool_name": ("tool_reference",),
    "type": ("image_url", "input_image", "input_audio", "input_file"),
}
# Claude Code opens its system prompt with a line that differs in every conversation.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
# What a model is to read. A route refuses those that it does not have.
_INPUTS = (
    *("messages", "input", "prompt", "system", "instructions", "previous_response_id", "tools"),
    *("text", "output_config", "output_format", "echo", "suffix"),
)


class RequestObject(BaseModel):
    """A JSON object in a request. Unknown fields are ignored, and null means left out."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False, populate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


def only(*harmless: object) -> AfterValidator:
    """The check of a field that cannot be honoured, and would change the answer at other values."""

    def check(value: object) -> object:
        if value and value not in harmless:
            raise ValueError(UNSUPPORTED)
        return value

    return AfterValidator(check)


Unsupported = SkipJsonSchema[Annotated[Any, only()]]


def as_parts(value: object) -> object:
    parts = [value] if isinstance(value, str | dict) else value
    if not isinstance(parts, list):
        raise ValueError("give a string or a list of parts")
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def result_parts(value: object) -> object:
    """A tool's result as parts. Any other JSON in it becomes text."""

    def is_part(item: object) -> bool:
        if not isinstance(item, dict):
            return isinstance(item, str)
        return any(key in item and item.get("type") in kinds for key, kinds in _PAYLOADS.items())

    items = value if isinstance(value, list) and any(map(is_part, value)) else [value]
    parts = [item if is_part(item) else json.dumps(item, ensure_ascii=False) for item in items]
    return as_parts([] if value in (None, []) else parts)


def _joined(value: object, separator: str = "") -> object:
    """Text that is itself a list of parts, as Mistral's thinking and a document may be."""
    if not isinstance(value, list):
        return value
    parts = list(map(ContentPart.model_validate, value))
    if any(part.url for part in parts):
        raise ValueError("an image cannot stand here; send it as a part of its own")
    return separator.join(part.text for part in parts)


def _document(part: dict[str, Any]) -> str:
    match part:
        case {"citations": {"enabled": True}}:
            raise ValueError("citations are not supported; leave them out")
        case {"source": {"type": "text", "data": body} | {"type": "content", "content": body}} | {
            "type": "search_result",
            "content": body,
        }:
            keys = (key for key in ("title", "source", "context") if isinstance(part.get(key), str))
            return "\n".join([*(f"{key}: {part[key]}" for key in keys), str(_joined(body, "\n"))])
    raise ValueError("this server cannot read such a document; send it as plain text or images")


class ContentPart(RequestObject):
    """Text, thinking, a document of text, or an image, whose text is a mark for its place."""

    types: ClassVar[tuple[str, ...]] = (*_TEXT, *_THOUGHT)

    type: str
    text: Annotated[str, BeforeValidator(_joined)]
    url: str = Field("", description="An image's data URL. Or as each API gives it.")
    detail: Detail = "auto"

    @model_validator(mode="before")
    @classmethod
    def _readable(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        kind = data.get("type") or "text"
        if kind in ("document", "search_result"):
            return {"type": "text", "text": _document(data)}
        if kind in IMAGE_TYPES:
            return image_fields(data)
        if kind not in cls.types:
            raise ValueError(
                f"this server reads only text and images; remove the {str(kind)[:40]!r} part"
            )
        said = [data[key] for key in ("text", "refusal", "thinking") if key in data]
        if kind in _TEXT and not said:
            raise ValueError('give "text"')
        return data | {
            "type": kind,
            "text": next(filter(None, said), ""),
            "url": "",
            "detail": "auto",
        }


_PARTS = str | list[ContentPart] | None
Content = Annotated[Items[ContentPart], BeforeValidator(as_parts, json_schema_input_type=_PARTS)]
_JSON = _PARTS | dict[str, Any] | list[Any] | float | bool
Result = Annotated[Items[ContentPart], BeforeValidator(result_parts, json_schema_input_type=_JSON)]


def _images_in(value: object, place: str) -> Iterator[tuple[str, ContentPart]]:
    if isinstance(value, ContentPart) and value.url:
        yield place, value
    elif isinstance(value, RequestObject):
        for name in ("system", "messages", "input", "content", "output", "summary"):
            if isinstance(items := vars(value).get(name), list):
                for index, item in enumerate(items):
                    yield from _images_in(item, f"{place}.{name}[{index}]".lstrip("."))


def turn_of(role: Role, parts: Sequence[ContentPart]) -> Turn:
    if role == "assistant":
        thought = "\n".join(part.text for part in parts if part.type in _THOUGHT and part.text)
        return Turn(role, "\n".join(p.text for p in parts if p.type not in _THOUGHT), thought)
    texts = (part.text for part in parts)
    if role in ("system", "developer"):
        return Turn("system", "\n".join(filter(None, (_BILLING.sub("", text) for text in texts))))
    return Turn("user" if role == "user" else "tool", "\n".join(texts))


def described(description: str, **more: object) -> str:
    """A tool's description, and those of its other fields for which templates have no place."""
    lines = (f"{k}: {json.dumps(v, ensure_ascii=False)}" for k, v in more.items() if v)
    return "\n".join(filter(None, [description, *lines]))


def _called_directly(callers: list[str]) -> list[str]:
    if "direct" not in callers:
        raise ValueError('this server runs no code that could call a tool; allow "direct"')
    return callers


Callers = Annotated[Items[str], AfterValidator(_called_directly)]


def freeform_tool(name: str, description: str, format: dict[str, Any]) -> Tool:
    """A custom tool. Its grammar, if it has one, is shown to the model and not enforced."""
    grammar = format.get("grammar", format)  # Chat completions wrap it once more.
    about = "The tool's whole input, as plain text."
    if isinstance(grammar, dict) and (definition := grammar.get("definition")):
        about += f" It must match this {grammar.get('syntax', 'lark')} grammar:\n{definition}"
    properties = {FREEFORM_KEY: {"type": "string", "description": about}}
    parameters = {"type": "object", "properties": properties, "required": [FREEFORM_KEY]}
    return Tool(name, description, parameters, freeform=True)


class Thinking(RequestObject):
    """Anthropic's switch for thinking."""

    # Under `between_tools`, a reply does not think before it starts.
    type: Literal["enabled", "disabled", "adaptive", "between_tools"] = "enabled"

    @property
    def mode(self) -> ThinkingMode:
        return self.type if self.type == "adaptive" else "on" if self.type == "enabled" else "off"


def replace_lone_surrogates(text: str) -> str:
    """Replace the half emoji that JavaScript leaves in a cut string, which no tokenizer takes."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _encodable(data: dict[str, Any]) -> dict[str, Any]:
    try:
        to_json(data, fallback=str)  # Many times faster than json.dumps, which holds the GIL.
    except PydanticSerializationError:
        text = json.dumps(data, ensure_ascii=False, default=str)
        return dict(json.loads(replace_lone_surrogates(text)))
    return data


def _explain(error: ValidationError, given: dict[str, Any], unions: dict[str, str]) -> RequestError:
    """The first fault, as a 400. `unions` has the messages for fields that take several types."""
    problem = error.errors(include_input=False, include_url=False)[0]
    path, message = problem["loc"], problem["msg"].removeprefix("Value error, ")
    if path[0] in unions:
        path, message = path[:1], unions[str(path[0])]
    path = (as_given(str(path[0]), given), *path[1:])
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in path)[1:]
    code = "unsupported_parameter" if message == UNSUPPORTED else "invalid_value"
    return RequestError.at(param, f"{message}.", code)


def refuse_long_history(messages: int, param: str) -> None:
    """Refuse too many messages, as some templates take quadratic time. Agents act on the code."""
    if messages > MAX_MESSAGES:
        raise RequestError.at(
            param,
            f"send at most {MAX_MESSAGES} messages; shorten the history.",
            "context_length_exceeded",
        )


def _stop_list(value: object) -> object:
    strings = [value] if isinstance(value, str) else value
    return [string for string in strings if string != ""] if isinstance(strings, list) else value


def _in_slices(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    """Validate a dict in slices. It has no `fail_fast`, and a large one would hold the GIL."""
    if not isinstance(value, dict):
        return validate(value)
    if len(value) > MAX_BIASES:
        raise ValueError(f"give at most {MAX_BIASES:,} entries")
    valid: dict[object, object] = {}
    entries = iter(value.items())
    while some := dict(islice(entries, min(4096, 1 + len(valid)))):
        valid |= validate(some)
    return valid


def _decoded(value: object) -> object:
    """Decode a schema that is given as JSON text, which vLLM allows."""
    with suppress(ValueError):
        return json.loads(value) if isinstance(value, str) else value
    return value


class JsonSchema(RequestObject):
    """The schema that a reply must follow."""

    definition: Annotated[dict[str, Any], BeforeValidator(_decoded)] = Field(alias="schema")
    description: str = ""
    strict: StrictBool = False


class ResponseFormat(RequestObject):
    """The form of a reply: text, any JSON object, or JSON that follows a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError('the type json_schema needs "json_schema": {"schema": {...}}')
        return self


class StreamOptions(RequestObject):
    """The options of a streamed completion."""

    include_usage: StrictBool = False


class RequestBody(RequestObject):
    """A request's whole body."""

    unions: ClassVar[dict[str, str]] = {}  # the error's message, for each field of several types

    model: str | None = Field(None, description="One of /v1/models. Default: the first there.")

    @classmethod
    def parse(cls, data: object) -> Self:
        """Validate decoded JSON. Raises a RequestError that names the field at fault."""
        if not isinstance(data, dict):
            raise RequestError("The request body must be a JSON object.")
        try:
            return cls.model_validate(cls._in_own_fields(_encodable(data)))
        except ValidationError as error:
            raise _explain(error, data, cls.unions) from None
        except RecursionError:
            raise RequestError("The request body is nested too deeply.") from None

    @classmethod
    def _in_own_fields(cls, data: dict[str, Any]) -> dict[str, Any]:
        return data

    def images(self) -> dict[str, ContentPart]:
        """Each image, by its place in the request."""
        return dict(_images_in(self, ""))


class GenerationRequest(RequestBody):
    """The fields that every request for text has."""

    max_tokens: StrictInt | None = Field(None, ge=1, description="Or max_output_tokens.")
    max_completion_tokens: StrictInt | None = Field(None, ge=1)
    n: StrictInt = Field(1, ge=1, le=MAX_CHOICES, description="Replies to each prompt.")
    temperature: StrictFloat | None = Field(None, ge=0, le=100)
    top_p: StrictFloat | None = Field(None, ge=0, le=1)
    top_k: StrictInt | None = Field(None, ge=-1, description="0 and -1 turn it off.")
    min_p: StrictFloat | None = Field(None, ge=0, le=1)
    repetition_penalty: StrictFloat | None = Field(None, ge=0.01, le=100)
    presence_penalty: StrictFloat | None = Field(None, ge=-2, le=2)
    frequency_penalty: StrictFloat | None = Field(None, ge=-2, le=2)
    logit_bias: Annotated[
        dict[int, Annotated[StrictFloat, Field(ge=-100, le=100)]], WrapValidator(_in_slices)
    ] = {}
    seed: StrictInt | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[
        list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
        Field(max_length=MAX_STOP_STRINGS, description="Or stop_sequences."),
        BeforeValidator(_stop_list, json_schema_input_type=str | list[str] | None),
    ] = []
    stop_token_ids: Items[StrictInt] = []
    include_stop_str_in_output: StrictBool = False
    response_format: ResponseFormat | None = None
    stream: StrictBool = False
    stream_options: StreamOptions = StreamOptions()
    draft_block_size: Annotated[
        Annotated[StrictInt, Field(ge=0)] | None,
        BeforeValidator(lambda value: None if value == "auto" else value),
    ] = Field(None, description="Drafts per round, and 0 for none. Default: as the settings say.")
    ignore_eos: StrictBool = False
    priority: StrictInt = Field(0, ge=-(2**63), lt=2**63, description="Lower goes first.")
    cache_salt: str = Field("", description="Requests with different salts share no cached text.")

    @classmethod
    def _in_own_fields(cls, data: dict[str, Any]) -> dict[str, Any]:
        return resolve_aliases(data, (name for name in _INPUTS if name not in cls.model_fields))

    def answer(self) -> Answer | None:
        format = self.response_format
        if format is None or format.type == "text":
            return None
        if format.type == "json_schema" and (given := format.json_schema):
            return Answer(given.definition, given.strict, description=given.description)
        return Answer({"type": "object"})

    def num_top_logprobs(self) -> int | None:
        """The alternatives to list for each token, or None for no log probabilities at all."""
        return None


class ConversationRequest(GenerationRequest):
    """A request that holds a conversation: chat completions, Messages or Responses."""

    system: Content = []
    instructions: str | None = None
    parallel_tool_calls: StrictBool = True
    continue_final_message: StrictBool | None = Field(
        None, description="Default: if the last message is the assistant's text."
    )
    add_generation_prompt: StrictBool | None = None
    thinking: Thinking | None = None
    thinking_budget: StrictInt | None = Field(None, ge=-1, description="In tokens; -1 is no limit.")
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _bound_messages(cls, data: Any) -> Any:
        # Before validation, which for so many would be refused as too complex instead.
        if isinstance(data, dict) and isinstance(messages := data.get("messages"), list):
            refuse_long_history(len(messages), "messages")
        return data

    def conversation(self) -> Conversation:
        raise NotImplementedError

    def _conversation(self, turns: Sequence[Turn], **fields: Any) -> Conversation:
        rules = (turn_of("system", self.system), Turn("system", self.instructions or ""))
        turns = [*(turn for turn in rules if turn.text), *turns]
        effort, thinking = self.reasoning_effort, self.thinking.mode if self.thinking else None
        if effort and not thinking:
            thinking = "off" if effort in ("none", "minimal") else "on"
        shared: dict[str, Any] = {
            "parallel_calls": self.parallel_tool_calls,
            "answer": self.answer(),
            "thinking": thinking,
            "effort": effort,
            "variables": self.chat_template_kwargs,
            "continues": self._continues(turns[-1]) if turns else None,
        }
        given = {name: value for name, value in fields.items() if value is not None}
        return Conversation(turns, **shared | given)

    def _continues(self, last: Turn) -> bool | None:
        name, wanted = "continue_final_message", self.continue_final_message
        if wanted is None and self.add_generation_prompt is not None:
            name, wanted = "add_generation_prompt", not self.add_generation_prompt
        if wanted and (last.role != "assistant" or last.calls):
            raise RequestError.at(
                name, "only an assistant's text can be continued; end the messages with one."
            )
        return wanted
