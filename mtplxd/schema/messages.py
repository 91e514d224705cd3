"""Anthropic's Messages API: its request, as a conversation, and the type of its reply."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, NotRequired, Self

from pydantic import AliasChoices, BeforeValidator, Field, StrictBool, model_validator
from typing_extensions import TypedDict

from mtplxd.errors import RequestError
from mtplxd.schema.base import (
    Callers,
    ContentPart,
    ConversationRequest,
    Items,
    RequestObject,
    ToolName,
    Unsupported,
    as_parts,
    described,
    only,
    result_parts,
    turn_of,
)
from mtplxd.schema.builtin_tools import ANTHROPIC_TOOLS
from mtplxd.schema.conversation import (
    Answer,
    Conversation,
    Effort,
    PastCall,
    Tool,
    Turn,
    call_arguments,
)
from mtplxd.schema.replies import TimingsObject

_SEARCH = "tool_search_tool"


class MessagesTool(RequestObject):
    """A tool's definition."""

    type: str = Field("custom", description="Or a dated bash, text_editor, memory or tool search.")
    name: ToolName
    description: str = ""
    input_schema: dict[str, Any] = Field(
        {"type": "object", "properties": {}},
        validation_alias=AliasChoices("input_schema", "parameters"),
    )
    input_examples: Items[Any] = []
    strict: StrictBool = False
    defer_loading: StrictBool = False
    allowed_callers: Callers = ["direct"]
    eager_input_streaming: StrictBool = False

    @model_validator(mode="before")
    @classmethod
    def _built_in(cls, data: Any) -> Any:
        match data:
            case {"type": str(kind)} if kind != "custom" and not kind.startswith(_SEARCH):
                if not (function := ANTHROPIC_TOOLS.get(kind.rpartition("_")[0])):
                    raise ValueError(f"this server has no tool {kind[:40]!r}; leave it out")
                return function | data
        return data

    def tool(self) -> Tool:
        about = described(self.description, input_examples=self.input_examples)
        return Tool(self.name, about, self.input_schema, self.strict, deferred=self.defer_loading)


class ToolChange(RequestObject):
    """The tool that a block adds or removes."""

    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    definition: MessagesTool | None = None


class ResultBlock(ContentPart):
    """A content block of a tool's result."""

    types = (*ContentPart.types, "tool_reference")

    tool_name: str = ""
    source: Any = Field(None, description="A document's text, or a search result's address.")

    def part(self, tools: Mapping[str, Tool]) -> ContentPart:
        """The block as text. A deferred tool's definition stands where it is referred to."""
        if self.type != "tool_reference":
            return self
        tool = tools.get(self.tool_name)
        text = tool.definition() if tool and tool.deferred else self.tool_name
        return ContentPart(type="text", text=f"Available tool: {text}")


class Block(ResultBlock):
    """A content block of a message."""

    types = (*ResultBlock.types, "tool_use", "tool_result", "tool_addition", "tool_removal")

    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: Annotated[Items[ResultBlock], BeforeValidator(result_parts)] = []
    is_error: StrictBool = False
    status: Annotated[str, only("completed", "failed")] = ""
    toolset_name: Unsupported = None
    tool: ToolChange | None = None

    def result(self, tools: Mapping[str, Tool]) -> Turn:
        text = turn_of("tool", [inner.part(tools) for inner in self.content]).text
        if (self.is_error or self.status == "failed") and not text.lower().startswith("error"):
            text = f"Error: {text}"
        return Turn("tool", text, call_id=self.tool_use_id)


_AS_BLOCKS = BeforeValidator(as_parts, json_schema_input_type=str | list[Block] | None)


class OutputFormat(RequestObject):
    """The schema that the reply must follow."""

    type: Literal["json_schema"] = "json_schema"
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(RequestObject):
    """The reply's thinking effort and format."""

    effort: Effort | None = None
    format: OutputFormat | None = None
    task_budget: Unsupported = None


