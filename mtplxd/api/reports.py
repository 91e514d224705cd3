"""The routes that describe the daemon, and those that change its settings and its default model."""

import asyncio
import time
from collections.abc import AsyncGenerator
from datetime import UTC, datetime
from math import inf

from aiohttp import web
from pydantic import BaseModel

from mtplxd.api import guards, sending
from mtplxd.api.daemon import DAEMON
from mtplxd.api.served import ServedModel
from mtplxd.loader import library
from mtplxd.schema.controls import ModelControls
from mtplxd.schema.events import StatsEvent
from mtplxd.schema.replies import ModelCard, ModelList
from mtplxd.settings.model import parse_value

# Each wake-up takes a core from the kernels, so events go out in batches.
EVENT_INTERVAL_SECONDS = 0.25
STATS_INTERVAL_SECONDS = 0.5


async def models(request: web.Request) -> web.Response:
    daemon = request.app[DAEMON]
    await daemon.loaded()
    cards = [await _model_card(request, model) for model in daemon.models.offered()]
    page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    listing = ModelList(object="list", data=cards)
    return web.json_response({**listing, **page} if _is_anthropic(request) else listing)


async def model(request: web.Request) -> web.Response:
    daemon = request.app[DAEMON]
    await daemon.loaded()
    chosen = daemon.models.choose(request.match_info["id"])
    return web.json_response(await _model_card(request, chosen))


async def model_controls(request: web.Request) -> web.Response:
    daemon = request.app[DAEMON]
    await daemon.loaded()
    with daemon.models.using(_chosen(request)) as chosen:
        async with daemon.turn(chosen):
            return _reply(ModelControls(draft_control=chosen.draft_control()))


async def change_default_model(request: web.Request) -> web.Response:
    guards.require_owner(request)
    daemon = request.app[DAEMON]
    body = await daemon.prepare(guards.parse_object, await guards.read_body(request))
    name = parse_value("model", body.get("model") or "")
    return _reply(await daemon.use(str(name)))


async def settings(request: web.Request) -> web.Response:
    return _reply(request.app[DAEMON].applied_settings())


async def change_settings(request: web.Request) -> web.Response:
    daemon = request.app[DAEMON]
    daemon.change_settings(
        await daemon.prepare(guards.parse_object, await guards.read_body(request))
    )
    return await settings(request)


async def stats(request: web.Request) -> web.Response:
    return _reply(request.app[DAEMON].stats(_chosen(request)))


async def health(request: web.Request) -> web.Response:
    report = request.app[DAEMON].health()
    # A model that was unloaded for idleness comes back with the next request.
    return _reply(report, 200 if report.status in ("ready", "unloaded") else 503)


async def events(request: web.Request) -> web.StreamResponse:
    with request.app[DAEMON].event_slots.take():
        followed = _chosen(request)
        batches = _events(request, followed, followed.telemetry.feed.position)
        del followed  # The stream may outlast its model by weeks.
        return await sending.stream(request, batches)


async def _events(
    request: web.Request, followed: ServedModel, position: int
) -> AsyncGenerator[list[str], None]:
    daemon = request.app[DAEMON]
    yield [_stats_event(request)]
    stats_sent = time.monotonic()
    while not daemon.stopping:
        await asyncio.sleep(EVENT_INTERVAL_SECONDS)
        if (chosen := _chosen(request)) is not followed:  # The default has changed.
            followed, position, stats_sent = chosen, chosen.telemetry.feed.position, -inf
        news, position = followed.telemetry.feed.read(position)
        batch = [event.model_dump_json() for event in news]
        if daemon.stopping or time.monotonic() - stats_sent >= STATS_INTERVAL_SECONDS:
            stats_sent = time.monotonic()
            batch.append(_stats_event(request))
        yield batch


def _stats_event(request: web.Request) -> str:
    snapshot = request.app[DAEMON].stats(_chosen(request))
    return StatsEvent(time=snapshot.time, stats=snapshot).model_dump_json()


def _chosen(request: web.Request) -> ServedModel:
    return request.app[DAEMON].models.choose(request.query.get("model"))


def _is_anthropic(request: web.Request) -> bool:
    return "anthropic-version" in request.headers


async def _model_card(request: web.Request, model: ServedModel) -> ModelCard:
    started = int(request.app[DAEMON].started)
    card = ModelCard(id=model.id, object="model", created=started, owned_by="mtplxd")
    if model.chat:
        length: int | None = model.engine.info.context_length
    else:
        length = await asyncio.to_thread(library.context_length_of, model.engine.settings)
    if length:
        card["context_length"] = card["max_model_len"] = length
    if _is_anthropic(request):
        card["type"], card["display_name"], card["lifecycle"] = "model", model.id, "active"
        card["created_at"] = datetime.fromtimestamp(started, UTC).isoformat()
        if length:
            card["max_input_tokens"] = length
    return card


def _reply(shape: BaseModel, status: int = 200) -> web.Response:
    return web.json_response(text=shape.model_dump_json(), status=status)
