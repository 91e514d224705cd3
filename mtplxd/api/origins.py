"""Cross-origin calls, from the browser and desktop apps that `allowed_origins` names."""

import re

from aiohttp import web

from mtplxd.schema.replies import UNENFORCED_HEADER, VERSION_HEADER
from mtplxd.settings import Settings

_EXPOSED = f"X-Request-Id, Request-Id, Retry-After, {VERSION_HEADER}, {UNENFORCED_HEADER}"
_HEADER_NAMES = re.compile(r"[\w\-, ]*", re.ASCII)


def allowed_origin(request: web.Request, settings: Settings) -> str | None:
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


def add_headers(request: web.Request, response: web.StreamResponse, settings: Settings) -> None:
    if origin := allowed_origin(request, settings):
        response.headers["Access-Control-Allow-Origin"] = origin
        response.headers["Access-Control-Expose-Headers"] = _EXPOSED
        response.headers["Vary"] = "Origin"