class InputMessage(RequestObject):
    """One message, whose tool results each become a turn."""

    role: Literal["system", "user", "assistant"]
    content: Annotated[Items[Block], _AS_BLOCKS] = []
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: OutputConfig = OutputConfig()

    @model_validator(mode="after")
    def _calls_are_the_assistants(self) -> Self:
        if self.role != "assistant" and any(block.type == "tool_use" for block in self.content):
            raise ValueError("only an assistant's message can hold calls")
        return self

    def turns(self, tools: dict[str, Tool], removed: set[str]) -> Iterator[Turn]:
        """The message's turns. Its changes of tools are made in `tools` and `removed`."""
        calls, parts, results = [], [], 0
        for block in self.content:
            if block.type == "tool_use":
                calls.append(PastCall(block.id, block.name, call_arguments(block.input)))
            elif block.type == "tool_result":
                results += 1
                yield block.result(tools)
            elif block.tool and block.type == "tool_removal":
                removed.add(block.tool.name)
            elif block.tool:
                name = (block.tool.definition or block.tool).name
                if block.tool.definition:
                    tools[name] = replace(block.tool.definition.tool(), deferred=True)
                removed.discard(name)
                parts.append(Block(type="tool_reference", text="", tool_name=name).part(tools))
            else:
                parts.append(block.part(tools))
        if parts or calls or not (results or self.role == "system"):
            yield replace(turn_of(self.role, parts), calls=tuple(calls))


class MessagesToolChoice(RequestObject):
    """Whether the reply must call a tool, and which."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: StrictBool = False


class MessagesRequest(ConversationRequest):
    """The body of /v1/messages, and of its count_tokens."""

    n: Literal[1] = 1
    system: Annotated[Items[ContentPart], _AS_BLOCKS] = []
    messages: Items[InputMessage] = Field(min_length=1)
    tools: Items[MessagesTool] = []
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(None, description="output_config.format's old name.")
    context_management: Any = Field(None, description="Only thinking's `keep` is read.")

    def conversation(self) -> Conversation:
        own = [tool for tool in self.tools if not tool.type.startswith(_SEARCH)]
        tools = {tool.name: tool.tool() for tool in own}
        if len(own) < len(self.tools):  # With all of them listed, there is nothing to search for.
            tools = {name: replace(tool, deferred=False) for name, tool in tools.items()}
        asked = max((i for i, m in enumerate(self.messages) if m.role == "user"), default=0)
        turns, removed, effort = list[Turn](), set[str](), self.output_config.effort
        for index, message in enumerate(self.messages):
            new = list(message.turns(tools, removed))
            turns += new if message.clear_at == "never" or index >= asked else []
            effort = message.output_config.effort or effort
        choice, format = self.tool_choice, self.output_config.format or self.output_format
        if (forced := choice.type == "tool") and not choice.name:
            raise RequestError.at("tool_choice", 'the type "tool" needs a name.')
        return self._conversation(
            turns,
            tools=list(tools.values()),
            tool_mode=choice.type if choice.type in ("auto", "none") else "required",
            allowed_tools={choice.name} if forced else tools.keys() - removed,
            parallel_calls=False if choice.disable_parallel_tool_use or forced else None,
            answer=Answer(format.definition, param="output_config.format") if format else None,
            effort=effort,
            keeps_thinking=self._keeps_thinking(),
        )

    def _keeps_thinking(self) -> bool | None:
        match self.context_management:
            case {"edits": [{"type": str(kind), **edit}, *_]} if kind.startswith("clear_thinking"):
                return edit.get("keep") not in (None, {"type": "thinking_turns", "value": 1})
        return None


class OutputBlock(TypedDict, total=False):
    """A content block of the reply."""

    type: Literal["text", "thinking", "tool_use"]
    text: str
    thinking: str
    signature: str
    id: str
    name: str
    input: dict[str, Any]


class MessageReply(TypedDict):
    """The reply of /v1/messages."""

    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[OutputBlock]
    stop_reason: str | None
    stop_sequence: str | None
    usage: dict[str, Any]
    timings: NotRequired[TimingsObject]


class TokenCount(TypedDict):
    """The reply of /v1/messages/count_tokens."""

    input_tokens: int
