"""The routes that generate text. One handler parses, renders, submits and streams for every API."""

import asyncio
import json
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from dataclasses import replace
from functools import partial

import structlog
from aiohttp import web

from mtplxd.api import limits
from mtplxd.api.daemon.collector import End, OutputCollector, Progress
from mtplxd.api.daemon.models import ServedModel
from mtplxd.api.daemon.state import DAEMON, REQUEST_ID, Daemon
from mtplxd.api.daemon.store import STORE
from mtplxd.api.dialects.base import Dialect, Json
from mtplxd.api.dialects.completions import ChatCompletions, TextCompletions
from mtplxd.api.dialects.messages import Messages
from mtplxd.api.dialects.responses import Responses
from mtplxd.api.http import access, bodies, errors
from mtplxd.api.routes.openapi import Route
from mtplxd.chat.output.deltas import Delta
from mtplxd.chat.processor import Body, Prepared
from mtplxd.engine.request import RequestHandle
from mtplxd.errors import BusyError, RequestError
from mtplxd.schema import replies, routes
from mtplxd.schema.messages import MessageReply, MessagesRequest
from mtplxd.schema.requests import ChatRequest, CompletionRequest
from mtplxd.schema.responses import Response, ResponsesRequest

# As smooth as the eye can see, and several rounds share each write.
STREAM_INTERVAL_SECONDS = 0.05
# Between looks at a reply that is not streamed, or that has no token yet.
WAIT_SECONDS = 0.5
# As many as share a batch by default. The rest wait here, and leave the queue to other clients.
CHOICES_AT_ONCE = 16

log = structlog.get_logger()


async def generate(dialect: type[Dialect], request: web.Request) -> web.StreamResponse:
    """Parse the body, render it with `ChatProcessor`, submit each choice, and send the reply."""
    daemon = request.app[DAEMON]
    async with receive(request) as (raw, model):
        with closing(Choices(daemon, model)) as choices:
            async with daemon.loaded(model) as chat, daemon.worker(raw) as worker:
                body, reply, choices.client = await worker.run(_parse, dialect, raw, request, model)
                settings, listed_id = model.engine.settings, reply.listed_id
                try:
                    choices.submit(await worker.run(chat.prepare_all, body, settings, listed_id))
                except RequestError as error:
                    if not reply.streams_refusal(error):
                        raise
                    choices.refusal = error
                del body  # It takes many times the memory of `raw`.
            unenforced = ", ".join(choices.unenforced)
            headers = {replies.UNENFORCED_HEADER: unenforced} if unenforced else {}
            try:
                if reply.stream:
                    return await bodies.send_events(request, _events(choices, reply), headers)
                return await bodies.send_json(request, await _whole(choices, reply), headers)
            except asyncio.CancelledError:
                log.info("request cancelled by its client")
                raise


@asynccontextmanager
async def receive(request: web.Request) -> AsyncIterator[tuple[bytes, ServedModel]]:
    """A request's body, and the model that it names."""
    daemon = request.app[DAEMON]
    with daemon.completion_slots.take(), ExitStack() as held:
        raw = await bodies.read(request, lambda: held.enter_context(daemon.image_slots.take()))
        await daemon.wait_ready()
        # Only the name is kept: a parsed body is too large to hold while its model loads.
        name = (await daemon.parse_json(raw)).get("model")
        with daemon.models.using(await daemon.choose(name)) as model:
            yield raw, model


def _parse(
    dialect: type[Dialect], raw: bytes, request: web.Request, model: ServedModel
) -> tuple[Body, Dialect, str]:
    """A request's body, its reply, and its client."""
    body = bodies.parse_request(dialect.request_type, raw)
    request_id, store = request[REQUEST_ID], request.app[STORE]
    client = access.client_of(request, body.cache_salt)
    if isinstance(body, ResponsesRequest):
        body.input = store.resolve(client, body)
        return body, Responses(request_id, model.id, body, partial(store.keep, client)), client
    return body, dialect(request_id, model.id, body), client


