"""Server-sent events."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from aiohttp import web

from mtplxd.api import limits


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
    try:
        async with aclosing(batches):
            await response.prepare(request)
            async for batch in batches:
                if batch or time.monotonic() - written >= limits.KEEP_ALIVE_SECONDS:
                    text = "".join(f"data: {data}\n\n" for data in batch) or ": ping\n\n"
                    await _write(response, text)
                    written = time.monotonic()
        await _write(response, "data: [DONE]\n\n")
    except (ConnectionError, TimeoutError):
        # Closing gently would wait for ever on a reader that has stalled.
        if request.transport:
            request.transport.abort()
    return response


async def _write(response: web.StreamResponse, text: str) -> None:
    async with asyncio.timeout(limits.CLIENT_SECONDS):
        await response.write(text.encode())
