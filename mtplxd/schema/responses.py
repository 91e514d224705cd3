"""OpenAI's Responses API: its request, as a conversation, and the type of its reply."""

import base64
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NotRequired

from pydantic import BeforeValidator, Field, StrictBool, StrictInt, model_validator
from typing_extensions import TypedDict

from mtplxd.schema import conversation as neutral
from mtplxd.schema.base import (
    MAX_TOP_LOGPROBS,
    Content,
    ContentPart,
    ConversationRequest,
    Items,
    Reasoning,
    RequestObject,
    Role,
    ToolName,
    freeform_tool,
    only_allowed,
    turn_of,
)
from mtplxd.schema.conversation import Answer, Conversation, PastCall, Turn
from mtplxd.schema.replies import TimingsObject

_SEALED = "mtplxd:"
_CALLS = ("function_call", "custom_tool_call")
_KNOWN = ("message", "reasoning", "item_reference", *_CALLS, *(f"{c}_output" for c in _CALLS))


def seal(reasoning: str) -> str:
    """`encrypted_content`, for clients that send nothing else back. It is only encoded."""
    return _SEALED + base64.b64encode(reasoning.encode()).decode()


def _unseal(sealed: str) -> str:
    if sealed.startswith(_SEALED):
        with suppress(ValueError):
            return base64.b64decode(sealed.removeprefix(_SEALED)).decode()
    return ""


def flat_name(namespace: str, name: str) -> str:
    """A tool's name for the model, which knows no namespaces."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Item(RequestObject):
    """An item of the input. Those of hosted tools, which never ran here, are skipped."""

    type: str = "message"
    id: str = ""
    role: Role = "user"
    content: Content = []
    summary: Content = []
    encrypted_content: str = ""
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: Any = ""
    input: str = ""
    output: Content = []

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        kind = data.get("type") or ("item_reference" if data.keys() == {"id"} else "message")
        return {**data, "type": kind} if kind in _KNOWN else {"type": kind}

    def turn(self, param: str) -> Turn | None:
        if self.type == "message":
            return turn_of(self.role, enumerate(self.content), f"{param}.content")
        if self.type == "reasoning":
            thought = _text(self.content) or _unseal(self.encrypted_content) or _text(self.summary)
            return Turn("assistant", reasoning=thought) if thought else None
        if self.type in _CALLS:
            arguments = {neutral.FREEFORM_KEY: self.input}
            if self.type == "function_call":
                arguments = neutral.call_arguments(self.arguments)
            call = PastCall(self.call_id, flat_name(self.namespace, self.name), arguments)
            return Turn("assistant", calls=(call,))
        if self.type.removesuffix("_output") in _CALLS:
            return replace(turn_of("tool", enumerate(self.output), ""), call_id=self.call_id)
        return None


def _text(parts: list[ContentPart]) -> str:
    return "\n".join(part.text for part in parts)


class ResponsesTool(RequestObject):
    """A tool's definition, or a namespace of them."""

    type: str = Field("function", description="function, custom or namespace; others are skipped.")
    name: ToolName = ""
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: StrictBool = False
    format: dict[str, Any] = {}
    tools: Items["ResponsesTool"] = []

    @model_validator(mode="before")
    @classmethod
    def _flat(cls, data: Any) -> Any:
        match data:
            case {"function": dict(function)}:  # as chat completions have it
                return {"name": "", **function, "type": "function"}
            case {"type": str(hosted)} if hosted not in ("function", "custom", "namespace"):
                return {"type": hosted}
        return {"name": "", **data} if isinstance(data, dict) else data

    def shown(self) -> dict[str, Any]:
        """The tool as the response lists it, with every field that its type requires."""
        if self.type == "namespace":
            inner = [tool.shown() for tool in self.tools if tool.name]
            return self.model_dump(include={"type", "name", "description"}) | {"tools": inner}
        fields = ["format"] if self.format else []
        if self.type == "function":
            fields = ["parameters", "strict"]
        return self.model_dump(include={"type", "name", "description", *fields})

    def offered(self, namespace: str = "") -> Iterator[tuple[str, str, neutral.Tool]]:
        """Each tool's namespace and own name, and the tool as the model sees it."""
        name = flat_name(namespace, self.name)
        if self.type == "namespace":
            for tool in self.tools:
                yield from tool.offered(self.name)
        elif self.type == "custom":
            yield namespace, self.name, freeform_tool(name, self.description, self.format)
        elif self.type == "function":
            offered = neutral.Tool(name, self.description, self.parameters, self.strict)
            yield namespace, self.name, offered


