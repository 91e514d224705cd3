"""The two routes that write text."""

import asyncio
import json
from collections.abc import AsyncGenerator, Iterable

import structlog
from aiohttp import web

from mtplxd.api import failures, guards, sending
from mtplxd.api.daemon import DAEMON, REQUEST_ID
from mtplxd.api.formats import Body, ChatFormat, TextFormat
from mtplxd.api.relay import WAIT_SECONDS, Relay
from mtplxd.chat import Chat, Prepared, collect
from mtplxd.schema.requests import ChatRequest, CompletionRequest

# As smooth as a reader can see, and several rounds share each write.
STREAM_INTERVAL_SECONDS = 0.05

Format = ChatFormat | TextFormat

log = structlog.get_logger()


async def chat_completion(request: web.Request) -> web.StreamResponse:
    return await _complete(request, ChatRequest, ChatFormat)


async def completion(request: web.Request) -> web.StreamResponse:
    return await _complete(request, CompletionRequest, TextFormat)


async def _complete(
    request: web.Request, shape: type[ChatRequest | CompletionRequest], format_type: type[Format]
) -> web.StreamResponse:
    daemon, request_id = request.app[DAEMON], request[REQUEST_ID]

    def prepare(raw: bytes, chat: Chat) -> tuple[ChatRequest | CompletionRequest, Prepared]:
        body = shape.parse(guards.parse_object(raw))
        return body, chat.prepare(body, daemon.settings, request_id)

    with daemon.completion_slots.take():
        raw = await guards.read_body(request)
        body, prepared = await asyncio.to_thread(prepare, raw, await daemon.loaded())
        format = format_type(request_id, daemon.engine.info.id)
        with daemon.generating(prepared) as relay:
            try:
                if body.stream:
                    chunks = _chunks(relay, format, body.stream_options.include_usage)
                    return await sending.stream(request, chunks)
                return await sending.whole(request, await _whole(relay, format))
            except asyncio.CancelledError:
                log.info("request cancelled by its client")
                raise


async def _whole(relay: Relay, format: Format) -> str:
    deltas = [delta async for batch in relay.deltas(WAIT_SECONDS) for delta in batch]
    finish_reason = _finish(relay)

    def render() -> str:
        return json.dumps(format.whole(collect(deltas), finish_reason, relay.outcome))

    # With log probabilities, a long reply runs to megabytes.
    return await asyncio.to_thread(render)


async def _chunks(
    relay: Relay, format: Format, include_usage: bool
) -> AsyncGenerator[list[str], None]:
    try:
        yield _texts(format.opening())
        async for deltas in relay.deltas(STREAM_INTERVAL_SECONDS):
            yield _texts(format.chunks(collect(deltas)))
        last = [format.closing(_finish(relay))]
        yield _texts([*last, format.usage_chunk(relay.outcome)] if include_usage else last)
    except Exception as error:  # The status has gone out, so the failure travels as an event.
        yield _texts([failures.report(error)[1]])


def _texts(chunks: Iterable[Body]) -> list[str]:
    return [json.dumps(chunk, separators=(",", ":")) for chunk in chunks]


def _finish(relay: Relay) -> str:
    """Log the end of a reply, and return the reason for it."""
    usage, timings = relay.outcome.usage, relay.outcome.timings
    finish_reason = relay.parser.finish_reason or relay.outcome.finish_reason
    log.info(
        "request finished",
        finish_reason=finish_reason,
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=usage.prompt_tokens_details.cached_tokens,
        completion_tokens=usage.completion_tokens,
        accepted_draft_tokens=usage.accepted_draft_tokens,
        rejected_draft_tokens=usage.rejected_draft_tokens,
        decode_tokens_per_second=round(timings.decode_tokens_per_second, 1),
    )
    return finish_reason
