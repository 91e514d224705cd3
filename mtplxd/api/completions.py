"""The routes that write text. They differ only in their request and their dialect."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial

import structlog
from aiohttp import web

from mtplxd.api import failures, guards, limits, relay, sending
from mtplxd.api.choices import Choices
from mtplxd.api.daemon import DAEMON, REQUEST_ID
from mtplxd.api.dialects.base import Body, Dialect, Progress
from mtplxd.api.dialects.completions import ChatCompletions, TextCompletions
from mtplxd.api.dialects.messages import Messages
from mtplxd.api.dialects.responses import Responses
from mtplxd.api.served import ServedModel
from mtplxd.api.store import STORE
from mtplxd.chat import Chat, Delta, Prepared
from mtplxd.errors import RequestError
from mtplxd.schema.base import ConversationRequest
from mtplxd.schema.messages import MessagesRequest, TokenCount
from mtplxd.schema.replies import UNENFORCED_HEADER
from mtplxd.schema.requests import ChatRequest, CompletionRequest
from mtplxd.schema.responses import ResponsesRequest
from mtplxd.settings import Settings

# As smooth as a reader can see, and several rounds share each write.
STREAM_INTERVAL_SECONDS = 0.05

log = structlog.get_logger()


@dataclass
class _Exchange:
    """One request on its way to the engine. A route's translation fills in the last three."""

    id: str
    model: str
    chat: Chat
    settings: Settings
    stream: bool = False
    choices: tuple[Prepared, ...] = ()
    dialect: Dialect | None = None

    def prepare(self, body: ConversationRequest | CompletionRequest) -> None:
        self.stream = body.stream
        self.choices = tuple(self.chat.prepare_all(body, self.settings, self.id))


async def chat_completion(request: web.Request) -> web.StreamResponse:
    def translate(data: object, exchange: _Exchange) -> None:
        exchange.prepare(body := ChatRequest.parse(data))
        exchange.dialect = ChatCompletions(exchange.id, exchange.model, body)

    return await _serve(request, translate)


async def completion(request: web.Request) -> web.StreamResponse:
    def translate(data: object, exchange: _Exchange) -> None:
        exchange.prepare(body := CompletionRequest.parse(data))
        exchange.dialect = TextCompletions(exchange.id, exchange.model, body)

    return await _serve(request, translate)


async def message(request: web.Request) -> web.StreamResponse:
    def translate(data: object, exchange: _Exchange) -> None:
        exchange.prepare(body := MessagesRequest.parse(data))
        prompt = len(exchange.choices[0].request.prompt)
        exchange.dialect = Messages(exchange.id, exchange.model, body, prompt)

    return await _serve(request, translate)


async def response(request: web.Request) -> web.StreamResponse:
    store = request.app[STORE]

    def translate(data: object, exchange: _Exchange) -> None:
        body = ResponsesRequest.parse(data)
        body.input = store.resolve(body)
        keep = partial(store.keep, store.pack(body.input)) if body.store else lambda _: None
        exchange.dialect = Responses(exchange.id, exchange.model, body, keep)
        exchange.prepare(body)

    return await _serve(request, translate)


async def stored_response(request: web.Request) -> web.Response:
    stored = request.app[STORE].response(request.match_info["id"])
    return await sending.whole(request, stored.decode())


async def delete_response(request: web.Request) -> web.Response:
    request.app[STORE].response(response_id := request.match_info["id"], remove=True)
    return web.json_response({"id": response_id, "object": "response", "deleted": True})


async def count_tokens(request: web.Request) -> web.Response:
    daemon = request.app[DAEMON]

    def count(raw: bytes, chat: Chat, settings: Settings) -> int:
        return chat.count_tokens(MessagesRequest.parse(guards.parse_object(raw)), settings)

    async with _receiving(request) as (raw, model), daemon.turn(model) as chat:
        tokens = await daemon.prepare(count, raw, chat, model.engine.settings)
    return web.json_response(TokenCount(input_tokens=tokens))


