"""OpenAI's chat completions and text completions."""

import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest

from mtplxd.api.dialects.base import Body, Dialect, End, Progress
from mtplxd.api.failures import Failure
from mtplxd.chat import Call, Logprob, Reply, collect
from mtplxd.schema import replies
from mtplxd.schema.base import GenerationRequest
from mtplxd.schema.requests import ChatRequest
from mtplxd.schema.usage import Usage


class _Completions(Dialect):
    named_events = False
    whole_object: str
    chunk_object: str

    def __init__(self, request_id: str, model: str, body: GenerationRequest) -> None:
        self._id, self._model, self._created = request_id, model, int(time.time())
        self._n, self._include_usage = body.n, body.stream_options.include_usage
        self._ends: dict[int, End] = {}

    def events(self, progress: Progress) -> list[Body]:
        choices = self._pieces(progress.index, collect(progress.deltas))
        if progress.end:
            self._ends[progress.index] = progress.end
            choices.append(self._last_piece(progress.index, progress.end.reason))
        return self._chunks(choices)

    def closing(self) -> list[Body]:
        chunk = {**self._envelope(self.chunk_object), "choices": [], **self._totals()}
        return [chunk] if self._include_usage else []

    def failed(self, failure: Failure) -> list[Body]:
        return [failure.for_openai()]

    def whole(self, choices: Sequence[Progress]) -> Body:
        self._ends = {choice.index: choice.end for choice in choices if choice.end}
        listed = [self._choice(c.index, collect(c.deltas), self._ends[c.index]) for c in choices]
        return {**self._envelope(self.whole_object), "choices": listed, **self._totals()}

    @abstractmethod
    def _pieces(self, index: int, reply: Reply) -> list[Body]: ...

    @abstractmethod
    def _last_piece(self, index: int, reason: str) -> Body: ...

    @abstractmethod
    def _choice(self, index: int, reply: Reply, end: End) -> Body: ...

    def _envelope(self, kind: str) -> replies.Envelope:
        return {"id": self._id, "object": kind, "created": self._created, "model": self._model}

    def _chunks(self, choices: Sequence[Body]) -> list[Body]:
        return [{**self._envelope(self.chunk_object), "choices": [choice]} for choice in choices]

    def _totals(self) -> Body:
        """Each prompt counts once, however many choices it has. The timings are the first's."""
        usage = Usage()
        for index, end in self._ends.items():
            _add(usage, end.outcome.usage, with_prompt=index % self._n == 0)
        return {"usage": usage.model_dump(), "timings": self._ends[0].outcome.timings.model_dump()}


class ChatCompletions(_Completions):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, request_id: str, model: str, body: ChatRequest) -> None:
        super().__init__(request_id, model, body)
        self._shows_reasoning = body.include_reasoning

    def opening(self) -> list[Body]:
        first: replies.ReplyMessage = {"role": "assistant", "content": ""}
        return self._chunks([_delta(index, first) for index in range(self._n)])

    def _pieces(self, index: int, reply: Reply) -> list[Body]:
        # One kind of output in each chunk, as many clients read only the first that they find.
        pieces = []
        if reply.reasoning and self._shows_reasoning:
            pieces.append(_delta(index, {"reasoning_content": reply.reasoning}))
        if reply.content or reply.logprobs:
            pieces.append(_delta(index, {"content": reply.content}, _chat_logprobs(reply)))
        for call in reply.calls:
            pieces.append(
                _delta(index, {"tool_calls": [{**_tool_call(call), "index": call.index}]})
            )
        return pieces

    def _last_piece(self, index: int, reason: str) -> Body:
        return _delta(index, {}, None, reason)

    def _choice(self, index: int, reply: Reply, end: End) -> Body:
        message: replies.ReplyMessage = {"role": "assistant", "content": reply.content}
        if reply.reasoning and self._shows_reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            message["content"] = reply.content or None
            message["tool_calls"] = [_tool_call(call) for call in reply.calls]
        return replies.ChatChoice(
            index=index, message=message, logprobs=_chat_logprobs(reply), finish_reason=end.reason
        )


class TextCompletions(_Completions):
    whole_object = chunk_object = "text_completion"

    def __init__(self, request_id: str, model: str, body: GenerationRequest) -> None:
        super().__init__(request_id, model, body)
        self._offsets: Counter[int] = Counter()

    def opening(self) -> list[Body]:
        return []

    def _pieces(self, index: int, reply: Reply) -> list[Body]:
        if not reply.content and not reply.logprobs:
            return []
        return [self._text(index, reply.content, reply.logprobs, None)]

    def _last_piece(self, index: int, reason: str) -> Body:
        return self._text(index, "", [], reason)

    def _choice(self, index: int, reply: Reply, end: End) -> Body:
        return self._text(index, reply.content, reply.logprobs, end.reason)

    def _text(self, index: int, text: str, entries: list[Logprob], finish: str | None) -> Body:
        offsets = []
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
            index=index, text=text, logprobs=logprobs if entries else None, finish_reason=finish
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
) -> Body:
    return replies.ChunkChoice(index=index, delta=delta, logprobs=logprobs, finish_reason=reason)


def _tool_call(call: Call) -> replies.ToolCall:
    if call.id is None or call.name is None:
        return {"function": {"arguments": call.arguments}}
    if call.freeform:
        custom = replies.Custom(name=call.name, input=call.arguments)
        return {"id": call.id, "type": "custom", "custom": custom}
    function = replies.Function(name=call.name, arguments=call.arguments)
    return {"id": call.id, "type": "function", "function": function}


def _add(total: Usage, usage: Usage, *, with_prompt: bool) -> None:
    if with_prompt:
        total.prompt_tokens += usage.prompt_tokens
        total.prompt_tokens_details.cached_tokens += usage.prompt_tokens_details.cached_tokens
    total.completion_tokens += usage.completion_tokens
    total.total_tokens = total.prompt_tokens + total.completion_tokens
    total.accepted_draft_tokens += usage.accepted_draft_tokens
    total.rejected_draft_tokens += usage.rejected_draft_tokens
    total.context_drafts.drafted += usage.context_drafts.drafted
    total.context_drafts.accepted += usage.context_drafts.accepted
    for name in ("drafted_by_depth", "accepted_by_depth"):
        pairs = zip_longest(getattr(total, name), getattr(usage, name), fillvalue=0)
        setattr(total, name, list(map(sum, pairs)))
