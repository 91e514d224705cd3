"""The bodies of OpenAI's chat completion and completion requests."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Discriminator, Field, StrictBool, StrictInt, Tag, model_validator

from mtplxd.errors import RequestError
from mtplxd.schema import conversation as neutral
from mtplxd.schema.base import (
    MAX_CHOICES,
    MAX_TOP_LOGPROBS,
    Content,
    ContentPart,
    ConversationRequest,
    Function,
    GenerationRequest,
    Items,
    RequestObject,
    Role,
    ToolName,
    freeform_tool,
    only_allowed,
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
        return self.function.tool()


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
    parallel_tool_calls: StrictBool = True
    continue_final_message: StrictBool | None = Field(
        None, description="Default: if the last message is the assistant's text."
    )
    add_generation_prompt: StrictBool | None = None
    include_reasoning: StrictBool = True

    def num_top_logprobs(self) -> int | None:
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
            raise RequestError.at(
                name, "only an assistant's text can be continued; end the messages with one."
            )
        return wanted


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
