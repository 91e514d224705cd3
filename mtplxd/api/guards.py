"""What a request must pass before it is served. On TCP, that keeps web pages and strangers out."""

import asyncio
import hmac
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn
from urllib.parse import urlsplit

from aiohttp import web

from mtplxd.api import limits, origins, preparing
from mtplxd.api.failures import Refusal
from mtplxd.errors import BusyError, RequestError
from mtplxd.settings import Settings
from mtplxd.settings.model import is_loopback


def check_caller(request: web.Request, settings: Settings) -> None:
    if _is_owner(request):
        return
    headers = request.headers
    # DNS rebinding gives a page our address under its own name. Off loopback the daemon cannot
    # know its names, and the key does this job.
    if is_loopback(settings.host) and not _names_loopback(headers.get("Host", "")):
        raise Refusal(403, "invalid_host", "The Host header must be localhost or 127.0.0.1.")
    from_page = "Origin" in headers or headers.get("Sec-Fetch-Site", "none") != "none"
    if from_page and not origins.allowed_origin(request, settings):
        raise Refusal(
            403,
            "invalid_origin",
            "Web pages may not call this daemon unless its allowed_origins setting names them.",
        )
    # A browser sends no key with a preflight, whose reply says nothing.
    if settings.api_key is not None and not (from_page and origins.is_preflight(request)):
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        keys = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        expected = settings.api_key.get_secret_value().encode()
        if not any(hmac.compare_digest(k.strip().encode(errors="replace"), expected) for k in keys):
            raise Refusal(
                401,
                "invalid_api_key",
                "The API key is missing or wrong. Send the daemon's api_key as a bearer token, "
                "or in x-api-key.",
            )
    # A page can send any other type without asking first.
    if request.method in ("POST", "PATCH") and request.content_type != "application/json":
        raise Refusal(415, "invalid_content_type", "Send Content-Type: application/json.")


def require_owner(request: web.Request) -> None:
    """The API key is given to apps, which must not choose what the daemon loads."""
    if not _is_owner(request):
        raise Refusal(403, "socket_only", "This route answers only on the daemon's Unix socket.")


def _is_owner(request: web.Request) -> bool:
    """Nobody else can open the Unix socket."""
    return isinstance(request.get_extra_info("sockname"), str)


def _names_loopback(host: str) -> bool:
    try:
        return "@" not in host and is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


async def read_body(request: web.Request) -> bytes:
    too_large = Refusal(
        413, "request_too_large", f"The request body is over {limits.BODY_BYTES >> 20} MiB."
    )
    if (request.content_length or 0) > limits.BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(limits.CLIENT_SECONDS):
            # In pieces: `request.read()` unpacks tens of megabytes without a pause.
            async for piece in request.content.iter_chunked(2**16):
                body += piece
                if len(body) > limits.BODY_BYTES:
                    raise too_large
                await asyncio.sleep(0)
        return bytes(body)
    except TimeoutError:
        raise Refusal(408, "request_timeout", "The request body did not arrive in time.") from None
    except web.RequestPayloadError:
        raise RequestError("The request body does not match its length or encoding.") from None


def parse_object(body: bytes) -> dict[str, Any]:
    """A body as a JSON object. A large one takes a while, so keep this off the event loop."""
    if sum(map(body.count, b",[{")) > limits.JSON_MARKS:
        message = f"The request body has over {limits.JSON_MARKS:,} commas and opening brackets."
        raise Refusal(413, "request_too_large", message)
    too_deep = RequestError(
        f"The request body is nested more than {limits.NESTING} levels deep.", code="invalid_json"
    )
    try:
        data = preparing.loads(body, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(data, dict):
        raise RequestError("The request body must be a JSON object.", code="invalid_json")
    level: list[Any] = [data]
    for _ in range(limits.NESTING):
        children = (c for n in level for c in (n.values() if isinstance(n, dict) else n))
        if not (level := [child for child in children if isinstance(child, (dict, list))]):
            return data
    raise too_deep


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


class Slots:
    """A bound on how many of something are open at once."""

    def __init__(self, count: int, what: str) -> None:
        self._free = count
        self._complaint = f"{count} {what} are open already. Try again shortly."

    @contextmanager
    def take(self) -> Iterator[None]:
        if not self._free:
            raise BusyError(self._complaint)
        self._free -= 1
        try:
            yield
        finally:
            self._free += 1
