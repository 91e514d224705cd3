"""Who a request is from, and on TCP whether it may call: by its key, and by its web page."""

import hashlib
import hmac
import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from aiohttp import web

from mtplxd.api.http.errors import HttpError
from mtplxd.schema.replies import UNENFORCED_HEADER, VERSION_HEADER
from mtplxd.settings import Settings
from mtplxd.settings.model import DRAFTING_SETTINGS, LIVE_SETTINGS, is_loopback, setting_name

_EXPOSED = f"X-Request-Id, Request-Id, Retry-After, {VERSION_HEADER}, {UNENFORCED_HEADER}"
_HEADER_NAMES = re.compile(r"[\w\-, ]*", re.ASCII)


def check_caller(request: web.Request, settings: Settings) -> None:
    if _is_owner(request):
        return
    headers = request.headers
    # DNS rebinding gives a page this address under its own name. Off loopback the daemon cannot
    # know its names, and the key does this job.
    if is_loopback(settings.host) and not _names_loopback(headers.get("Host", "")):
        raise HttpError(403, "invalid_host", "The Host header must be localhost or 127.0.0.1.")
    from_page = "Origin" in headers or headers.get("Sec-Fetch-Site", "none") != "none"
    if from_page and not allowed_origin(request, settings):
        raise HttpError(
            403,
            "invalid_origin",
            "Web pages may not call this daemon unless its allowed_origins setting names them.",
        )
    # A browser sends no key with a preflight, whose reply says nothing.
    if settings.api_key is not None and not (from_page and is_preflight(request)):
        expected = settings.api_key.get_secret_value().encode()
        if not any(hmac.compare_digest(key, expected) for key in _keys(request)):
            raise HttpError(
                401,
                "invalid_api_key",
                "The API key is missing or wrong. Send the daemon's api_key as a bearer token, "
                "or in x-api-key.",
            )
    # A page can send any other type without asking first.
    if request.method in ("POST", "PATCH") and request.content_type != "application/json":
        raise HttpError(415, "invalid_content_type", "Send Content-Type: application/json.")


def require_owner(request: web.Request) -> None:
    """Refuse a caller on TCP. Apps are given the API key, and must not choose what is loaded."""
    if not _is_owner(request):
        raise HttpError(403, "socket_only", "This route answers only on the daemon's Unix socket.")


def check_changes(request: web.Request, settings: Settings, keys: Iterable[str]) -> None:
    """A caller that has proved nothing may change only what changes no client's text."""
    if _is_owner(request) or settings.api_key is not None:
        return
    for name in map(setting_name, keys):
        if name in LIVE_SETTINGS and name not in DRAFTING_SETTINGS:
            message = (
                f"{name} affects every client. Change it on the Unix socket, as `mtplxd settings` "
                "does, or give the daemon an api_key."
            )
            raise HttpError(403, "socket_only", message, name)


def client_of(request: web.Request, salt: str) -> str:
    """The owner of what a request leaves behind: its transport, its key and its `cache_salt`."""
    return hashlib.sha256(repr((_is_owner(request), _keys(request), salt)).encode()).hexdigest()


def _keys(request: web.Request) -> list[bytes]:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    keys = (token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    return sorted({key.strip().encode(errors="surrogateescape") for key in keys} - {b""})


def _is_owner(request: web.Request) -> bool:
    """Whether the request came by the Unix socket, which only the daemon's user can open."""
    return isinstance(request.get_extra_info("sockname"), str)


def _names_loopback(host: str) -> bool:
    try:
        return "@" not in host and is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


def allowed_origin(request: web.Request, settings: Settings) -> str | None:
    """The request's Origin header, if `allowed_origins` names it."""
    origin = request.headers.get("Origin", "")
    for allowed in settings.allowed_origins.split(",") if settings.allowed_origins else ():
        pattern = re.escape(allowed).replace(r":\*", r"(:\d+)?").replace(r"\*", r"[\w.-]+")
        if re.fullmatch("[!-~]+" if allowed == "*" else pattern, origin.lower(), re.ASCII):
            return origin
    return None


def is_preflight(request: web.Request) -> bool:
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


def preflight(request: web.Request) -> web.Response:
    asked = request.headers.get("Access-Control-Request-Headers", "")
    headers = {
        "Access-Control-Allow-Methods": "GET, POST, PATCH, DELETE",
        "Access-Control-Allow-Headers": asked if _HEADER_NAMES.fullmatch(asked) else "",
        "Access-Control-Allow-Private-Network": "true",
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=headers)


def add_cors_headers(
    request: web.Request, response: web.StreamResponse, settings: Settings
) -> None:
    if origin := allowed_origin(request, settings):
        response.headers["Access-Control-Allow-Origin"] = origin
        response.headers["Access-Control-Expose-Headers"] = _EXPOSED
        response.headers["Vary"] = "Origin"
