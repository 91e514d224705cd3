"""OpenAI's Responses API: its request, as a conversation, and the type of its reply."""

import base64
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NotRequired

from pydantic import AliasChoices, BeforeValidator, Field, StrictBool, StrictInt, model_validator
from typing_extensions import TypedDict

from mtplxd.schema import conversation as neutral
from mtplxd.schema.base import (
    MAX_TOP_LOGPROBS,
    Callers,
    Content,
    ContentPart,
    ConversationRequest,
    Items,
    RequestObject,
    Result,
    Role,
    ToolName,
    Unsupported,
    described,
    freeform_tool,
    only,
    turn_of,
)
from mtplxd.schema.builtin_tools import ARGUMENT_FIELDS, OPENAI_TOOLS
from mtplxd.schema.conversation import Answer, Conversation, Effort, PastCall, Turn
from mtplxd.schema.replies import TimingsObject

_SEALED = "mtplxd:"
_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
_OTHERS = ("message", "reasoning", "item_reference", "additional_tools", "configuration_update")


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


class ResponsesTool(RequestObject):
    """A tool's definition, or a namespace of them."""

    type: str = Field(
        "function", description="Or custom, namespace, shell, apply_patch or tool_search."
    )
    name: ToolName = ""
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    output_schema: dict[str, Any] = {}
    strict: StrictBool = False
    format: dict[str, Any] = {}
    tools: Items["ResponsesTool"] = []
    defer_loading: StrictBool = False
    allowed_callers: Callers = ["direct"]
    environment: Annotated[Any, only({"type": "local"}, {"type": "local", "skills": []})] = None
    execution: str = ""

    @model_validator(mode="before")
    @classmethod
    def _flat(cls, data: Any) -> Any:
        match data:
            case {"function": dict(function)}:  # as chat completions have it
                return {"name": "", **function, "type": "function"}
            case {"type": "shell" | "apply_patch" as kind}:
                return data | OPENAI_TOOLS[kind] | {"name": kind, "strict": True}
            case {"type": "tool_search", "execution": "client"}:
                return data | {"name": "tool_search"}
            case {"type": "tool_search"}:  # All tools get listed, so it has nothing to find.
                return {key: value for key, value in data.items() if key != "name"}
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                advice = ' (in Codex, set web_search = "disabled")' * (kind == "web_search")
                raise ValueError(f"this server has no tool {kind[:40]!r}; leave it out{advice}")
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

    def offered(self, namespace: str = "") -> Iterator[tuple[str, "ResponsesTool", neutral.Tool]]:
        """Each tool's namespace, its definition, and the tool as the model sees it."""
        name = flat_name(namespace, self.name)
        about = described(self.description, output_schema=self.output_schema)
        if self.type == "namespace":
            for space, own, tool in (e for inner in self.tools for e in inner.offered(self.name)):
                yield space, own, replace(tool, description=f"{about}\n{tool.description}".strip())
                about = ""  # once, with the first tool
        elif self.name:
            tool = neutral.Tool(name, about, self.parameters, self.strict)
            tool = freeform_tool(name, about, self.format) if self.type == "custom" else tool
            yield namespace, self, replace(tool, deferred=self.defer_loading)


class Reasoning(RequestObject):
    """The options for thinking."""

    effort: Effort | None = None
    summary: str | None = Field(None, validation_alias=AliasChoices("summary", "generate_summary"))
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Annotated[str, only("standard")] = "standard"
    experimental: Unsupported = None


class TextFormat(RequestObject):
    """The form of the reply: text, any JSON object, or JSON that follows a schema."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    description: str = ""
    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")
    strict: StrictBool = False


class TextOptions(RequestObject):
    """The options for the reply's text."""

    format: TextFormat = TextFormat()


class Item(RequestObject):
    """An item of the input."""

    type: str = "message"
    id: str = ""
    role: Role = "user"
    author: str = ""
    content: Content = []
    summary: Content = []
    encrypted_content: str = ""
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: Any = ""
    input: str = ""
    output: Result = []
    tools: Items[ResponsesTool] = []
    reasoning: Reasoning = Reasoning()
    text: TextOptions | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_known(cls, data: Any) -> Any:
        """The calls of built-in tools become those of functions."""
        if not isinstance(data, dict):
            return data
        kind = str(data.get("type") or ("item_reference" if data.keys() == {"id"} else "message"))
        match kind.partition("_call"):
            case tool, "_call", "" if tool in ARGUMENT_FIELDS:
                arguments = data.get(ARGUMENT_FIELDS[tool])
                return data | {"type": "function_call", "name": tool, "arguments": arguments}
            case "shell", _, "_output":
                kind = "function_call_output"
            case "apply_patch", _, "_output":
                output = {key: data[key] for key in ("status", "output") if data.get(key)}
                return data | {"type": "function_call_output", "output": output}
            case "agent_message", _, _:  # Codex's, from one of its agents to another
                kind = "message"
            case "configuration_update", _, _ if data.get("tools"):
                raise ValueError("its tools are not supported; send an additional_tools item")
        if kind not in (*_CALLS, *_RESULTS, *_OTHERS):
            raise ValueError(f"this server cannot read the item {kind[:40]!r}; leave it out")
        return data | {"type": kind}

    def turn(self) -> Turn | None:
        name = flat_name(self.namespace, self.name)
        if self.type == "message":
            return replace(turn_of(self.role, self.content), name=name or self.author)
        if self.type == "reasoning":
            thought = _text(self.content) or _unseal(self.encrypted_content) or _text(self.summary)
            return Turn("assistant", reasoning=thought) if thought else None
        if self.type in _CALLS:
            arguments = {neutral.FREEFORM_KEY: self.input}
            if self.type == "function_call":
                arguments = neutral.call_arguments(self.arguments)
            return Turn("assistant", calls=(PastCall(self.call_id, name, arguments),))
        if self.type in _RESULTS:
            found = "\n".join(tool.definition() for t in self.tools for *_, tool in t.offered())
            return Turn("tool", _text(self.output) or found, call_id=self.call_id, name=name)
        return None


