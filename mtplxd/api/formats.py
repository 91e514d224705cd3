"""A reply in OpenAI's shapes, whole or as chunks: one class for chat, one for plain text."""

import time
from collections.abc import Mapping
from typing import Any

from mtplxd.chat import Call, Logprob, Reply
from mtplxd.engine.messages import Outcome
from mtplxd.schema import replies

Body = Mapping[str, Any]


class _Format:
    whole_object: str
    chunk_object: str

    def __init__(self, request_id: str, model: str) -> None:
        self._id, self._model, self._created = request_id, model, int(time.time())

    def usage_chunk(self, outcome: Outcome) -> Body:
        return {**self._envelope(self.chunk_object), "choices": [], **_totals(outcome)}

    def _envelope(self, kind: str) -> replies.Envelope:
        return {"id": self._id, "object": kind, "created": self._created, "model": self._model}

    def _whole(self, choice: Body, outcome: Outcome) -> Body:
        return {**self._envelope(self.whole_object), "choices": [choice], **_totals(outcome)}

    def _chunk(self, choice: Body) -> Body:
        return {**self._envelope(self.chunk_object), "choices": [choice]}


class ChatFormat(_Format):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def whole(self, reply: Reply, finish_reason: str, outcome: Outcome) -> Body:
        message: replies.ReplyMessage = {"role": "assistant", "content": reply.content}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            message["content"] = reply.content or None
            message["tool_calls"] = [_tool_call(call) for call in reply.calls]
        choice = replies.ChatChoice(
            index=0, message=message, logprobs=_chat_logprobs(reply), finish_reason=finish_reason
        )
        return self._whole(choice, outcome)

    def opening(self) -> list[Body]:
        return [self._delta({"role": "assistant", "content": ""})]

    def chunks(self, reply: Reply) -> list[Body]:
        # One kind of output in each chunk, as many clients read only the first that they find.
        chunks = [self._delta({"reasoning_content": reply.reasoning})] if reply.reasoning else []
        if reply.content or reply.logprobs:
            chunks.append(self._delta({"content": reply.content}, _chat_logprobs(reply)))
        for call in reply.calls:
            chunks.append(self._delta({"tool_calls": [{**_tool_call(call), "index": call.index}]}))
        return chunks

    def closing(self, finish_reason: str) -> Body:
        return self._delta({}, None, finish_reason)

    def _delta(
        self,
        delta: replies.ReplyMessage,
        logprobs: replies.ChatLogprobs | None = None,
        finish_reason: str | None = None,
    ) -> Body:
        return self._chunk(
            replies.ChunkChoice(
                index=0, delta=delta, logprobs=logprobs, finish_reason=finish_reason
            )
        )


class TextFormat(_Format):
    whole_object = chunk_object = "text_completion"
    _offset = 0

    def whole(self, reply: Reply, finish_reason: str, outcome: Outcome) -> Body:
        return self._whole(self._choice(reply.content, reply.logprobs, finish_reason), outcome)

    def opening(self) -> list[Body]:
        return []

    def chunks(self, reply: Reply) -> list[Body]:
        if not reply.content and not reply.logprobs:
            return []
        return [self._chunk(self._choice(reply.content, reply.logprobs, None))]

    def closing(self, finish_reason: str) -> Body:
        return self._chunk(self._choice("", [], finish_reason))

    def _choice(self, text: str, entries: list[Logprob], finish: str | None) -> replies.TextChoice:
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            # A token may hold part of a character, so count the bytes that begin one.
            self._offset += sum(byte & 0xC0 != 0x80 for byte in entry.bytes)
        logprobs = replies.TextLogprobs(
            tokens=[entry.token for entry in entries],
            token_logprobs=[entry.logprob for entry in entries],
            top_logprobs=[
                {top.token: top.logprob for top in reversed(entry.top_logprobs)}
                for entry in entries
            ],
            text_offset=offsets,
        )
        return replies.TextChoice(
            index=0, text=text, logprobs=logprobs if entries else None, finish_reason=finish
        )


def _totals(outcome: Outcome) -> Body:
    return {"usage": outcome.usage.model_dump(), "timings": outcome.timings.model_dump()}


def _tool_call(call: Call) -> replies.ToolCall:
    if call.id is None or call.name is None:
        return {"function": {"arguments": call.arguments}}
    function = replies.Function(name=call.name, arguments=call.arguments)
    return {"id": call.id, "type": "function", "function": function}


def _chat_logprobs(reply: Reply) -> replies.ChatLogprobs | None:
    def plain(entry: Logprob) -> replies.TopLogprob:
        return {"token": entry.token, "logprob": entry.logprob, "bytes": entry.bytes}

    content: list[replies.TokenLogprob] = [
        {**plain(entry), "top_logprobs": [plain(top) for top in entry.top_logprobs]}
        for entry in reply.logprobs
    ]
    return {"content": content} if content else None
