"""The table of routes, and what happens around every request."""

import asyncio
import re
import secrets
from typing import Any

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from mtplxd import __version__
from mtplxd.api import completions, guards, limits, metrics, openapi, origins, reports
from mtplxd.api.daemon import DAEMON, REQUEST_ID, Daemon
from mtplxd.api.failures import Refusal, error_response
from mtplxd.api.openapi import Route
from mtplxd.api.store import STORE, ResponseStore
from mtplxd.chat.renderer import read_template
from mtplxd.schema import replies, routes
from mtplxd.schema.controls import AppliedSettings, DefaultModel, DefaultModelChange, ModelControls
from mtplxd.schema.events import Event
from mtplxd.schema.messages import MessageReply, MessagesRequest, TokenCount
from mtplxd.schema.requests import ChatRequest, CompletionRequest
from mtplxd.schema.responses import Response, ResponsesRequest
from mtplxd.schema.stats import Health, Stats

_ID_PREFIXES = {
    routes.CHAT: "chatcmpl-",
    routes.COMPLETIONS: "cmpl-",
    routes.MESSAGES: "msg_",
    routes.RESPONSES: "resp_",
}


def make_app(daemon: Daemon) -> web.Application:
    app = web.Application(middlewares=[_around], client_max_size=limits.BODY_BYTES)
    app[DAEMON], app[STORE] = daemon, ResponseStore()
    if daemon.settings.chat_template:
        read_template(daemon.settings.chat_template)  # Refuse it now, before the model loads.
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
        Route("POST", routes.MESSAGES, completions.message, "Anthropic's Messages API.",
              body=MessagesRequest, reply=MessageReply, event=replies.NamedEvent),
        Route("POST", routes.COUNT_TOKENS, completions.count_tokens, "Count a prompt's tokens.",
              body=MessagesRequest, reply=TokenCount),
        Route("POST", routes.RESPONSES, completions.response, "OpenAI's Responses API.",
              body=ResponsesRequest, reply=Response, event=replies.NamedEvent),
        Route("GET", routes.RESPONSES + "/{id:.+}", completions.stored_response,
              "A response that is still stored.", reply=Response),
        Route("DELETE", routes.RESPONSES + "/{id:.+}", completions.delete_response,
              "Forget a response.", reply=dict),
        Route("GET", routes.MODELS, reports.models, "List the models, the default first.",
              reply=replies.ModelList),
        Route("GET", routes.MODELS + "/{id:.+}", reports.model, "The model that a name gets.",
              reply=replies.ModelCard),
        Route("GET", routes.CONTROLS, reports.model_controls, "The depths that can be chosen.",
              reply=ModelControls, chooses=True),
        Route("POST", routes.DEFAULT_MODEL, reports.change_default_model,
              "Load a model and make it the default. Only on the Unix socket.",
              body=DefaultModelChange, reply=DefaultModel),
        Route("GET", routes.STATS, reports.stats, "All that the dashboard shows.", reply=Stats,
              chooses=True),
        Route("GET", routes.EVENTS, reports.events, "Follow the daemon's work.", event=Event,
              chooses=True),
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
    request_id = f"{_ID_PREFIXES.get(request.path, 'req-')}{secrets.token_hex(12)}"
    request[REQUEST_ID] = request_id
    with structlog.contextvars.bound_contextvars(request_id=request_id):
        try:
            guards.check_caller(request, request.app[DAEMON].settings)
            if origins.is_preflight(request):
                return origins.preflight(request)
            return await handler(request)
        except web.HTTPMethodNotAllowed as error:
            allowed = ", ".join(sorted(error.allowed_methods))
            response = error_response(
                request, Refusal(405, "invalid_method", f"This route takes {allowed}.")
            )
            response.headers["Allow"] = allowed
            return response
        except web.HTTPNotFound:
            message = f"There is no route {request.path[:100]!r}. {_advice(request.path)}"
            return error_response(request, Refusal(404, "not_found", message))
        except Exception as error:
            return error_response(request, error)


def _advice(path: str) -> str:
    if path.startswith("/v1/v1/"):
        return "Anthropic's clients add /v1 themselves, so give them a base URL without it."
    if re.match(r"(/v1|/api)?/(embed|rerank|audio|images|moderations)", path):
        return "This daemon only generates text. Use another server for that."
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
    origins.add_headers(request, response, request.app[DAEMON].settings)
