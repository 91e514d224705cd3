"""The routes that describe the daemon, and the one that changes its settings."""

import asyncio
import time
from collections.abc import AsyncGenerator
from datetime import UTC, datetime

from aiohttp import web
from pydantic import BaseModel

from mtplxd.api import guards, sending
from mtplxd.api.daemon import DAEMON, Daemon
from mtplxd.schema.controls import ModelControls
from mtplxd.schema.events import StatsEvent
from mtplxd.schema.replies import ModelCard, ModelList

# Each wake-up takes a core from the kernels, so events go out in batches.
EVENT_INTERVAL_SECONDS = 0.25
STATS_INTERVAL_SECONDS = 0.5


async def models(request: web.Request) -> web.Response:
    card = await _model_card(request)
    page = {"has_more": False, "first_id": card["id"], "last_id": card["id"]}
    listing = ModelList(object="list", data=[card])
    return web.json_response({**listing, **page} if _is_anthropic(request) else listing)


async def model(request: web.Request) -> web.Response:
    return web.json_response(await _model_card(request))


async def model_controls(request: web.Request) -> web.Response:
    daemon = request.app[DAEMON]
    await daemon.loaded()
    return _reply(ModelControls(draft_control=daemon.draft_control()))


async def settings(request: web.Request) -> web.Response:
    return _reply(request.app[DAEMON].applied_settings())


async def change_settings(request: web.Request) -> web.Response:
    daemon = request.app[DAEMON]
    daemon.change_settings(
        await daemon.prepare(guards.parse_object, await guards.read_body(request))
    )
    return await settings(request)


async def stats(request: web.Request) -> web.Response:
    return _reply(request.app[DAEMON].stats())


async def health(request: web.Request) -> web.Response:
    report = request.app[DAEMON].health()
    # A model that was unloaded for idleness comes back with the next request.
    return _reply(report, 200 if report.status in ("ready", "unloaded") else 503)


async def events(request: web.Request) -> web.StreamResponse:
    daemon = request.app[DAEMON]
    with daemon.event_slots.take():
        return await sending.stream(request, _events(daemon, daemon.telemetry.feed.position))


async def _events(daemon: Daemon, position: int) -> AsyncGenerator[list[str], None]:
    yield [_stats_event(daemon)]
    stats_sent = time.monotonic()
    while not daemon.stopping:
        await asyncio.sleep(EVENT_INTERVAL_SECONDS)
        news, position = daemon.telemetry.feed.read(position)
        batch = [event.model_dump_json() for event in news]
        if daemon.stopping or time.monotonic() - stats_sent >= STATS_INTERVAL_SECONDS:
            stats_sent = time.monotonic()
            batch.append(_stats_event(daemon))
        yield batch


def _stats_event(daemon: Daemon) -> str:
    snapshot = daemon.stats()
    return StatsEvent(time=snapshot.time, stats=snapshot).model_dump_json()


def _is_anthropic(request: web.Request) -> bool:
    return "anthropic-version" in request.headers


async def _model_card(request: web.Request) -> ModelCard:
    daemon = request.app[DAEMON]
    await daemon.loaded()
    info = daemon.engine.info
    card = ModelCard(
        id=info.id,
        object="model",
        created=int(daemon.started),
        owned_by="mtplxd",
        context_length=info.context_length,
        max_model_len=info.context_length,
    )
    if _is_anthropic(request):
        card["type"], card["display_name"] = "model", info.id
        card["lifecycle"], card["max_input_tokens"] = "active", info.context_length
        card["created_at"] = datetime.fromtimestamp(card["created"], UTC).isoformat()
    return card


def _reply(shape: BaseModel, status: int = 200) -> web.Response:
    return web.json_response(text=shape.model_dump_json(), status=status)
