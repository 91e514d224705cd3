"""Sending a reply, whole or as server-sent events, to a client that may stall or leave."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager

from aiohttp import web

from mtplxd.api import limits


async def whole(request: web.Request, text: str) -> web.Response:
    """Send JSON, and return only once it has left, so that unread replies cannot pile up."""
    response = web.json_response(text=text)
    with _dropping_on_failure(request):
        async with asyncio.timeout(limits.CLIENT_SECONDS):
            await response.prepare(request)
            await response.write_eof()
    return response


async def stream(
    request: web.Request, batches: AsyncGenerator[Sequence[str], None]
) -> web.StreamResponse:
    """Send each batch of JSON texts in one write. Empty batches keep the connection alive."""
    response = web.StreamResponse(
        headers={
            "Content-Type": "text/event-stream; charset=utf-8",
            "Cache-Control": "no-cache",
            "X-Accel-Buffering": "no",
        }
    )
    written = time.monotonic()
    with _dropping_on_failure(request):
        async with aclosing(batches):
            await response.prepare(request)
            async for batch in batches:
                if batch or time.monotonic() - written >= limits.KEEP_ALIVE_SECONDS:
                    text = "".join(f"data: {data}\n\n" for data in batch) or ": ping\n\n"
                    await _write(response, text)
                    written = time.monotonic()
        await _write(response, "data: [DONE]\n\n")
    return response


@contextmanager
def _dropping_on_failure(request: web.Request) -> Iterator[None]:
    try:
        yield
    except (ConnectionError, TimeoutError):
        # Closing gently would wait for ever on a reader that has stalled.
        if request.transport:
            request.transport.abort()


async def _write(response: web.StreamResponse, text: str) -> None:
    async with asyncio.timeout(limits.CLIENT_SECONDS):
        await response.write(text.encode())