class ResponsesToolChoice(RequestObject):
    """The tool that the reply must call, or those that it may."""

    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ResponsesTool] = []


class TextFormat(RequestObject):
    """The form of the reply: text, any JSON object, or JSON that follows a schema."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")
    strict: StrictBool = False


class TextOptions(RequestObject):
    """The options for the reply's text."""

    format: TextFormat = TextFormat()


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesRequest(ConversationRequest):
    """The body of /v1/responses."""

    refused = (*ConversationRequest.refused, "prompt")
    unions: ClassVar = {
        "tool_choice": 'give "auto", "none", "required", {"type": "function", "name": …}, '
        'or {"type": "allowed_tools", "mode": …, "tools": […]}'
    }

    n: Literal[1] = 1
    instructions: str | None = None
    input: Annotated[
        Items[Item], BeforeValidator(_as_items, json_schema_input_type=str | list[Item] | None)
    ] = []
    previous_response_id: str | None = None
    store: StrictBool = True
    tools: Items[ResponsesTool] = []
    tool_choice: ResponsesToolChoice | Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: StrictBool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    include: Items[str] = []
    top_logprobs: StrictInt = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    metadata: dict[str, str] = Field({}, max_length=16)

    def num_top_logprobs(self) -> int | None:
        wanted = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if wanted else None

    def offered(self) -> list[tuple[str, str, neutral.Tool]]:
        return [entry for tool in self.tools for entry in tool.offered()]

    def conversation(self) -> Conversation:
        turns = [Turn("system", self.instructions)] if self.instructions else []
        turns += filter(None, (item.turn(f"input[{i}]") for i, item in enumerate(self.input)))
        tools, choice = [tool for *_, tool in self.offered()], self.tool_choice
        mode, forced = "required", None
        if isinstance(choice, str):
            mode = choice
        elif choice.type == "allowed_tools":
            mode = choice.mode
            tools = only_allowed(tools, (t.name for c in choice.tools for *_, t in c.offered()))
        else:
            forced = flat_name(choice.namespace, choice.name)
        format = self.text.format
        answer = Answer(format.definition, format.strict, "text.format")
        return self._conversation(
            turns,
            tools=tools,
            tool_mode=mode,
            forced_tool=forced,
            parallel_calls=self.parallel_tool_calls,
            answer=None if format.type == "text" else answer,
            param="input",
        )


class OutputItem(TypedDict, total=False):
    """A message, a piece of reasoning or a call in the reply."""

    type: Literal["message", "reasoning", "function_call", "custom_tool_call"]
    id: str
    status: str
    role: Literal["assistant"]
    content: list[dict[str, Any]]
    summary: list[dict[str, Any]]
    encrypted_content: str
    call_id: str
    namespace: str
    name: str
    arguments: str
    input: str


class Response(TypedDict):
    """The reply of /v1/responses."""

    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    error: dict[str, str] | None
    incomplete_details: dict[str, str] | None
    output: list[OutputItem]
    usage: dict[str, Any] | None
    timings: NotRequired[TimingsObject]
    # The request, as it was understood.
    instructions: str | None
    previous_response_id: str | None
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    temperature: float | None
    top_p: float | None
    max_output_tokens: int | None
    reasoning: dict[str, Any]
    text: dict[str, Any]
    store: bool
    metadata: dict[str, str]