def _text(parts: list[ContentPart]) -> str:
    return "\n".join(part.text for part in parts)


class ResponsesToolChoice(RequestObject):
    """The tool that the reply must call, or those that it may."""

    type: Literal["function", "custom", "shell", "apply_patch", "allowed_tools"]
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ResponsesTool] = []


class CacheOptions(RequestObject):
    """The options for the prefix cache, which keeps every prefix anyway."""

    prewarm: Unsupported = None


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesRequest(ConversationRequest):
    """The body of /v1/responses."""

    unions: ClassVar = {
        "tool_choice": 'give "auto", "none", "required", {"type": "function", "name": …}, '
        'or {"type": "allowed_tools", "mode": …, "tools": […]}'
    }

    n: Literal[1] = 1
    input: Annotated[
        Items[Item], BeforeValidator(_as_items, json_schema_input_type=str | list[Item] | None)
    ] = []
    previous_response_id: str | None = None
    store: StrictBool = True
    tools: Items[ResponsesTool] = []
    tool_choice: ResponsesToolChoice | Literal["auto", "none", "required"] = "auto"
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    include: Items[str] = []
    top_logprobs: StrictInt = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    metadata: dict[str, str] = Field({}, max_length=16)
    prompt_cache_options: CacheOptions = CacheOptions()

    def num_top_logprobs(self) -> int | None:
        wanted = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if wanted else None

    def offered(self) -> list[tuple[str, ResponsesTool, neutral.Tool]]:
        """`ResponsesTool.offered`, for the request's tools and those that its items add."""
        added = (t for item in self.input if item.type == "additional_tools" for t in item.tools)
        listed = [*self.tools, *added]
        entries = [entry for tool in listed for entry in tool.offered()]
        if any(tool.type == "tool_search" and not tool.name for tool in listed):
            entries = [(space, own, replace(t, deferred=False)) for space, own, t in entries]
        found = (t for item in self.input if item.type == "tool_search_output" for t in item.tools)
        shown = {tool.name for *_, tool in entries if not tool.deferred}
        for space, own, tool in (entry for each in found for entry in each.offered()):
            entries.append((space, own, replace(tool, deferred=tool.name not in shown)))
        return list({entry[2].name: entry for entry in entries}.values())

    def conversation(self) -> Conversation:
        choice, format, effort = self.tool_choice, self.text.format, None
        for item in self.input:
            format = item.text.format if item.text else format
            effort = item.reasoning.effort or effort
        mode, allowed, parallel = "required", None, None
        if isinstance(choice, str):
            mode = choice
        elif choice.type == "allowed_tools":
            mode, allowed = choice.mode, {t.name for c in choice.tools for *_, t in c.offered()}
        else:
            allowed, parallel = {flat_name(choice.namespace, choice.name) or choice.type}, False
        answer = Answer(format.definition, format.strict, "text.format", format.description)
        body = self.model_copy(update={"reasoning_effort": effort}) if effort else self
        return body._conversation(
            list(filter(None, (item.turn() for item in self.input))),
            tools=[tool for *_, tool in self.offered()],
            tool_mode=mode,
            allowed_tools=allowed,
            parallel_calls=parallel,
            answer=None if format.type == "text" else answer,
            keeps_thinking={"all_turns": True, "current_turn": False}.get(self.reasoning.context),
            param="input",
        )


class OutputItem(TypedDict, total=False):
    """A message, a piece of reasoning or a call in the reply."""

    type: str  # message, reasoning, or a tool's type and `_call`
    id: str
    status: str
    role: Literal["assistant"]
    content: list[dict[str, Any]]
    summary: list[dict[str, Any]]
    encrypted_content: str
    call_id: str
    namespace: str
    name: str
    arguments: Any
    input: str
    action: dict[str, Any]
    operation: dict[str, Any]
    execution: Literal["client"]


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
