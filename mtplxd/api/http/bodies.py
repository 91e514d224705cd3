"""Receiving a request's body and sending a reply's, with a client that may stall or leave."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Any, NoReturn

from aiohttp import web

from mtplxd.api import limits
from mtplxd.api.http.errors import HttpError
from mtplxd.errors import RequestError

DONE = "data: [DONE]\n\n"
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


async def read(request: web.Request) -> bytes:
    message = f"The request body is over {limits.BODY_BYTES >> 20} MiB."
    if (request.content_length or 0) > limits.BODY_BYTES:
        raise HttpError(413, "request_too_large", message)
    body = bytearray()
    try:
        async with asyncio.timeout(limits.CLIENT_SECONDS):
            # In pieces: `request.read()` unpacks tens of megabytes without a pause.
            async for piece in request.content.iter_chunked(2**16):
                body += piece
                if len(body) > limits.BODY_BYTES:
                    raise HttpError(413, "request_too_large", message)
                await asyncio.sleep(0)
        return bytes(body)
    except TimeoutError:
        message = "The request body did not arrive in time."
        raise HttpError(408, "request_timeout", message) from None
    except web.RequestPayloadError:
        raise RequestError("The request body does not match its length or encoding.") from None


def parse_object(body: bytes) -> dict[str, Any]:
    """A body as a JSON object. A large one takes a while, so keep this off the event loop."""
    if sum(map(body.count, b",[{")) > limits.JSON_MARKS:
        message = f"The request body has over {limits.JSON_MARKS:,} commas and opening brackets."
        raise HttpError(413, "request_too_large", message)
    too_deep = f"The request body is nested more than {limits.NESTING} levels deep."
    try:
        # The parser would hold the GIL throughout, but for these calls into Python.
        data = json.loads(
            body,
            parse_int=lambda text: int(text),
            parse_float=lambda text: float(text),
            object_hook=lambda value: value,
            parse_constant=_refuse_constant,
        )
    except RecursionError:
        raise RequestError(too_deep, code="invalid_json") from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(data, dict):
        raise RequestError("The request body must be a JSON object.", code="invalid_json")
    level: list[Any] = [data]
    for _ in range(limits.NESTING):
        children = (c for n in level for c in (n.values() if isinstance(n, dict) else n))
        if not (level := [child for child in children if isinstance(child, (dict, list))]):
            return data
    raise RequestError(too_deep, code="invalid_json")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


async def send_json(
    request: web.Request, text: str, headers: Mapping[str, str] | None = None
) -> web.Response:
    """Send JSON, and return only once it has left, so that unread replies cannot pile up."""
    response = web.json_response(text=text, headers=headers)
    with _abort_on_failure(request):
        async with asyncio.timeout(limits.CLIENT_SECONDS):
            await response.prepare(request)
            await response.write_eof()
    return response


async def send_events(
    request: web.Request, texts: AsyncGenerator[str, None], headers: Mapping[str, str]
) -> web.StreamResponse:
    """Send each text of `frame`s in one write. After a silence, an empty one becomes a comment."""
    response = web.StreamResponse(headers={**_STREAM_HEADERS, **headers})
    last_write = time.monotonic()
    with _abort_on_failure(request):
        async with aclosing(texts):
            await response.prepare(request)
            async for text in texts:
                if text or time.monotonic() - last_write >= limits.KEEP_ALIVE_SECONDS:
                    async with asyncio.timeout(limits.CLIENT_SECONDS):
                        await response.write(text.encode() or b": ping\n\n")
                    last_write = time.monotonic()
    return response


def frame(data: str, name: str | None = None) -> str:
    """One server-sent event."""
    return f"event: {name}\ndata: {data}\n\n" if name else f"data: {data}\n\n"


@contextmanager
def _abort_on_failure(request: web.Request) -> Iterator[None]:
    try:
        yield
    except (ConnectionError, TimeoutError):
        # Closing gently would wait for ever on a client that has stalled.
        if request.transport:
            request.transport.abort()
