"""The bodies of chat completion and completion requests. `null` always means "left out"."""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AliasChoices,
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

from mtplxd.errors import RequestError

MAX_MESSAGES = 4096
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 20

# Only the first fault is reported, and listing them all can hold the GIL for seconds.
_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(fail_fast=True)]

# Fields of OpenAI and other servers that would change the answer, and the values that would not.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "add_generation_prompt": (True,),
    "best_of": (1,),
    "function_call": ("none", "auto", ""),
    "modalities": (["text"],),
    "typical_p": (1,),
    "length_penalty": (1,),
    **dict.fromkeys(
        (
            *("audio", "echo", "suffix", "functions", "web_search_options"),
            *("adapters", "chat_template", "continue_final_message", "use_beam_search"),
            *("min_tokens", "stop_token_ids", "bad_words", "mirostat", "top_a"),
            *("dry_multiplier", "xtc_probability", "grammar", "json_schema", "structured_outputs"),
            *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        ),
        (False, "", [], {}),  # False equals 0
    ),
}


def replace_lone_surrogates(text: str) -> str:
    """JavaScript clients leave half an emoji where they cut a string. No tokenizer takes it."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _stop_list(value: object) -> object:
    strings = [value] if isinstance(value, str) else value
    return [string for string in strings if string != ""] if isinstance(strings, list) else value


def _entry_by_entry(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    """A dict has no `fail_fast`."""
    if not isinstance(value, dict):
        return validate(value)
    return dict(validate({key: item}).popitem() for key, item in value.items())


def _text_parts(value: object) -> object:
    parts = [value] if isinstance(value, str | dict) else value
    if not isinstance(parts, list):
        raise ValueError("give a string or a list of text parts")
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


class _Shape(BaseModel):
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False, populate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


class ContentPart(_Shape):
    type: str = "text"
    text: str = Field("", validation_alias=AliasChoices("text", "refusal"))

    @model_validator(mode="after")
    def _only_text(self) -> Self:
        if self.type not in ("text", "input_text", "output_text", "refusal"):
            raise ValueError(f"this server reads only text; remove the {self.type[:40]!r} part")
        return self


class FunctionCall(_Shape):
    name: str = ""
    arguments: Any = Field("", description="A JSON object, or a string that holds one.")


class ToolCall(_Shape):
    id: str = ""
    function: FunctionCall


class Message(_Shape):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        _List[ContentPart],
        BeforeValidator(_text_parts, json_schema_input_type=str | list[ContentPart] | None),
    ] = []
    name: str = ""
    reasoning_content: str = Field(
        "", validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: _List[ToolCall] = []
    tool_call_id: str = ""


class Function(_Shape):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class Tool(_Shape):
    type: Literal["function"] = "function"
    function: Function


class NamedToolChoice(_Shape):
    type: Literal["function"] = "function"
    function: Function


class JsonSchema(_Shape):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Shape):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError('the type json_schema needs "json_schema": {"schema": {...}}')
        return self


class StreamOptions(_Shape):
    include_usage: StrictBool = False


class GenerationRequest(_Shape):
    """What the two kinds of request share."""

    model: str | None = Field(None, description="Any name gets the loaded model.")
    max_tokens: StrictInt | None = Field(None, ge=1)
    max_completion_tokens: StrictInt | None = Field(None, ge=1)
    temperature: StrictFloat | None = Field(None, ge=0, le=100)
    top_p: StrictFloat | None = Field(None, ge=0, le=1)
    top_k: StrictInt | None = Field(None, ge=-1, description="0 and -1 turn it off.")
    min_p: StrictFloat | None = Field(None, ge=0, le=1)
    repetition_penalty: StrictFloat | None = Field(
        None, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    presence_penalty: StrictFloat | None = Field(None, ge=-2, le=2)
    frequency_penalty: StrictFloat | None = Field(None, ge=-2, le=2)
    logit_bias: Annotated[
        dict[int, Annotated[StrictFloat, Field(ge=-100, le=100)]], WrapValidator(_entry_by_entry)
    ] = {}
    seed: StrictInt | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[
        list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
        Field(max_length=MAX_STOP_STRINGS),
        BeforeValidator(_stop_list, json_schema_input_type=str | list[str] | None),
    ] = []
    response_format: ResponseFormat | None = None
    stream: StrictBool = False
    stream_options: StreamOptions = StreamOptions()
    draft_block_size: Annotated[
        Annotated[StrictInt, Field(ge=0)] | None,
        BeforeValidator(lambda value: None if value == "auto" else value),
    ] = Field(None, description="Drafts per round, and 0 for none. Default: as the settings say.")
    ignore_eos: StrictBool = False
    priority: StrictInt = Field(0, ge=-(2**63), lt=2**63, description="Lower goes first.")

    @classmethod
    def parse(cls, data: object) -> Self:
        """Validate decoded JSON. Raises a RequestError that names the field at fault."""
        if not isinstance(data, dict):
            raise RequestError("The request body must be a JSON object.")
        for name, harmless in _UNSUPPORTED.items():
            if data.get(name) not in (None, *harmless):
                raise RequestError(
                    f"{name}: this value is not supported; leave the field out.",
                    param=name,
                    code="unsupported_parameter",
                )
        try:
            return cls.model_validate(_encodable(data))
        except ValidationError as error:
            raise _explain(error) from None
        except RecursionError:
            raise RequestError("The request body is nested too deeply.") from None


class ChatRequest(GenerationRequest):
    messages: _List[Message] = Field(min_length=1)
    logprobs: StrictBool = False
    top_logprobs: StrictInt = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: _List[Tool] = []
    tool_choice: NamedToolChoice | Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: StrictBool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _bound_messages(cls, data: Any) -> Any:
        # Some templates take quadratic time. The error's code makes an agent shorten its history.
        match data:
            case {"messages": list(messages)} if len(messages) > MAX_MESSAGES:
                raise RequestError(
                    f"messages: send at most {MAX_MESSAGES}; shorten the history.",
                    param="messages",
                    code="context_length_exceeded",
                )
        return data


class CompletionRequest(GenerationRequest):
    prompt: str | _List[StrictInt] = Field(description="Text or token ids; no chat template.")
    logprobs: StrictInt | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    @model_validator(mode="before")
    @classmethod
    def _unwrap_batch_of_one(cls, data: Any) -> Any:
        match data:
            case {"prompt": [str() | list() as prompt]}:
                return {**data, "prompt": prompt}
            case {"prompt": [str() | list(), *_]}:
                raise RequestError("prompt: send one prompt in each request.", param="prompt")
        return data


def _encodable(data: object) -> object:
    text = json.dumps(data, ensure_ascii=False, default=str)
    try:
        text.encode()
    except UnicodeEncodeError:
        return json.loads(replace_lone_surrogates(text))
    return data


def _explain(error: ValidationError) -> RequestError:
    problems = error.errors(include_input=False, include_url=False)
    problem, path = problems[0], problems[0]["loc"]
    message = problem["msg"].removeprefix("Value error, ")
    # The path into a union names its members, which would mean nothing to the caller.
    if path[0] == "tool_choice":
        path = path[:1]
        message = 'give "auto", "none", "required" or {"type": "function", "function": {"name": …}}'
    elif path[0] == "prompt":
        path, message = path[:1], "give a string or a list of token ids"
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in path)[1:]
    return RequestError(f"{param}: {message}.", param=param, code="invalid_value")
