"""The bodies of chat completion and completion requests, and the fields that all dialects share."""

# Pydantic copies mutable defaults.
# ruff: noqa: RUF012

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Discriminator,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    Tag,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from mtplxd.errors import RequestError
from mtplxd.schema import conversation as neutral
from mtplxd.schema.conversation import Answer, Conversation, Effort, PastCall, Turn
from mtplxd.schema.shapes import (
    Content,
    ContentPart,
    Function,
    Items,
    Role,
    Shape,
    Thinking,
    ToolName,
    encodable,
    explain,
    freeform_tool,
    only_allowed,
    turn_of,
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


class FunctionCall(Shape):
    name: str = ""
    arguments: Any = Field("", description="A JSON object, or a string that holds one.")


class CustomCall(Shape):
    name: str = ""
    input: str = ""


class ToolCall(Shape):
    id: str = ""
    function: FunctionCall = FunctionCall()
    custom: CustomCall | None = None

    def call(self) -> PastCall:
        if self.custom:
            return PastCall(self.id, self.custom.name, {neutral.FREEFORM_KEY: self.custom.input})
        return PastCall(
            self.id, self.function.name, neutral.call_arguments(self.function.arguments)
        )


class Message(Shape):
    role: Role
    content: Content = []
    name: str = ""
    reasoning_content: str = Field(
        "", validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    tool_calls: Items[ToolCall] = []
    tool_call_id: str = ""
    images: Items[Any] = Field([], description="Ollama's attachments.", exclude=True)

    def turn(self, param: str) -> Turn:
        parts = [*self.content, *[ContentPart(type="image")] * bool(self.images)]
        turn = turn_of(self.role, enumerate(parts), f"{param}.content")
        if turn.role != "assistant":
            return replace(turn, call_id=self.tool_call_id)
        calls = tuple(call.call() for call in self.tool_calls)
        return replace(turn, reasoning=self.reasoning_content or turn.reasoning, calls=calls)


class Custom(Shape):
    name: ToolName
    description: str = ""
    format: dict[str, Any] = {}


class Tool(Shape):
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None

    @model_validator(mode="after")
    def _is_defined(self) -> Self:
        if not (self.function or self.custom):
            raise ValueError(f'give "{self.type}": {{"name": ...}}')
        return self

    def tool(self) -> neutral.Tool:
        if self.custom:
            return freeform_tool(self.custom.name, self.custom.description, self.custom.format)
        assert self.function
        return self.function.tool()


class AllowedTools(Shape):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Tool]


class AllowedToolChoice(Shape):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatRequest(ConversationRequest):
    unions: ClassVar = {
        "tool_choice": 'give "auto", "none", "required", {"type": "function", "function": '
        '{"name": …}}, or {"type": "allowed_tools", "allowed_tools": {"mode": …, "tools": […]}}'
    }

    messages: Items[Message] = Field(min_length=1)
    logprobs: StrictBool = False
    top_logprobs: StrictInt = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: Items[Tool] = []
    tool_choice: Tool | AllowedToolChoice | Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: StrictBool = True
    continue_final_message: StrictBool | None = Field(
        None, description="Default: if the last message is the assistant's text."
    )
    add_generation_prompt: StrictBool | None = None
    include_reasoning: StrictBool = True

    def rivals(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def conversation(self) -> Conversation:
        tools, choice = [tool.tool() for tool in self.tools], self.tool_choice
        mode, forced = "required", None
        if isinstance(choice, AllowedToolChoice):
            mode = choice.allowed_tools.mode
            tools = only_allowed(tools, (t.tool().name for t in choice.allowed_tools.tools))
        elif isinstance(choice, Tool):
            forced = choice.tool().name
        else:
            mode = choice
        turns = [message.turn(f"messages[{i}]") for i, message in enumerate(self.messages)]
        return self._conversation(
            turns,
            tools=tools,
            tool_mode=mode,
            forced_tool=forced,
            parallel_calls=self.parallel_tool_calls,
            continues=self._continues(turns[-1]),
        )

    def _continues(self, last: Turn) -> bool | None:
        name, wanted = "continue_final_message", self.continue_final_message
        if wanted is None and self.add_generation_prompt is not None:
            name, wanted = "add_generation_prompt", not self.add_generation_prompt
        if wanted and (last.role != "assistant" or last.calls):
            raise RequestError(
                f"{name}: only an assistant's text can be continued; end the messages with one.",
                param=name,
            )
        return wanted


Prompt = str | Items[StrictInt]


def _is_batch(prompt: object) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)


class CompletionRequest(GenerationRequest):
    unions: ClassVar = {
        "prompt": f"give a string, a list of token ids, or a list of up to {MAX_CHOICES} of either"
    }

    prompt: Annotated[
        Annotated[Prompt, Tag("one")]
        | Annotated[Items[Prompt], Field(max_length=MAX_CHOICES), Tag("several")],
        Discriminator(lambda value: "several" if _is_batch(value) else "one"),
    ] = Field(description="Text or token ids, or a list of either; no chat template.")
    max_tokens: StrictInt | None = Field(None, ge=0, description="0 only with echo.")
    logprobs: StrictInt | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: StrictBool = Field(False, description="Start with the prompt, and its log probabilities.")
    suffix: str = Field("", description="The text after the gap that the reply fills.")

    def rivals(self) -> int | None:
        return self.logprobs

    def prompts(self) -> list[Prompt]:
        given: Any = self.prompt
        return given if _is_batch(given) else [given]