class Choices:
    """The choices of one request, which run side by side in the engine until `close`."""

    def __init__(self, daemon: Daemon, model: ServedModel) -> None:
        self._daemon, self._model = daemon, model
        self._waiting: deque[tuple[int, Prepared]] = deque()
        self._running: dict[OutputCollector, RequestHandle] = {}
        self._at_once = CHOICES_AT_ONCE
        self._wake = asyncio.Event()
        self.client = ""
        self.prompt_tokens = 0
        self.unenforced: Sequence[str] = ()
        self.refusal: RequestError | None = None  # for `progress` to raise

    def submit(self, choices: Sequence[Prepared]) -> None:
        """Submit the first choices now, so that the engine's refusal comes before any reply."""
        self._waiting.extend(enumerate(choices))
        self.prompt_tokens = len(choices[0].request.prompt)
        self._submit_waiting()
        self.unenforced = choices[0].unenforced

    def _submit_waiting(self) -> None:
        while self._waiting and len(self._running) < self._at_once:
            self._daemon.refuse_if_stopping()
            index, choice = self._waiting[0]
            collector = OutputCollector(index, choice, self._wake)
            request = replace(choice.request, client=self.client)
            try:
                self._running[collector] = self._model.engine.submit(request, collector)
            except BusyError:
                if not self._running:  # A choice can wait for the request's earlier ones.
                    raise
                self._at_once = len(self._running)
                return
            self._daemon.collectors.add(collector)
            self._waiting.popleft()

    async def progress(self, interval: float) -> AsyncIterator[list[Progress]]:
        """What is new, possibly nothing, every `interval` seconds. Raises the engine's error."""
        if self.refusal:
            raise self.refusal
        while self._running:
            yield [self._take(collector) for collector in list(self._running)]
            self._submit_waiting()
            if not self._running or any(each.behind for each in self._running):
                await asyncio.sleep(0)
                continue
            started = any(each.started for each in self._running)
            with suppress(TimeoutError):
                async with asyncio.timeout(interval if started else WAIT_SECONDS):
                    await self._wake.wait()
            self._wake.clear()

    def _take(self, collector: OutputCollector) -> Progress:
        progress = collector.take()
        if end := progress.end:
            self._release(collector)
            usage = end.outcome.usage
            log.info(
                "request finished",
                model=self._model.id,
                finish_reason=end.reason,
                prompt_tokens=usage.prompt_tokens,
                cached_tokens=usage.prompt_tokens_details.cached_tokens,
                completion_tokens=usage.completion_tokens,
                accepted_draft_tokens=usage.accepted_draft_tokens,
                rejected_draft_tokens=usage.rejected_draft_tokens,
                decode_tokens_per_second=round(end.outcome.timings.decode_tokens_per_second, 1),
            )
        return progress

    def _release(self, collector: OutputCollector) -> None:
        self._daemon.collectors.remove(collector)
        self._running.pop(collector).cancel()
        collector.choice.close()

    def close(self) -> None:
        """Cancel the choices that have not ended."""
        self.refusal = None  # Its traceback refers back to this object.
        for collector in list(self._running):
            self._release(collector)
        for _, choice in self._waiting:
            choice.close()


async def _events(choices: Choices, reply: Dialect) -> AsyncGenerator[str, None]:
    """The text of each write to the stream."""

    def frames(events: Iterable[Json]) -> str:
        return "".join(
            bodies.frame(json.dumps(event, separators=(",", ":")), event.get("type"))
            for event in events
        )

    try:
        yield frames(reply.opening(choices.prompt_tokens))
        last_event = time.monotonic()
        async for batch in choices.progress(STREAM_INTERVAL_SECONDS):
            text = frames(event for progress in batch for event in reply.events(progress))
            if text or time.monotonic() - last_event >= limits.KEEP_ALIVE_SECONDS:
                text, last_event = text or frames(reply.keep_alive()), time.monotonic()
            yield text
        yield frames(reply.closing())
    except Exception as error:  # The status has gone out, so the failure travels as an event.
        yield frames([reply.failed(errors.report(error))])
    yield reply.last_frame


async def _whole(choices: Choices, reply: Dialect) -> str:
    """The JSON of a reply that is not streamed."""
    deltas: dict[int, list[Delta]] = defaultdict(list)
    ends: dict[int, End | None] = {}
    async for batch in choices.progress(WAIT_SECONDS):
        for index, new, end in batch:
            deltas[index] += new
            ends[index] = end
    whole = [Progress(index, deltas[index], ends[index]) for index in sorted(ends)]
    if sum(map(len, deltas.values())) < 256:
        return json.dumps(reply.whole(whole))
    # With log probabilities, a long reply runs to megabytes.
    return await asyncio.to_thread(lambda: json.dumps(reply.whole(whole)))


async def stored_response(request: web.Request) -> web.Response:
    client = access.client_of(request, request.query.get("cache_salt", ""))
    stored = request.app[STORE].response(client, request.match_info["id"])
    return await bodies.send_json(request, stored.decode())


async def delete_response(request: web.Request) -> web.Response:
    client = access.client_of(request, request.query.get("cache_salt", ""))
    request.app[STORE].response(client, response_id := request.match_info["id"], remove=True)
    return web.json_response({"id": response_id, "object": "response", "deleted": True})


# fmt: off
ROUTES = [
    Route("POST", routes.CHAT, partial(generate, ChatCompletions), "Answer a conversation.",
          body=ChatRequest, reply=replies.ChatCompletion, event=replies.ChatChunk),
    Route("POST", routes.COMPLETIONS, partial(generate, TextCompletions), "Continue a text.",
          body=CompletionRequest, reply=replies.Completion, event=replies.Completion),
    Route("POST", routes.MESSAGES, partial(generate, Messages), "Anthropic's Messages API.",
          body=MessagesRequest, reply=MessageReply, event=replies.NamedEvent),
    Route("POST", routes.RESPONSES, partial(generate, Responses), "OpenAI's Responses API.",
          body=ResponsesRequest, reply=Response, event=replies.NamedEvent),
    Route("GET", routes.RESPONSES + "/{id:.+}", stored_response, "A response that is still stored.",
          reply=Response),
    Route("DELETE", routes.RESPONSES + "/{id:.+}", delete_response, "Forget a response.",
          reply=dict),
]
# fmt: on
