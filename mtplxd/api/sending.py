"""Sending a reply, whole or as server-sent events, to a client that may stall or leave."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from typing import NamedTuple

from aiohttp import web

from mtplxd.api import limits


class Named(NamedTuple):
    event: str
    data: str


async def whole(
    request: web.Request, text: str, headers: Mapping[str, str] | None = None
) -> web.Response:
    """Send JSON, and return only once it has left, so that unread replies cannot pile up."""
    response = web.json_response(text=text, headers=headers)
    with _dropping_on_failure(request):
        async with asyncio.timeout(limits.CLIENT_SECONDS):
            await response.prepare(request)
            await response.write_eof()
    return response


async def stream(
    request: web.Request,
    batches: AsyncGenerator[Sequence[str | Named], None],
    headers: Mapping[str, str] | None = None,
    *,
    done: bool = True,
) -> web.StreamResponse:
    """Send each batch of JSON texts in one write. Empty batches keep the connection alive."""
    response = web.StreamResponse(
        headers={
            "Content-Type": "text/event-stream; charset=utf-8",
            "Cache-Control": "no-cache",
            "X-Accel-Buffering": "no",
            **(headers or {}),
        }
    )
    written = time.monotonic()
    with _dropping_on_failure(request):
        async with aclosing(batches):
            await response.prepare(request)
            async for batch in batches:
                if batch or time.monotonic() - written >= limits.KEEP_ALIVE_SECONDS:
                    await _write(response, "".join(map(_frame, batch)) or ": ping\n\n")
                    written = time.monotonic()
        if done:
            await _write(response, _frame("[DONE]"))
    return response


def _frame(event: str | Named) -> str:
    if isinstance(event, Named):
        return f"event: {event.event}\n{_frame(event.data)}"
    return f"data: {event}\n\n"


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
