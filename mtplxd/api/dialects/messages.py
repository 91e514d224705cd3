"""Anthropic's Messages."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from mtplxd.api.dialects.base import Body, Dialect, End, Progress
from mtplxd.api.failures import Failure
from mtplxd.chat.blocks import Block, Blocks, Change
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


class Messages(Dialect):
    def __init__(self, request_id: str, model: str, body: MessagesRequest, prompt: int) -> None:
        """`prompt` is its number of tokens."""
        self._blocks = Blocks()
        self._eager = {tool.name for tool in body.tools if tool.eager_input_streaming}
        self._message = MessageReply(
            id=request_id,
            type="message",
            role="assistant",
            model=model,
            content=[],
            stop_reason=None,
            stop_sequence=None,
            usage=_usage(prompt, cached=0, written=0),
        )

    def opening(self) -> list[Body]:
        return [{"type": "message_start", "message": self._message}]

    def events(self, progress: Progress) -> list[Body]:
        events = [e for change in self._blocks.add(progress.deltas) for e in self._tell(change)]
        if progress.end:
            events += [e for change in self._blocks.finish() for e in self._tell(change)]
            events += self._end(progress.end)
        return events

    def keep_alive(self) -> list[Body]:
        # The SDKs drop pings before their callers' timers see them, but not an empty delta.
        block = self._blocks.current
        return [{"type": "ping"}, *([_delta(block, "")] if block else [])]

    def failed(self, failure: Failure) -> list[Body]:
        return [failure.for_anthropic()]

    def whole(self, choices: Sequence[Progress]) -> Body:
        self.events(choices[0])
        return self._message

    def _tell(self, change: Change) -> Iterator[Body]:
        block = change.block
        # Clients fail on JSON that is malformed, so a call is sent once it is known to be sound.
        waits = block.call is not None and block.call.name not in self._eager
        if change.kind == "open":
            start = _content(block, "")
            yield {"type": "content_block_start", "index": block.index, "content_block": start}
        elif change.kind == "grow" and not waits:
            yield _delta(block, change.text)
        elif change.kind == "close":
            content = _content(block, block.text)
            if waits:
                yield _delta(block, json.dumps(content["input"]))
            if block.kind == "reasoning":
                content["signature"] = _SIGNATURE
                signed = {"type": "signature_delta", "signature": _SIGNATURE}
                yield {"type": "content_block_delta", "index": block.index, "delta": signed}
            self._message["content"].append(content)
            yield {"type": "content_block_stop", "index": block.index}

    def _end(self, end: End) -> list[Body]:
        counts, message = end.outcome.usage, self._message
        cached = counts.prompt_tokens_details.cached_tokens
        reason = "stop_sequence" if end.stop_string else _STOP_REASONS.get(end.reason, "end_turn")
        message["stop_reason"], message["stop_sequence"] = reason, end.stop_string
        message["usage"] = _usage(counts.prompt_tokens, cached, counts.completion_tokens)
        message["usage"] |= end.drafts
        message["timings"] = end.outcome.timings.model_dump()
        delta = {"stop_reason": reason, "stop_sequence": end.stop_string}
        totals = {"usage": message["usage"], "timings": message["timings"]}
        return [{"type": "message_delta", "delta": delta, **totals}, {"type": "message_stop"}]


def _usage(prompt: int, cached: int, written: int) -> dict[str, Any]:
    """Clients add the three kinds of input, to tell when to shorten a conversation."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": written,
    }


def _content(block: Block, text: str) -> OutputBlock:
    if call := block.call:
        arguments = call_arguments(text)
        return {"type": "tool_use", "id": str(call.id), "name": str(call.name), "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _delta(block: Block, text: str) -> Body:
    kind, key = _DELTAS[block.kind]
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}
