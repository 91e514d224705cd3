"""The aiohttp application: every route, and the middleware around every request."""

import asyncio
import re
import secrets
import time
from typing import Any

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from mtplxd import __version__
from mtplxd.api.daemon.state import DAEMON, REQUEST_ID, Daemon
from mtplxd.api.daemon.store import STORE, ResponseStore
from mtplxd.api.http import access
from mtplxd.api.http.errors import HttpError, public_reason, report
from mtplxd.api.routes import generation, pooling, status, tokens
from mtplxd.api.routes.openapi import Route, describe
from mtplxd.chat.prompt.template import read_template
from mtplxd.schema import replies, routes
from mtplxd.schema.stats import Refusal

_ID_PREFIXES = {
    routes.CHAT: "chatcmpl-",
    routes.COMPLETIONS: "cmpl-",
    routes.MESSAGES: "msg_",
    routes.RESPONSES: "resp_",
}
_RETRY = {"Retry-After": "1"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}


def make_app(daemon: Daemon) -> web.Application:
    app = web.Application(middlewares=[_middleware])
    app[DAEMON], app[STORE] = daemon, ResponseStore()
    if daemon.settings.chat_template:
        read_template(daemon.settings.chat_template)  # Refuse it now, before the model loads.
    app.on_response_prepare.append(_add_headers)
    for route in _ROUTES:
        # A HEAD request for the events would be a stream with no end and nothing in it.
        options: dict[str, Any] = {"allow_head": not route.event} if route.method == "GET" else {}
        app.add_routes([web.route(route.method, route.path, route.handler, **options)])
    return app


async def _description(request: web.Request) -> web.Response:
    return web.json_response(await asyncio.to_thread(describe, _ROUTES))


_DESCRIPTION = Route("GET", "/openapi.json", _description, "This description.", reply=dict)
_ROUTES = [*generation.ROUTES, *pooling.ROUTES, *tokens.ROUTES, *status.ROUTES, _DESCRIPTION]


@web.middleware
async def _middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
    request_id = f"{_ID_PREFIXES.get(request.path, 'req-')}{secrets.token_hex(12)}"
    request[REQUEST_ID] = request_id
    route = f"{request.method} {request.rel_url.raw_path}"[:100]
    with structlog.contextvars.bound_contextvars(request_id=request_id, route=route):
        try:
            access.check_caller(request, request.app[DAEMON].settings)
            if access.is_preflight(request):
                return access.preflight(request)
            return await handler(request)
        except web.HTTPMethodNotAllowed as error:
            allowed = ", ".join(sorted(error.allowed_methods))
            failure = HttpError(405, "invalid_method", f"This route takes {allowed}.")
            return _refuse(request, failure, Allow=allowed)
        except web.HTTPNotFound:
            message = f"There is no route {request.path[:100]!r}. {_advice(request.path)}"
            return _refuse(request, HttpError(404, "not_found", message))
        except Exception as error:
            return _refuse(request, error)


def _refuse(request: web.Request, error: Exception, **headers: str) -> web.Response:
    failure = report(error)
    if resource := request.match_info.route.resource:
        route, reason = resource.canonical, public_reason(error, failure)
        refusal = Refusal(time=time.time(), route=route, status=failure.status, reason=reason)
        request.app[DAEMON].refusals.append(refusal)
    anthropic = request.path.startswith(routes.MESSAGES)
    body = failure.for_anthropic() if anthropic else failure.for_openai()
    headers |= _ERROR_HEADERS.get(failure.status, {})
    return web.json_response(body, status=failure.status, headers=headers)


def _advice(path: str) -> str:
    """What a client that asks for a missing route probably needs to know."""
    if path.startswith("/v1/v1/"):
        return "Anthropic's clients add /v1 themselves, so give them a base URL without it."
    if re.match(r"(/v\d|/api)?/(embed|rerank)", path):
        return (
            f"Use {routes.EMBEDDINGS} or {routes.RERANK}, with your client's OpenAI-compatible "
            "provider."
        )
    if re.match(r"(/v1|/api)?/(audio|images|moderations)", path):
        return "This daemon writes, embeds and reranks text. Use another server for that."
    if path.startswith("/api/"):
        return "This is not Ollama's API. Choose your client's OpenAI-compatible provider."
    listing = "/openapi.json lists the routes."
    if path.startswith("/v1/"):
        return listing
    return f"{listing} OpenAI clients need a base URL ending in /v1."


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["Server"] = "mtplxd"
    response.headers[replies.VERSION_HEADER] = __version__
    if request_id := request.get(REQUEST_ID):
        response.headers["X-Request-Id"] = request_id
        if request.path.startswith(routes.MESSAGES):
            response.headers["Request-Id"] = request_id
    access.add_cors_headers(request, response, request.app[DAEMON].settings)
