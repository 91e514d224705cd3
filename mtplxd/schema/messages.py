"""Anthropic's Messages API: its request, as a conversation, and the type of its reply."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal, NotRequired

from pydantic import BeforeValidator, Field, StrictBool
from typing_extensions import TypedDict

from mtplxd.errors import RequestError
from mtplxd.schema import conversation as neutral
from mtplxd.schema.base import (
    ContentPart,
    ConversationRequest,
    Items,
    RequestObject,
    ToolName,
    as_parts,
    turn_of,
)
from mtplxd.schema.conversation import Answer, Conversation, Effort, PastCall, Turn
from mtplxd.schema.replies import TimingsObject

# Claude Code opens its system prompt with a line that differs in every conversation.
_BILLING = "x-anthropic-billing-header:"


def _blocks(value: object) -> object:
    # The results of Anthropic's own tools may hold anything at all.
    return as_parts(value) if isinstance(value, str | dict | list) else []


def _if_text(source: object) -> object:
    return source if isinstance(source, dict) and source.get("type") == "text" else None


class Block(ContentPart):
    """A content block of any type."""

    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: Annotated[Items["Block"], BeforeValidator(_blocks)] = []
    is_error: StrictBool = False
    tool_name: str = ""
    source: Annotated[Any, BeforeValidator(_if_text)] = None

    def part(self) -> ContentPart:
        """The block as text, where it is text in all but name."""
        match self.type, self.source:
            case "document", {"type": "text", "data": str(text)}:
                return ContentPart(text=text)
            case "search_result", _:
                return ContentPart(text="\n".join(block.text for block in self.content))
            case "tool_reference", _:
                return ContentPart(text=f"The tool {self.tool_name} is available.")
        return self


Blocks = Annotated[
    Items[Block], BeforeValidator(as_parts, json_schema_input_type=str | list[Block] | None)
]


class InputMessage(RequestObject):
    """One message, whose tool results each become a turn."""

    role: Literal["system", "user", "assistant"]
    content: Blocks = []

    def turns(self, param: str) -> Iterator[Turn]:
        calls, parts, results = [], [], 0
        for index, block in enumerate(self.content):
            if block.type == "tool_use":
                calls.append(PastCall(block.id, block.name, neutral.call_arguments(block.input)))
            elif block.type == "tool_result":
                results += 1
                yield _result(block)
            else:
                parts.append((index, block.part()))
        if parts or calls or not results:
            turn = turn_of(self.role, parts, f"{param}.content")
            yield replace(turn, calls=tuple(calls)) if self.role == "assistant" else turn


def _result(block: Block) -> Turn:
    text = turn_of("tool", enumerate(inner.part() for inner in block.content), "").text
    if block.is_error and "error" not in text[:40].lower():
        text = f"Error: {text}"
    return Turn("tool", text, call_id=block.tool_use_id)


class MessagesTool(RequestObject):
    """A tool's definition."""

    type: str = Field("custom", description="Tools of any other type are skipped.")
    name: ToolName = "unnamed"
    description: str = ""
    input_schema: dict[str, Any] = {"type": "object", "properties": {}}
    strict: StrictBool = False
    eager_input_streaming: StrictBool = False


class MessagesToolChoice(RequestObject):
    """Whether the reply must call a tool, and which."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: StrictBool = False


class OutputFormat(RequestObject):
    """The schema that the reply must follow."""

    type: Literal["json_schema"] = "json_schema"
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(RequestObject):
    """The reply's thinking effort and format."""

    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesRequest(ConversationRequest):
    """The body of /v1/messages, and of its count_tokens."""

    n: Literal[1] = 1
    system: Blocks = []
    messages: Items[InputMessage] = Field(min_length=1)
    tools: Items[MessagesTool] = []
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(None, description="output_config.format's old name.")

    def conversation(self) -> Conversation:
        texts = (_without_billing(block.text) for block in self.system if block.type == "text")
        system = "\n".join(filter(None, texts))
        turns = [Turn("system", system)] if system else []
        for index, message in enumerate(self.messages):
            turns += message.turns(f"messages[{index}]")
        choice, format = self.tool_choice, self.output_config.format or self.output_format
        if choice.type == "tool" and not choice.name:
            raise RequestError.at("tool_choice", 'the type "tool" needs a name.')
        return self._conversation(
            turns,
            tools=[
                neutral.Tool(tool.name, tool.description, tool.input_schema, tool.strict)
                for tool in self.tools
                if tool.type == "custom"
            ],
            tool_mode=choice.type if choice.type in ("auto", "none") else "required",
            forced_tool=choice.name if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            answer=Answer(format.definition, param="output_config.format") if format else None,
            effort=self.output_config.effort,
        )


def _without_billing(text: str) -> str:
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING) else text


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