@asynccontextmanager
async def _receiving(request: web.Request) -> AsyncIterator[tuple[bytes, ServedModel]]:
    """A request's body, and the model that it chooses."""
    daemon = request.app[DAEMON]
    with daemon.completion_slots.take():
        raw, name = await guards.read_body(request), None
        await daemon.loaded()
        if daemon.settings.models:
            # It is parsed again later. Parsed, it is too large to keep while a model loads.
            name = await daemon.prepare(lambda data: guards.parse_object(data).get("model"), raw)
        with daemon.models.using(daemon.models.choose(name)) as model:
            yield raw, model


async def _serve(
    request: web.Request, translate: Callable[[object, _Exchange], None]
) -> web.StreamResponse:
    daemon = request.app[DAEMON]
    async with _receiving(request) as (raw, model), AsyncExitStack() as held:
        turn = await held.enter_async_context(AsyncExitStack())
        chat = await turn.enter_async_context(daemon.turn(model))
        exchange = _Exchange(request[REQUEST_ID], model.id, chat, model.engine.settings)
        try:
            async with turn:
                await daemon.prepare(lambda raw: translate(guards.parse_object(raw), exchange), raw)
                choices = held.enter_context(Choices(daemon, model, exchange.choices))
        except RequestError as error:
            # Codex shortens its conversation only if the overflow comes as an event.
            overflows = error.code == "context_length_exceeded"
            if not (overflows and exchange.stream and isinstance(exchange.dialect, Responses)):
                raise
            return await _stream(request, exchange.dialect, _failing(error), {})
        dialect, unenforced = exchange.dialect, exchange.choices[0].unenforced
        assert dialect
        headers = {UNENFORCED_HEADER: ", ".join(unenforced)} if unenforced else {}
        try:
            if exchange.stream:
                progress = choices.progress(STREAM_INTERVAL_SECONDS)
                return await _stream(request, dialect, progress, headers)
            return await sending.whole(request, await _whole(choices, dialect), headers)
        except asyncio.CancelledError:
            log.info("request cancelled by its client")
            raise


async def _failing(error: Exception) -> AsyncIterator[list[Progress]]:
    yield []
    raise error


async def _whole(choices: Choices, dialect: Dialect) -> str:
    deltas: dict[int, list[Delta]] = {}
    ended: dict[int, Progress] = {}
    async for batch in choices.progress(relay.WAIT_SECONDS):
        for progress in batch:
            index = progress.index
            deltas.setdefault(index, []).extend(progress.deltas)
            if progress.end:
                ended[index] = Progress(index, deltas[index], progress.end)
    # With log probabilities, a long reply runs to megabytes.
    in_order = [ended[index] for index in sorted(ended)]
    return await asyncio.to_thread(lambda: json.dumps(dialect.whole(in_order)))


async def _stream(
    request: web.Request,
    dialect: Dialect,
    progress: AsyncIterator[list[Progress]],
    headers: dict[str, str],
) -> web.StreamResponse:
    def texts(events: Iterable[Body]) -> list[str | sending.Named]:
        data = [(event.get("type"), json.dumps(event, separators=(",", ":"))) for event in events]
        return [sending.Named(str(n), text) if dialect.named_events else text for n, text in data]

    async def batches() -> AsyncGenerator[list[str | sending.Named], None]:
        try:
            yield texts(dialect.opening())
            spoke = time.monotonic()
            async for batch in progress:
                events = [event for news in batch for event in dialect.events(news)]
                if events or time.monotonic() - spoke >= limits.KEEP_ALIVE_SECONDS:
                    events, spoke = events or dialect.keep_alive(), time.monotonic()
                yield texts(events)
            yield texts(dialect.closing())
        except Exception as error:  # The status has gone out, so the failure travels as an event.
            yield texts(dialect.failed(failures.report(error)))

    return await sending.stream(request, batches(), headers, done=not dialect.named_events)
