"""The fields that requests share in every dialect, and their bounds."""

# Pydantic copies mutable defaults.
# ruff: noqa: RUF012

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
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
from mtplxd.schema import conversation as neutral
from mtplxd.schema.conversation import Answer, Conversation, Effort, Turn
from mtplxd.schema.shapes import (
    Items,
    Shape,
    Thinking,
    encodable,
    explain,
)
from mtplxd.schema.spellings import respell

MAX_MESSAGES = 4096
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 20
MAX_CHOICES = 128
MAX_BIASES = 300_000  # more than any vocabulary


def refuse_long_history(messages: int, param: str) -> None:
    """Some templates take quadratic time. The error's code makes an agent shorten its history."""
    if messages > MAX_MESSAGES:
        raise RequestError(
            f"{param}: send at most {MAX_MESSAGES} messages; shorten the history.",
            param=param,
            code="context_length_exceeded",
        )


def _stop_list(value: object) -> object:
    strings = [value] if isinstance(value, str) else value
    return [string for string in strings if string != ""] if isinstance(strings, list) else value


def _in_slices(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    """A dict has no `fail_fast`, and validating a large one whole would hold the GIL."""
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
    """vLLM also takes a schema as JSON text."""
    with suppress(ValueError):
        return json.loads(value) if isinstance(value, str) else value
    return value


class JsonSchema(Shape):
    definition: Annotated[dict[str, Any], BeforeValidator(_decoded)] = Field(alias="schema")
    strict: StrictBool = False


class ResponseFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError('the type json_schema needs "json_schema": {"schema": {...}}')
        return self


class StreamOptions(Shape):
    include_usage: StrictBool = False


class GenerationRequest(Shape):
    """What every kind of request shares."""

    refused: ClassVar[tuple[str, ...]] = ()
    unions: ClassVar[dict[str, str]] = {}

    model: str | None = Field(None, description="One of `models`; any other name gets the default.")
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

    @classmethod
    def parse(cls, data: object) -> Self:
        """Validate decoded JSON. Raises a RequestError that names the field at fault."""
        if not isinstance(data, dict):
            raise RequestError("The request body must be a JSON object.")
        try:
            return cls.model_validate(respell(encodable(data), cls.refused))
        except ValidationError as error:
            raise explain(error, data, cls.unions) from None
        except RecursionError:
            raise RequestError("The request body is nested too deeply.") from None

    def answer(self) -> Answer | None:
        format = self.response_format
        if format is None or format.type == "text":
            return None
        if format.type == "json_schema" and format.json_schema:
            return Answer(format.json_schema.definition, format.json_schema.strict)
        return Answer({"type": "object"})

    def rivals(self) -> int | None:
        """How many alternatives each log probability lists. None: none are wanted at all."""
        return None


class ConversationRequest(GenerationRequest):
    """A request in one of the three dialects."""

    refused: ClassVar[tuple[str, ...]] = ("echo", "suffix")

    thinking: Thinking | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _bound_messages(cls, data: Any) -> Any:
        # Before validation, which for so many would be refused as too complex instead.
        match data:
            case {"messages": list(messages)}:
                refuse_long_history(len(messages), "messages")
        return data

    def conversation(self) -> Conversation:
        raise NotImplementedError

    def _conversation(self, turns: Sequence[Turn], **fields: Any) -> Conversation:
        effort = self.reasoning_effort
        shared: dict[str, Any] = {
            "answer": self.answer(),
            "thinking": self.thinking.mode if self.thinking else neutral.thinking_at(effort),
            "effort": effort,
            "variables": self.chat_template_kwargs,
        }
        given = {name: value for name, value in fields.items() if value is not None}
        return Conversation(turns, **shared | given)
