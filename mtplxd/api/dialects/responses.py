"""The reply of OpenAI's Responses API."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from mtplxd.api.daemon.collector import End, Progress
from mtplxd.api.dialects.base import OPENAI_COUNTS, Block, BlockDialect, Json
from mtplxd.api.dialects.completions import token_logprobs
from mtplxd.api.http.errors import HttpError
from mtplxd.chat.output.deltas import Call, Logprob
from mtplxd.errors import RequestError
from mtplxd.schema.builtin_tools import ARGUMENT_FIELDS
from mtplxd.schema.conversation import call_arguments
from mtplxd.schema.responses import OutputItem, Response, ResponsesRequest, seal

Keep = Callable[[list[bytes], Response], None]  # stores the input's items, and the response

_UNLISTED_DIGITS = 12
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
# Each kind of part, with the names of its events for text and for the part, and of its index.
_PARTS = {
    "output_text": ("output_text", "content_part", "content_index"),
    "reasoning_text": ("reasoning_text", "content_part", "content_index"),
    "summary_text": ("reasoning_summary_text", "reasoning_summary_part", "summary_index"),
}


class Responses(BlockDialect):
    """The reply of /v1/responses."""

    request_type = ResponsesRequest
    _reply: Response

    def __init__(self, request_id: str, model: str, body: ResponsesRequest, keep: Keep):
        super().__init__(request_id, model, body)
        # Programs that send one key, such as "unused", can read a response if they know its id.
        self.listed_id = request_id[:-_UNLISTED_DIGITS]
        self._numbers, self._keep = count(), keep
        stored = body.input if body.store else ()
        self._history = [item.model_dump_json(exclude_defaults=True).encode() for item in stored]
        self._summarises = body.reasoning.summary not in (None, "none")
        self._seals = "reasoning.encrypted_content" in body.include
        self._logprobs: list[Logprob] = []
        self._logprobs_sent = 0
        offered = body.offered()
        # A model may leave out the namespace, where the name alone is clear.
        uses = Counter(own.name for _, own, _ in offered)
        self._tools = {own.name: (space, own) for space, own, _ in offered if uses[own.name] == 1}
        self._tools |= {tool.name: (space, own) for space, own, tool in offered}
        self._reply = _empty_response(request_id, model, body)

    def streams_refusal(self, error: RequestError) -> bool:
        # Codex shortens its conversation only if the overflow comes as an event.
        return self.stream and error.code == "context_length_exceeded"

    def opening(self, prompt_tokens: int) -> list[Json]:
        return [self._report("created"), self._report("in_progress")]

    def events(self, progress: Progress) -> Iterator[Json]:
        self._logprobs += (delta for delta in progress.deltas if isinstance(delta, Logprob))
        return super().events(progress)

    def keep_alive(self) -> list[Json]:
        return [self._report("in_progress")]  # Codex counts only the events that it can parse.

    def failed(self, error: HttpError) -> Json:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        if error.status == 429:
            code = "rate_limit_exceeded"
        elif error.code == "context_length_exceeded":
            code = error.code
        self._reply["status"] = "failed"
        self._reply["error"] = {"code": code, "message": str(error)}
        return self._report("failed")

    def _opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        yield self._event("output_item.added", output_index=block.index, item=item)
        for kind, (_, part, index) in self._parts(block):
            yield self._inner(block, f"{part}.added", {index: 0, "part": self._part(kind, "")})

    def _grown(self, block: Block, text: str) -> Iterator[Json]:
        if block.call and not self._built_in(block.call):
            yield self._inner(block, f"{_call_fields(block.call)[0]}.delta", {"delta": text})
        for kind, (stream, _, index) in self._parts(block):
            new, self._logprobs_sent = self._logprobs[self._logprobs_sent :], len(self._logprobs)
            scores = {"logprobs": token_logprobs(new)} if kind == "output_text" else {}
            yield self._inner(block, f"{stream}.delta", {index: 0, "delta": text, **scores})

    def _closed(self, block: Block, *, cut_short: bool) -> Iterator[Json]:
        item = self._item(block, "incomplete" if cut_short else "completed")
        if block.call and not self._built_in(block.call):
            stream, key = _call_fields(block.call)
            yield self._inner(block, f"{stream}.done", {key: block.text, "name": item["name"]})
        for kind, (stream, part, index) in self._parts(block):
            whole = self._part(kind, block.text)
            scores = {"logprobs": whole["logprobs"]} if kind == "output_text" else {}
            yield self._inner(block, f"{stream}.done", {index: 0, "text": block.text, **scores})
            yield self._inner(block, f"{part}.done", {index: 0, "part": whole})
        self._reply["output"].append(item)
        self._logprobs, self._logprobs_sent = self._logprobs[self._logprobs_sent :], 0
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _report(self, kind: str) -> Json:
        """An event with the whole response so far."""
        return self._event(kind, response=self._reply)

    def _inner(self, block: Block, kind: str, fields: Json) -> Json:
        """An event inside an item."""
        return self._event(kind, output_index=block.index, item_id=self._item_id(block), **fields)

    def _parts(self, block: Block) -> list[tuple[str, tuple[str, str, str]]]:
        reasoning = ["reasoning_text", "summary_text"] if self._summarises else ["reasoning_text"]
        kinds = {"text": ["output_text"], "reasoning": reasoning, "call": []}[block.kind]
        return [(kind, _PARTS[kind]) for kind in kinds]

    def _part(self, kind: str, text: str) -> dict[str, Any]:
        part: dict[str, Any] = {"type": kind, "text": text}
        if kind == "output_text":
            scores = token_logprobs(self._logprobs[: self._logprobs_sent])
            part |= {"annotations": [], "logprobs": scores}
        return part

    def _item_id(self, block: Block) -> str:
        """An item's id, which holds its response's, so that the store can find it."""
        unique = self._id.removeprefix("resp_")
        return f"{_ID_PREFIXES[block.kind]}_{unique}_{block.index}"

    def _built_in(self, call: Call) -> str | None:
        """The type of the call's tool, if its calls are items of a type of their own."""
        _, tool = self._tools.get(str(call.name), ("", None))
        return tool.type if tool and tool.type in ARGUMENT_FIELDS else None

    def _item(self, block: Block, status: str) -> OutputItem:
        item: OutputItem = {"id": self._item_id(block), "status": status}
        text = block.text
        if call := block.call:
            item["call_id"] = str(call.id)
            if kind := self._built_in(call):
                fields: Any = {"type": f"{kind}_call", ARGUMENT_FIELDS[kind]: call_arguments(text)}
                if kind == "tool_search":
                    item["execution"] = "client"
                item.update(fields)
                return item
            namespace, tool = self._tools.get(str(call.name), ("", None))
            item["name"] = tool.name if tool else str(call.name)
            if namespace:
                item["namespace"] = namespace
            if call.freeform:
                return item | {"type": "custom_tool_call", "input": text}
            return item | {"type": "function_call", "arguments": text}
        if block.kind == "text":
            content = [self._part("output_text", text)] if text else []
            return item | {"type": "message", "role": "assistant", "content": content}
        item |= {"type": "reasoning", "summary": [], "content": []}
        if text:
            item["content"] = [self._part("reasoning_text", text)]
            if self._summarises:
                item["summary"] = [self._part("summary_text", text)]
            if self._seals:
                item["encrypted_content"] = seal(text)
        return item

    def _ended(self, end: End) -> Iterator[Json]:
        response, counts, cut = self._reply, end.outcome.usage, end.reason == "length"
        response["status"] = "incomplete" if cut else "completed"
        response["incomplete_details"] = {"reason": "max_output_tokens"} if cut else None
        response["completed_at"] = None if cut else int(time.time())
        cached = counts.prompt_tokens_details.cached_tokens
        response["usage"] = {
            "input_tokens": counts.prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": counts.completion_tokens,
            "output_tokens_details": counts.completion_tokens_details.model_dump(),
            "total_tokens": counts.prompt_tokens + counts.completion_tokens,
            **counts.model_dump(exclude=OPENAI_COUNTS),
        }
        response["timings"] = end.outcome.timings.model_dump()
        if response["store"]:  # before the client learns of the end, and may ask for the response
            self._keep(self._history, response)
        yield self._report(response["status"])


def _call_fields(call: Call) -> tuple[str, str]:
    """The name of a call's events, and the field that holds its text."""
    if call.freeform:
        return "custom_tool_call_input", "input"
    return "function_call_arguments", "arguments"


def _empty_response(request_id: str, model: str, body: ResponsesRequest) -> Response:
    choice, format = body.tool_choice, body.text.format
    shown = None if format.type == "json_schema" else {"type"}
    return Response(
        id=request_id,
        object="response",
        created_at=int(time.time()),
        completed_at=None,
        model=model,
        status="in_progress",
        error=None,
        incomplete_details=None,
        output=[],
        usage=None,
        instructions=body.instructions,
        previous_response_id=body.previous_response_id,
        tools=[tool.shown() for tool in body.tools if tool.name],
        tool_choice=choice if isinstance(choice, str) else choice.model_dump(exclude_unset=True),
        parallel_tool_calls=body.parallel_tool_calls,
        temperature=body.temperature,
        top_p=body.top_p,
        max_output_tokens=body.max_tokens,
        reasoning=body.reasoning.model_dump(include={"effort", "summary"}),
        text={"format": format.model_dump(by_alias=True, include=shown)},
        store=body.store,
        metadata=body.metadata,
    )
