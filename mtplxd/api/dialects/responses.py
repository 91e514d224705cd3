"""The reply of OpenAI's Responses API, and the store of recent responses."""

import json
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from aiohttp import web
from cachetools import LRUCache
from pydantic import TypeAdapter

from mtplxd.api.daemon.collector import End, Progress
from mtplxd.api.dialects.base import OPENAI_COUNTS, Block, BlockDialect, Json
from mtplxd.api.dialects.completions import token_logprobs
from mtplxd.api.http.errors import HttpError
from mtplxd.chat.output.deltas import Call, Logprob
from mtplxd.errors import RequestError
from mtplxd.schema.responses import Item, OutputItem, Response, ResponsesRequest, seal

STORE_BYTES = 64 * 2**20

_ITEMS = TypeAdapter(list[Item])
_GONE = (
    "The daemon keeps only its latest responses, in memory, and none that had store: false. "
    "Send the whole conversation in input."
)
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
# Each kind of part, with the names of its events for text and for the part, and of its index.
_PARTS = {
    "output_text": ("output_text", "content_part", "content_index"),
    "reasoning_text": ("reasoning_text", "content_part", "content_index"),
    "summary_text": ("reasoning_summary_text", "reasoning_summary_part", "summary_index"),
}


class _Entry(NamedTuple):
    """A response and its whole history, so that it needs no other. As JSON, their size is known."""

    history: bytes
    response: bytes

    def output(self) -> list[Item]:
        return _ITEMS.validate_python(json.loads(self.response)["output"])


class ResponseStore:
    """Recent responses, for `previous_response_id` and item references. Any thread may use it."""

    def __init__(self) -> None:
        self._entries = LRUCache[str, _Entry](STORE_BYTES, lambda entry: sum(map(len, entry)))
        self._lock = threading.Lock()

    def resolve(self, body: ResponsesRequest) -> list[Item]:
        """The request's whole input, with the stored items that it refers to."""
        items = []
        if (previous := body.previous_response_id) is not None:
            if not (entry := self._find(previous)):
                raise RequestError.at(
                    "previous_response_id",
                    f"there is no response {previous[:80]!r}. {_GONE}",
                    "previous_response_not_found",
                )
            items = _ITEMS.validate_json(entry.history) + entry.output()
        for index, item in enumerate(body.input):
            items.append(self._item(item.id, index) if item.type == "item_reference" else item)
        return items

    def keep(self, history: bytes, response: Response) -> None:
        entry = _Entry(history, json.dumps(response).encode())
        with self._lock, suppress(ValueError):  # The entry is larger than the whole store.
            self._entries[response["id"]] = entry

    def response(self, response_id: str, *, remove: bool = False) -> bytes:
        if not (entry := self._find(response_id, remove=remove)):
            raise HttpError(404, "not_found", f"There is no response {response_id[:80]!r}. {_GONE}")
        return entry.response

    def _find(self, response_id: str, *, remove: bool = False) -> _Entry | None:
        with self._lock:
            return (self._entries.pop if remove else self._entries.get)(response_id, None)

    def _item(self, item_id: str, index: int) -> Item:
        entry = self._find("resp_" + item_id.partition("_")[2].partition("_")[0])
        for item in entry.output() if entry else ():
            if item.id == item_id:
                return item
        problem = f"there is no item {item_id[:80]!r}. {_GONE}"
        raise RequestError.at(f"input[{index}].id", problem, "item_not_found")


STORE = web.AppKey("store", ResponseStore)


class Responses(BlockDialect):
    """The reply of /v1/responses."""

    request_type = ResponsesRequest
    _reply: Response

    def __init__(self, request_id: str, model: str, body: ResponsesRequest, store: ResponseStore):
        super().__init__(request_id, model, body)
        self._numbers, self._store = count(), store
        self._history = _ITEMS.dump_json(body.input, exclude_defaults=True) if body.store else None
        self._summarises = body.reasoning.summary not in (None, "none")
        self._seals = "reasoning.encrypted_content" in body.include
        self._logprobs: list[Logprob] = []
        self._logprobs_sent = 0
        offered = body.offered()
        # A model may leave out the namespace, where the name alone is clear.
        uses = Counter(name for _, name, _ in offered)
        self._names = {name: (space, name) for space, name, _ in offered if uses[name] == 1}
        self._names |= {tool.name: (space, name) for space, name, tool in offered}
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
        if block.call:
            yield self._inner(block, f"{_call_fields(block.call)[0]}.delta", {"delta": text})
        for kind, (stream, _, index) in self._parts(block):
            new, self._logprobs_sent = self._logprobs[self._logprobs_sent :], len(self._logprobs)
            scores = {"logprobs": token_logprobs(new)} if kind == "output_text" else {}
            yield self._inner(block, f"{stream}.delta", {index: 0, "delta": text, **scores})

    def _closed(self, block: Block, *, cut_short: bool) -> Iterator[Json]:
        item = self._item(block, "incomplete" if cut_short else "completed")
        if block.call:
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

    def _item(self, block: Block, status: str) -> OutputItem:
        item: OutputItem = {"id": self._item_id(block), "status": status}
        text = block.text
        if call := block.call:
            namespace, item["name"] = self._names.get(str(call.name), ("", str(call.name)))
            item["call_id"] = str(call.id)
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
            "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
            "total_tokens": counts.prompt_tokens + counts.completion_tokens,
            **counts.model_dump(exclude=OPENAI_COUNTS),
        }
        response["timings"] = end.outcome.timings.model_dump()
        if self._history:  # before the client learns of the end, and may ask for the response
            self._store.keep(self._history, response)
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
        reasoning=body.reasoning.model_dump(),
        text={"format": format.model_dump(by_alias=True, include=shown)},
        store=body.store,
        metadata=body.metadata,
    )
