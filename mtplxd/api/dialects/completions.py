"""The replies of OpenAI's chat completions and text completions."""

import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

from mtplxd.api.daemon.collector import End, Progress
from mtplxd.api.dialects.base import Dialect, Json
from mtplxd.api.http.bodies import DONE
from mtplxd.api.http.errors import HttpError
from mtplxd.chat.output.deltas import Call, Logprob, Reply, collect
from mtplxd.chat.processor import Body
from mtplxd.schema import replies
from mtplxd.schema.requests import ChatRequest, CompletionRequest
from mtplxd.schema.usage import Usage


class _Completions(Dialect):
    """What OpenAI's two kinds of completion share: choices in an envelope, and their usage."""

    last_frame = DONE
    whole_object: str
    chunk_object: str

    def __init__(self, request_id: str, model: str, body: Body) -> None:
        super().__init__(request_id, model, body)
        self._created = int(time.time())
        self._n, self._include_usage = body.n, body.stream_options.include_usage
        self._shows_reasoning = isinstance(body, ChatRequest) and body.include_reasoning
        self._ends: dict[int, End] = {}
        self._offsets: Counter[int] = Counter()  # the characters of each choice's log probabilities

    def events(self, progress: Progress) -> list[Json]:
        index, deltas, end = progress
        if end:
            self._ends[index] = end
        reason = end.reason if end else None
        return self._chunks(self._chunk_choices(index, collect(deltas), reason))

    def closing(self) -> list[Json]:
        chunk = {**self._envelope(self.chunk_object), "choices": [], **self._totals()}
        return [chunk] if self._include_usage else []

    def failed(self, error: HttpError) -> Json:
        return error.for_openai()

    def whole(self, choices: Sequence[Progress]) -> Json:
        self._ends = {index: end for index, _, end in choices if end}
        listed = [self._choice(i, collect(deltas), end.reason) for i, deltas, end in choices if end]
        return {**self._envelope(self.whole_object), "choices": listed, **self._totals()}

    @abstractmethod
    def _chunk_choices(self, index: int, reply: Reply, reason: str | None) -> Iterator[Json]:
        """The choice of each chunk for some deltas. With a `reason`, the last one ends it."""

    @abstractmethod
    def _choice(self, index: int, reply: Reply, reason: str) -> Json: ...

    def _envelope(self, kind: str) -> replies.Envelope:
        return {"id": self._id, "object": kind, "created": self._created, "model": self._model}

    def _chunks(self, choices: Iterable[Json]) -> list[Json]:
        return [{**self._envelope(self.chunk_object), "choices": [choice]} for choice in choices]

    def _totals(self) -> Json:
        """The usage, in which each prompt counts once, and the first choice's timings."""
        usage = Usage().model_dump()
        for index, end in self._ends.items():
            counted = {"prompt_tokens", "prompt_tokens_details"} if index % self._n else None
            usage = _sum(usage, end.outcome.usage.model_dump(exclude=counted))
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
        return {"usage": usage, "timings": self._ends[0].outcome.timings.model_dump()}


class ChatCompletions(_Completions):
    """The reply of /v1/chat/completions."""

    request_type = ChatRequest
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def opening(self, prompt_tokens: int) -> list[Json]:
        first: replies.ReplyMessage = {"role": "assistant", "content": ""}
        return self._chunks([_delta(index, first) for index in range(self._n)])

    def _chunk_choices(self, index: int, reply: Reply, reason: str | None) -> Iterator[Json]:
        # One kind of output in each chunk, as many clients read only the first that they find.
        if reply.reasoning and self._shows_reasoning:
            yield _delta(index, {"reasoning_content": reply.reasoning})
        if reply.content or reply.logprobs:
            yield _delta(index, {"content": reply.content}, _chat_logprobs(reply))
        for call in reply.calls:
            yield _delta(index, {"tool_calls": [{**_tool_call(call), "index": call.index}]})
        if reason:
            yield _delta(index, {}, None, reason)

    def _choice(self, index: int, reply: Reply, reason: str) -> Json:
        message: replies.ReplyMessage = {"role": "assistant", "content": reply.content}
        if reply.reasoning and self._shows_reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            message["content"] = reply.content or None
            message["tool_calls"] = [_tool_call(call) for call in reply.calls]
        return replies.ChatChoice(
            index=index, message=message, logprobs=_chat_logprobs(reply), finish_reason=reason
        )


class TextCompletions(_Completions):
    """The reply of /v1/completions."""

    request_type = CompletionRequest
    whole_object = chunk_object = "text_completion"

    def _chunk_choices(self, index: int, reply: Reply, reason: str | None) -> Iterator[Json]:
        if reply.content or reply.logprobs:
            yield self._choice(index, reply, None)
        if reason:
            yield self._choice(index, collect([]), reason)

    def _choice(self, index: int, reply: Reply, reason: str | None) -> Json:
        entries, offsets = reply.logprobs, []
        for entry in entries:
            offsets.append(self._offsets[index])
            # A token may hold part of a character, so count the bytes that begin one.
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in entry.bytes)
        logprobs = replies.TextLogprobs(
            tokens=[entry.token for entry in entries],
            token_logprobs=[entry.logprob for entry in entries],
            top_logprobs=[
                None
                if entry.logprob is None
                else {top.token: top.logprob or 0.0 for top in reversed(entry.top_logprobs)}
                for entry in entries
            ],
            text_offset=offsets,
        )
        return replies.TextChoice(
            index=index,
            text=reply.content,
            logprobs=logprobs if entries else None,
            finish_reason=reason,
        )


def token_logprobs(entries: Sequence[Logprob]) -> list[replies.TokenLogprob]:
    def plain(entry: Logprob) -> replies.TopLogprob:
        return {"token": entry.token, "logprob": entry.logprob or 0.0, "bytes": entry.bytes}

    return [
        {**plain(entry), "top_logprobs": [plain(top) for top in entry.top_logprobs]}
        for entry in entries
    ]


def _chat_logprobs(reply: Reply) -> replies.ChatLogprobs | None:
    return {"content": token_logprobs(reply.logprobs)} if reply.logprobs else None


def _delta(
    index: int,
    delta: replies.ReplyMessage,
    logprobs: replies.ChatLogprobs | None = None,
    reason: str | None = None,
) -> Json:
    return replies.ChunkChoice(index=index, delta=delta, logprobs=logprobs, finish_reason=reason)


def _tool_call(call: Call) -> replies.ToolCall:
    if call.id is None or call.name is None:
        return {"function": {"arguments": call.arguments}}
    if call.freeform:
        custom = replies.Custom(name=call.name, input=call.arguments)
        return {"id": call.id, "type": "custom", "custom": custom}
    function = replies.Function(name=call.name, arguments=call.arguments)
    return {"id": call.id, "type": "function", "function": function}


def _sum(first: Any, second: Any) -> Any:
    """The sum of two counts, or of two lists or objects of counts."""
    if isinstance(first, dict):
        return first | {name: _sum(first[name], value) for name, value in second.items()}
    if isinstance(first, list):
        return list(map(sum, zip_longest(first, second, fillvalue=0)))
    return first + second
