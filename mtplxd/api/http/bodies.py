"""Receiving a request's body and sending a reply's, with a client that may stall or leave."""

import asyncio
import json
import re
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Any, NoReturn, TypeVar

from aiohttp import web

from mtplxd.api import limits
from mtplxd.api.http.errors import HttpError
from mtplxd.errors import RequestError
from mtplxd.schema.base import RequestBody
from mtplxd.schema.images import image_fields

Kind = TypeVar("Kind", bound=RequestBody)
_Strings = dict[str, tuple[str, int, int]]  # each one's field, and its place with its quotes

DONE = "data: [DONE]\n\n"
_IMAGE_FIELD = re.compile(rb'"(?<!\\")(url|image_url|data)"\s{0,9}:\s{0,9}(")[^"]{1024}')
_WIDE_ESCAPE = re.compile(rb"\\u(?!00)")
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


async def read(request: web.Request, allow_images: Callable[[], object] | None = None) -> bytes:
    """`allow_images` is called once a body is too large to be text. Without it, that is refused."""
    most = limits.BODY_BYTES if allow_images else limits.TEXT_BYTES
    if (request.content_length or 0) > most:
        raise _too_large()
    body = bytearray()
    try:
        async with asyncio.timeout(limits.CLIENT_SECONDS):
            # In pieces: `request.read()` unpacks tens of megabytes without a pause.
            async for piece in request.content.iter_chunked(2**16):
                body += piece
                if len(body) > most:
                    raise _too_large()
                if allow_images and len(body) - len(piece) <= limits.TEXT_BYTES < len(body):
                    allow_images()
                await asyncio.sleep(0)
        return bytes(body)
    except TimeoutError:
        message = "The request body did not arrive in time."
        raise HttpError(408, "request_timeout", message) from None
    except web.RequestPayloadError:
        raise RequestError("The request body does not match its length or encoding.") from None


def _too_large() -> HttpError:
    message = (
        f"The request body is over {limits.TEXT_BYTES >> 20} MiB apart from its images, or over "
        f"{limits.BODY_BYTES >> 20} MiB with them."
    )
    return HttpError(413, "request_too_large", message)


def parse_object(body: bytes) -> dict[str, Any]:
    """A body as a JSON object. A large one takes a while, so keep this off the event loop.

    Past the limit for text, what may be images is left out.
    """
    body = _with_names(body, _long_strings(body))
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


def parse_request(kind: type[Kind], body: bytes) -> Kind:
    """A body as a request. The images of a large one go round the parser and the validators.

    Those would copy them many times, at four bytes a letter if the body held one emoji.
    """
    strings = _long_strings(body)
    parsed = kind.parse(parse_object(_with_names(body, strings)))
    if strings.keys() - (images := {part.url for part in parsed.images().values()}):
        strings = {name: strings[name] for name in strings if name in images}
        parsed = kind.parse(parse_object(_with_names(body, strings)))
    for place, part in parsed.images().items() if strings else ():
        if found := strings.get(part.url):
            field, start, stop = found
            try:
                if body.find(b"\\", start, stop) < 0:
                    text = str(memoryview(body)[start + 1 : stop - 1], "ascii", "ignore")
                elif _WIDE_ESCAPE.search(body, start, stop):
                    raise ValueError("the image is not in base64")
                else:
                    text = json.loads(str(memoryview(body)[start:stop], "ascii", "ignore"))
                part.url = image_fields({field: text})["url"]
            except ValueError as error:
                raise RequestError.at(place, f"{error}.", "invalid_value") from None
    return parsed


def _long_strings(body: bytes) -> _Strings:
    """The strings that may be a large body's images, each by a name that passes for a data URL."""
    strings, nonce, stop = _Strings(), secrets.token_hex(8), 0
    while len(body) > limits.TEXT_BYTES and (found := _IMAGE_FIELD.search(body, stop)):
        if not (stop := body.find(b'"', found.end()) + 1):
            break
        if body[stop - 2] != ord("\\"):
            strings[f"data:{nonce}{stop};base64,"] = found[1].decode(), found.start(2), stop
    return strings


def _with_names(body: bytes, strings: _Strings) -> bytes:
    view, pieces, done = memoryview(body), list[bytes | memoryview](), 0
    for name, (_, start, stop) in strings.items():
        pieces += view[done:start], json.dumps(name).encode()
        done = stop
    if sum(map(len, pieces)) + len(body) - done > limits.TEXT_BYTES:
        raise _too_large()
    return b"".join([*pieces, view[done:]]) if strings else body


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
