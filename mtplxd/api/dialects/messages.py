"""The reply of Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Any

from mtplxd.api.daemon.collector import End
from mtplxd.api.dialects.base import OPENAI_COUNTS, Block, BlockDialect, Json
from mtplxd.api.http.errors import HttpError
from mtplxd.schema.conversation import call_arguments
from mtplxd.schema.messages import MessageReply, MessagesRequest, OutputBlock

# Clients send thinking back only if it is signed. Nothing checks the signature.
_SIGNATURE = "mtplxd"
_STOP_REASONS = {"tool_calls": "tool_use", "length": "max_tokens"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class Messages(BlockDialect):
    """The reply of /v1/messages."""

    request_type = MessagesRequest
    _reply: MessageReply

    def __init__(self, request_id: str, model: str, body: MessagesRequest) -> None:
        super().__init__(request_id, model, body)
        self._eager = {tool.name for tool in body.tools if tool.eager_input_streaming}
        self._reply = MessageReply(
            id=request_id,
            type="message",
            role="assistant",
            model=model,
            content=[],
            stop_reason=None,
            stop_sequence=None,
            usage={},
        )

    def opening(self, prompt_tokens: int) -> list[Json]:
        message = self._reply | {"usage": _usage(prompt_tokens, cached=0, output=0)}
        return [{"type": "message_start", "message": message}]

    def keep_alive(self) -> list[Json]:
        # The SDKs drop pings before their callers' timers see them, but not an empty delta.
        return [{"type": "ping"}, *([_delta(self._block, "")] if self._block else [])]

    def failed(self, error: HttpError) -> Json:
        return error.for_anthropic()

    def _opened(self, block: Block) -> Iterator[Json]:
        content = _content(block)
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _grown(self, block: Block, text: str) -> Iterator[Json]:
        if not self._is_held(block):
            yield _delta(block, text)

    def _closed(self, block: Block, *, cut_short: bool) -> Iterator[Json]:
        content = _content(block)
        if self._is_held(block):
            yield _delta(block, json.dumps(content["input"]))
        if block.kind == "reasoning":
            content["signature"] = _SIGNATURE
            signed = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": signed}
        self._reply["content"].append(content)
        yield {"type": "content_block_stop", "index": block.index}

    def _ended(self, end: End) -> Iterator[Json]:
        counts, message = end.outcome.usage, self._reply
        cached = counts.prompt_tokens_details.cached_tokens
        reason = "stop_sequence" if end.stop_string else _STOP_REASONS.get(end.reason, "end_turn")
        message["stop_reason"], message["stop_sequence"] = reason, end.stop_string
        message["usage"] = usage = _usage(counts.prompt_tokens, cached, counts.completion_tokens)
        thinking = counts.completion_tokens_details.reasoning_tokens
        usage["output_tokens_details"] = {"thinking_tokens": thinking}
        usage |= counts.model_dump(exclude=OPENAI_COUNTS)
        message["timings"] = timings = end.outcome.timings.model_dump()
        delta = {"stop_reason": reason, "stop_sequence": end.stop_string}
        yield {"type": "message_delta", "delta": delta, "usage": usage, "timings": timings}
        yield {"type": "message_stop"}

    def _is_held(self, block: Block) -> bool:
        """Whether a block is sent only once it is whole, since clients fail on malformed JSON."""
        return block.call is not None and block.call.name not in self._eager


def _usage(prompt: int, cached: int, output: int) -> dict[str, Any]:
    """The usage. Clients add up its three inputs, to tell when to shorten a conversation."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output,
    }


def _content(block: Block) -> OutputBlock:
    if call := block.call:
        arguments = call_arguments(block.text)
        return {"type": "tool_use", "id": str(call.id), "name": str(call.name), "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _delta(block: Block, text: str) -> Json:
    kind, key = _DELTAS[block.kind]
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}
