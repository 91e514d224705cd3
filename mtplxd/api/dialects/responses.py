"""OpenAI's Responses."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

from mtplxd.api.dialects.base import Body, Dialect, End, Progress
from mtplxd.api.dialects.completions import token_logprobs
from mtplxd.api.failures import Failure
from mtplxd.chat import Logprob
from mtplxd.chat.blocks import Block, Blocks, Change
from mtplxd.schema.responses import OutputItem, Response, ResponsesRequest, seal

_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}


class Responses(Dialect):
    def __init__(
        self, request_id: str, model: str, body: ResponsesRequest, keep: Callable[[Response], None]
    ) -> None:
        """`keep` gets the response when it is whole, before its client does."""
        self._blocks, self._numbers, self._keep = Blocks(), count(), keep
        self._summarises = body.reasoning.summary not in (None, "none")
        self._seals = "reasoning.encrypted_content" in body.include
        self._logprobs: list[Logprob] = []
        self._logprobs_sent = 0
        offered = body.offered()
        # A model may leave out the namespace, where the name alone is clear.
        uses = Counter(name for _, name, _ in offered)
        self._names = {name: (space, name) for space, name, _ in offered if uses[name] == 1}
        self._names |= {tool.name: (space, name) for space, name, tool in offered}
        self._response = _begun(request_id, model, body)

    def opening(self) -> list[Body]:
        return [self._report("created"), self._report("in_progress")]

    def events(self, progress: Progress) -> list[Body]:
        self._logprobs += (delta for delta in progress.deltas if isinstance(delta, Logprob))
        events = [e for change in self._blocks.add(progress.deltas) for e in self._tell(change)]
        if end := progress.end:
            cut = end.reason == "length"
            events += [e for change in self._blocks.finish() for e in self._tell(change, cut)]
            self._end(end, cut)
            events.append(self._report(self._response["status"]))
        return events

    def keep_alive(self) -> list[Body]:
        """Codex counts only events that it can parse."""
        return [self._report("in_progress")]

    def failed(self, failure: Failure) -> list[Body]:
        code = "server_error" if failure.status >= 500 else "invalid_prompt"
        if failure.status == 429:
            code = "rate_limit_exceeded"
        elif failure.code == "context_length_exceeded":  # Codex shortens the conversation.
            code = failure.code
        self._response["status"] = "failed"
        self._response["error"] = {"code": code, "message": failure.message}
        return [self._report("failed")]

    def whole(self, choices: Sequence[Progress]) -> Body:
        self.events(choices[0])
        return self._response

    def _event(self, kind: str, **fields: Any) -> Body:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _report(self, kind: str) -> Body:
        return self._event(kind, response=self._response | {"output": [*self._response["output"]]})

    def _tell(self, change: Change, cut: bool = False) -> Iterator[Body]:
        block = change.block
        place = {"output_index": block.index}
        if change.kind == "open":
            yield self._event("output_item.added", **place, item=self._item(block, "in_progress"))
        for kind, fields in self._inner_events(change):
            yield self._event(kind, **place, item_id=self._item_id(block), **fields)
        if change.kind == "close":
            item = self._item(block, "incomplete" if cut else "completed")
            self._response["output"].append(item)
            self._logprobs, self._logprobs_sent = self._logprobs[self._logprobs_sent :], 0
            yield self._event("output_item.done", **place, item=item)

    def _inner_events(self, change: Change) -> Iterator[tuple[str, dict[str, Any]]]:
        block = change.block
        if call := block.call:
            stream, key = "function_call_arguments", "arguments"
            if call.freeform:
                stream, key = "custom_tool_call_input", "input"
            if change.kind == "grow":
                yield f"{stream}.delta", {"delta": change.text}
            elif change.kind == "close":
                yield f"{stream}.done", {key: block.text, "name": self._name(block)[1]}
            return
        kind = "output_text" if block.kind == "text" else "reasoning_text"
        yield from self._part_events(change, kind, kind, "content_part", "content_index")
        if block.kind == "reasoning" and self._summarises:
            names = ("reasoning_summary_text", "reasoning_summary_part", "summary_index")
            yield from self._part_events(change, "summary_text", *names)

    def _part_events(
        self, change: Change, kind: str, stream: str, part: str, index: str
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        is_text = kind == "output_text"
        if change.kind == "open":
            yield f"{part}.added", {index: 0, "part": self._part(kind, "")}
        elif change.kind == "grow":
            new, self._logprobs_sent = self._logprobs[self._logprobs_sent :], len(self._logprobs)
            scores = {"logprobs": token_logprobs(new)} if is_text else {}
            yield f"{stream}.delta", {index: 0, "delta": change.text, **scores}
        else:
            whole = self._part(kind, change.block.text)
            scores = {"logprobs": whole["logprobs"]} if is_text else {}
            yield f"{stream}.done", {index: 0, "text": whole["text"], **scores}
            yield f"{part}.done", {index: 0, "part": whole}

    def _part(self, kind: str, text: str) -> dict[str, Any]:
        part: dict[str, Any] = {"type": kind, "text": text}
        if kind == "output_text":
            scores = token_logprobs(self._logprobs[: self._logprobs_sent])
            part |= {"annotations": [], "logprobs": scores}
        return part

    def _item_id(self, block: Block) -> str:
        """The store finds an item's response by its id."""
        unique = self._response["id"].removeprefix("resp_")
        return f"{_ID_PREFIXES[block.kind]}_{unique}_{block.index}"

    def _name(self, block: Block) -> tuple[str, str]:
        written = str(block.call and block.call.name)
        return self._names.get(written, ("", written))

    def _item(self, block: Block, status: str) -> OutputItem:
        item: OutputItem = {"id": self._item_id(block), "status": status}
        text = block.text
        if call := block.call:
            namespace, item["name"] = self._name(block)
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

    def _end(self, end: End, cut: bool) -> None:
        response, counts = self._response, end.outcome.usage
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
            **end.drafts,
        }
        response["timings"] = end.outcome.timings.model_dump()
        self._keep(response)


def _begun(request_id: str, model: str, body: ResponsesRequest) -> Response:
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
