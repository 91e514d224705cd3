"""The table of routes, and what happens around every request."""

import asyncio
import secrets
from typing import Any

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from mtplxd import __version__
from mtplxd.api import completions, guards, limits, metrics, openapi, reports
from mtplxd.api.daemon import DAEMON, REQUEST_ID, Daemon
from mtplxd.api.failures import Refusal, error_response
from mtplxd.api.openapi import Route
from mtplxd.schema import replies, routes
from mtplxd.schema.controls import AppliedSettings, ModelControls
from mtplxd.schema.events import Event
from mtplxd.schema.requests import ChatRequest, CompletionRequest
from mtplxd.schema.stats import Health, Stats

_ID_PREFIXES = {routes.CHAT: "chatcmpl", routes.COMPLETIONS: "cmpl"}


def make_app(daemon: Daemon) -> web.Application:
    app = web.Application(middlewares=[_around], client_max_size=limits.BODY_BYTES)
    app[DAEMON] = daemon
    app.on_response_prepare.append(_add_headers)
    for route in _routes():
        # A HEAD request for the events would be a stream with no end and nothing in it.
        options: dict[str, Any] = {"allow_head": not route.event} if route.method == "GET" else {}
        app.add_routes([web.route(route.method, route.path, route.handler, **options)])
    return app


def _routes() -> list[Route]:
    change = openapi.settings_change()
    # fmt: off
    table = [
        Route("POST", routes.CHAT, completions.chat_completion, "Answer a conversation.",
              body=ChatRequest, reply=replies.ChatCompletion, event=replies.ChatChunk),
        Route("POST", routes.COMPLETIONS, completions.completion, "Continue a text.",
              body=CompletionRequest, reply=replies.Completion, event=replies.Completion),
        Route("GET", routes.MODELS, reports.models, "List the loaded model.",
              reply=replies.ModelList),
        Route("GET", routes.MODELS + "/{id:.+}", reports.model, "The loaded model, by any name.",
              reply=replies.ModelCard),
        Route("GET", routes.CONTROLS, reports.model_controls, "The depths that can be chosen.",
              reply=ModelControls),
        Route("GET", routes.STATS, reports.stats, "All that the dashboard shows.", reply=Stats),
        Route("GET", routes.EVENTS, reports.events, "Follow the daemon's work.", event=Event),
        Route("GET", routes.HEALTH, reports.health, "200 if ready, else 503 with the same body.",
              reply=Health),
        Route("GET", "/metrics", metrics.metrics, "The stats, for Prometheus."),
        Route("GET", "/openapi.json", _description, "This description.", reply=dict),
    ]
    for path in (routes.SETTINGS, "/settings"):
        table.append(Route("GET", path, reports.settings, "The settings in force.",
                           reply=AppliedSettings))
        table += [Route(method, path, reports.change_settings, "Apply all of the changes or none.",
                        body=change, reply=AppliedSettings) for method in ("PATCH", "POST")]
    # fmt: on
    return table


async def _description(request: web.Request) -> web.Response:
    return web.json_response(await asyncio.to_thread(lambda: openapi.describe(_routes())))


@web.middleware
async def _around(request: web.Request, handler: Handler) -> web.StreamResponse:
    request_id = f"{_ID_PREFIXES.get(request.path, 'req')}-{secrets.token_hex(12)}"
    request[REQUEST_ID] = request_id
    with structlog.contextvars.bound_contextvars(request_id=request_id):
        try:
            guards.check_caller(request, request.app[DAEMON].settings)
            return await handler(request)
        except web.HTTPMethodNotAllowed as error:
            allowed = ", ".join(sorted(error.allowed_methods))
            response = error_response(
                Refusal(405, "invalid_method", f"This route takes {allowed}.")
            )
            response.headers["Allow"] = allowed
            return response
        except web.HTTPNotFound:
            advice = "/openapi.json lists the routes. OpenAI clients need a base URL ending in /v1."
            message = f"There is no route {request.path[:100]!r}. {advice}"
            return error_response(Refusal(404, "not_found", message))
        except Exception as error:
            return error_response(error)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["Server"] = "mtplxd"
    response.headers[replies.VERSION_HEADER] = __version__
    if request_id := request.get(REQUEST_ID):
        response.headers["X-Request-Id"] = request_id
