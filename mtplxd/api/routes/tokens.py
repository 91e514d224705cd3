"""The routes that show a prompt and its tokens, without running the model."""

import json
from collections.abc import Callable
from typing import TypeVar

from aiohttp import web

from mtplxd.api.daemon.state import DAEMON
from mtplxd.api.http import bodies
from mtplxd.api.routes.generation import receive
from mtplxd.api.routes.openapi import Route
from mtplxd.chat.processor import ChatProcessor
from mtplxd.schema import routes, tokens
from mtplxd.schema.base import RequestBody
from mtplxd.schema.messages import MessagesRequest, TokenCount
from mtplxd.schema.requests import ChatRequest
from mtplxd.settings import Settings

Kind = TypeVar("Kind", bound=RequestBody)


def _route(
    path: str,
    summary: str,
    kind: type[Kind],
    reply: type,
    answer: Callable[[ChatProcessor, Kind, Settings], object],
) -> Route:
    """A route whose reply has one field, for which `answer` gives the value."""
    (field,) = reply.__annotations__

    async def handler(request: web.Request) -> web.Response:
        daemon = request.app[DAEMON]
        async with receive(request) as (raw, model):
            async with daemon.loaded(model) as chat, daemon.worker(raw) as worker:
                body = await worker.run(bodies.parse_request, kind, raw)
                value = await worker.run(answer, chat, body, model.engine.settings)
                text = await worker.run(json.dumps, {field: value})
                del body, value
            return await bodies.send_json(request, text)

    return Route("POST", path, handler, summary, body=kind, reply=reply)


# fmt: off
ROUTES = [
    _route(routes.COUNT_TOKENS, "Count a prompt's tokens.", MessagesRequest, TokenCount,
           ChatProcessor.count_tokens),
    _route(routes.APPLY_TEMPLATE, "A chat request's prompt.", ChatRequest, tokens.AppliedTemplate,
           ChatProcessor.apply_template),
    _route(routes.TOKENIZE, "A text's tokens.", tokens.TokenizeRequest, tokens.Tokenized,
           lambda chat, body, _: chat.tokenize(body)),
    _route(routes.DETOKENIZE, "The text of tokens.", tokens.DetokenizeRequest, tokens.Detokenized,
           lambda chat, body, _: chat.detokenize(body.tokens)),
]
# fmt: on
