"""The bodies of OpenAI's chat completion and completion requests."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Discriminator, Field, StrictBool, StrictInt, Tag, model_validator

from mtplxd.schema import conversation as neutral
from mtplxd.schema.base import (
    MAX_CHOICES,
    MAX_TOP_LOGPROBS,
    Content,
    ConversationRequest,
    GenerationRequest,
    Items,
    RequestObject,
    Role,
    ToolName,
    Unsupported,
    freeform_tool,
    only,
    result_parts,
    turn_of,
)
from mtplxd.schema.conversation import Conversation, PastCall, Turn


class FunctionCall(RequestObject):
    """An earlier call of a tool that takes JSON."""

    name: str = ""
    arguments: Any = Field("", description="A JSON object, or a string that holds one.")


class CustomCall(RequestObject):
    """An earlier call of a tool that takes free text."""

    name: str = ""
    input: str = ""


class ToolCall(RequestObject):
    """A call in an earlier reply."""

    id: str = ""
    function: FunctionCall = FunctionCall()
    custom: CustomCall | None = None

    def call(self) -> PastCall:
        if self.custom:
            return PastCall(self.id, self.custom.name, {neutral.FREEFORM_KEY: self.custom.input})
        return PastCall(
            self.id, self.function.name, neutral.call_arguments(self.function.arguments)
        )


class Message(RequestObject):
    """One message of a chat."""

    role: Role
    content: Content = []
    name: str = Field("", validation_alias=AliasChoices("name", "tool_name"))
    refusal: str = ""
    reasoning_content: str = Field(
        "", validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    tool_calls: Items[ToolCall] = []
    function_call: FunctionCall | None = None
    tool_call_id: str = ""
    images: Annotated[Any, only()] = Field(None, description="Ollama's. Any image is refused.")
    audio: Unsupported = None

    @model_validator(mode="before")
    @classmethod
    def _by_role(cls, data: Any) -> Any:
        match data:
            case {"role": "tool" | "function", "content": content}:
                data = data | {"content": result_parts(content)}
        match data:
            case {"role": role, "tool_calls": [_, *_]} | {"role": role, "function_call": dict()}:
                if role != "assistant":
                    raise ValueError("only an assistant's message can hold calls")
        return data

    def turn(self) -> Turn:
        turn = replace(turn_of(self.role, self.content), name=self.name)
        if turn.role != "assistant":
            return replace(turn, call_id=self.tool_call_id)
        older = [ToolCall(function=self.function_call)] if self.function_call else []
        return replace(
            turn,
            text="\n".join(filter(None, (turn.text, self.refusal))),
            reasoning=self.reasoning_content or turn.reasoning,
            calls=tuple(call.call() for call in (*self.tool_calls, *older)),
        )


class Function(RequestObject):
    """A tool that takes JSON arguments."""

    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: StrictBool = False


class Custom(RequestObject):
    """A tool that takes free text."""

    name: ToolName
    description: str = ""
    format: dict[str, Any] = {}


class Tool(RequestObject):
    """A tool of either kind. In `tool_choice`, the tool to call."""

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
        return neutral.Tool(**dict(self.function))


class AllowedTools(RequestObject):
    """The tools that this reply may call."""

    mode: Literal["auto", "required"] = "auto"
    tools: Items[Tool]


class AllowedToolChoice(RequestObject):
    """A `tool_choice` that allows only some tools."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatRequest(ConversationRequest):
    """The body of /v1/chat/completions."""

    unions: ClassVar = {
        "tool_choice": 'give "auto", "none", "required", {"type": "function", "function": '
        '{"name": …}}, or {"type": "allowed_tools", "allowed_tools": {"mode": …, "tools": […]}}'
    }

    messages: Items[Message] = Field(min_length=1)
    logprobs: StrictBool = False
    top_logprobs: StrictInt = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: Items[Tool] = []
    tool_choice: Tool | AllowedToolChoice | Literal["auto", "none", "required"] = "auto"
    include_reasoning: StrictBool = True

    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def conversation(self) -> Conversation:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        mode, allowed = "required", None
        if isinstance(choice, AllowedToolChoice):
            mode = choice.allowed_tools.mode
            allowed = {tool.tool().name for tool in choice.allowed_tools.tools}
        elif isinstance(choice, Tool):
            allowed, parallel = {choice.tool().name}, False
        else:
            mode = choice
        return self._conversation(
            [message.turn() for message in self.messages],
            tools=[tool.tool() for tool in self.tools],
            tool_mode=mode,
            allowed_tools=allowed,
            parallel_calls=parallel,
        )


Prompt = str | Items[StrictInt]


def _is_batch(prompt: object) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)


class CompletionRequest(GenerationRequest):
    """The body of /v1/completions."""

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

    def num_top_logprobs(self) -> int | None:
        return self.logprobs

    def prompts(self) -> list[Prompt]:
        given: Any = self.prompt
        return given if _is_batch(given) else [given]
