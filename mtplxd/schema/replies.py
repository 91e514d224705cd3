"""The OpenAI-compatible replies. They are plain dictionaries, at both ends of the socket."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import GetPydanticSchema
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from mtplxd.schema.model import Capability
from mtplxd.schema.usage import Timings, Usage

VERSION_HEADER = "X-Mtplxd-Version"
UNENFORCED_HEADER = "X-Mtplxd-Unenforced"

UsageObject = Annotated[dict[str, Any], GetPydanticSchema(lambda _, schema: schema(Usage))]
TimingsObject = Annotated[dict[str, Any], GetPydanticSchema(lambda _, schema: schema(Timings))]


class ErrorDetail(TypedDict):
    """OpenAI's error object."""

    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(TypedDict):
    """The body of a failed request."""

    error: ErrorDetail


class TopLogprob(TypedDict):
    """A token and its log probability."""

    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    """An output token, with the likeliest tokens at its position."""

    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    """The log probabilities of a chat completion."""

    content: list[TokenLogprob]


class TextLogprobs(TypedDict):
    """The log probabilities of a text completion, as parallel lists."""

    tokens: list[str]
    token_logprobs: list[float | None]  # An echoed prompt's first token has none.
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class Function(TypedDict):
    """A call of a tool that takes JSON."""

    name: NotRequired[str]
    arguments: str


class Custom(TypedDict):
    """A call of a tool that takes free text."""

    name: str
    input: str


class ToolCall(TypedDict):
    """A whole call. In a stream it is a fragment: all have `index`, and the first has the rest."""

    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function", "custom"]]
    function: NotRequired[Function]
    custom: NotRequired[Custom]


class ReplyMessage(TypedDict, total=False):
    """The assistant's message, or in a stream the next part of it."""

    role: Literal["assistant"]
    content: str | None
    reasoning_content: str
    tool_calls: list[ToolCall]


class ChatChoice(TypedDict):
    """One choice of a whole chat completion."""

    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: str


class ChunkChoice(TypedDict):
    """The next part of one choice of a chat completion."""

    index: int
    delta: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: str | None


class TextChoice(TypedDict):
    """One choice of a text completion, or its next part."""

    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: str | None


class Envelope(TypedDict):
    """The fields of every completion and chunk."""

    id: str
    object: str
    created: int
    model: str


class ChatCompletion(Envelope):
    """A whole chat completion."""

    choices: list[ChatChoice]
    usage: UsageObject
    timings: TimingsObject


class ChatChunk(Envelope):
    """One chunk of a streamed chat completion."""

    choices: list[ChunkChoice]
    usage: NotRequired[UsageObject]
    timings: NotRequired[TimingsObject]


class Completion(Envelope):
    """A whole text completion, or one chunk of a streamed one."""

    choices: list[TextChoice]
    usage: NotRequired[UsageObject]
    timings: NotRequired[TimingsObject]


class ModelCard(TypedDict):
    """One model of /v1/models."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    context_length: NotRequired[int]  # that there is memory for
    max_model_len: NotRequired[int]  # the same figure, under the name that clients of vLLM look for
    capabilities: NotRequired[list[Capability]]
    # For Anthropic's clients, which say who they are in a header.
    type: NotRequired[Literal["model"]]
    display_name: NotRequired[str]
    created_at: NotRequired[str]
    lifecycle: NotRequired[Literal["active"]]
    max_input_tokens: NotRequired[int]


class ModelList(TypedDict):
    """The reply of /v1/models."""

    object: Literal["list"]
    data: list[ModelCard]


class NamedEvent(TypedDict):
    """An event of the Messages or Responses API. Its other fields depend on its type."""

    type: str
