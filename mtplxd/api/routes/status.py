"""The routes that describe the daemon, and those that change its settings and its default model."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from datetime import UTC, datetime
from math import inf

from aiohttp import web
from pydantic import BaseModel

from mtplxd import __version__
from mtplxd.api.daemon.models import ServedModel
from mtplxd.api.daemon.state import DAEMON
from mtplxd.api.daemon.stats import snapshot
from mtplxd.api.http import access, bodies
from mtplxd.api.routes.metrics import metrics
from mtplxd.api.routes.openapi import Route, SettingsChange
from mtplxd.errors import UnrunnableError
from mtplxd.schema import routes
from mtplxd.schema.controls import AppliedSettings, DefaultModel, DefaultModelChange, ModelControls
from mtplxd.schema.events import Event, StatsEvent
from mtplxd.schema.replies import ModelCard, ModelList
from mtplxd.schema.stats import Health, Stats
from mtplxd.settings import LIVE_SETTINGS
from mtplxd.settings.model import parse_value

# Each wake-up takes a core from the kernels, so events go out in batches.
EVENT_INTERVAL_SECONDS = 0.25
STATS_INTERVAL_SECONDS = 0.5
_SETTINGS_PATHS = (routes.SETTINGS, "/settings")


async def models(request: web.Request) -> web.Response:
    daemon = request.app[DAEMON]
    await daemon.wait_ready()
    cards = []
    for model in await daemon.models.allowed():
        with suppress(UnrunnableError):
            cards.append(await _model_card(request, model))
    page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    listing = ModelList(object="list", data=cards)
    return web.json_response({**listing, **page} if _is_anthropic(request) else listing)


async def model(request: web.Request) -> web.Response:
    daemon = request.app[DAEMON]
    await daemon.wait_ready()
    chosen = daemon.models.choose(request.match_info["id"])
    return web.json_response(await _model_card(request, chosen))


async def model_controls(request: web.Request) -> web.Response:
    daemon = request.app[DAEMON]
    await daemon.wait_ready()
    with daemon.models.using(await daemon.choose(request.query.get("model"))) as chosen:
        async with daemon.loaded(chosen):
            return _reply(ModelControls(draft_control=chosen.draft_control()))


async def change_default_model(request: web.Request) -> web.Response:
    access.require_owner(request)
    daemon = request.app[DAEMON]
    body = await daemon.parse_json(await bodies.read(request))
    name = parse_value("model", body.get("model") or "")
    return _reply(await daemon.use(str(name)))


async def settings(request: web.Request) -> web.Response:
    daemon = request.app[DAEMON]
    model, configured = daemon.models.default, daemon.settings.shown()
    values, totals = model.engine.settings.shown(), model.telemetry.totals()
    control = model.draft_control() if model.chat else None
    fixed = control.value if control else daemon.settings.draft_block_size
    applied = AppliedSettings(
        **{**values, "port": daemon.port, "draft_block_size": "auto" if fixed is None else fixed},
        draft_control=control,
        accepted_draft_tokens=totals.accepted_draft_tokens,
        rejected_draft_tokens=totals.rejected_draft_tokens,
        sources={
            name: daemon.settings.source(name) if value == configured[name] else "live"
            for name, value in values.items()
        },
        live=list(LIVE_SETTINGS),
    )
    return _reply(applied)


async def change_settings(request: web.Request) -> web.Response:
    daemon = request.app[DAEMON]
    changes = await daemon.parse_json(await bodies.read(request))
    access.check_changes(request, daemon.settings, changes)
    daemon.change_settings(changes)
    return await settings(request)


async def stats(request: web.Request) -> web.Response:
    return _reply(snapshot(request.app[DAEMON], _chosen(request)))


async def health(request: web.Request) -> web.Response:
    daemon = request.app[DAEMON]
    report = Health(status=daemon.status(daemon.models.default), version=__version__)
    report.ranks = daemon.leader.size if daemon.leader else 1
    if daemon.chat:
        report.model, report.backend = daemon.engine.info.id, daemon.engine.info.backend
    # A model that was unloaded for idleness comes back with the next request.
    return _reply(report, 200 if report.status in ("ready", "unloaded") else 503)


async def events(request: web.Request) -> web.StreamResponse:
    with request.app[DAEMON].event_slots.take():
        followed = _chosen(request)
        texts = _events(request, followed, followed.telemetry.feed.position)
        del followed  # The stream may outlast its model by weeks.
        return await bodies.send_events(request, texts, {})


async def _events(
    request: web.Request, followed: ServedModel, position: int
) -> AsyncGenerator[str, None]:
    daemon = request.app[DAEMON]
    yield _stats_frame(request)
    stats_sent = time.monotonic()
    while not daemon.stopping:
        await asyncio.sleep(EVENT_INTERVAL_SECONDS)
        if (chosen := _chosen(request)) is not followed:  # The default has changed.
            followed, position, stats_sent = chosen, chosen.telemetry.feed.position, -inf
        news, position = followed.telemetry.feed.read(position)
        text = "".join(bodies.frame(event.model_dump_json()) for event in news)
        if daemon.stopping or time.monotonic() - stats_sent >= STATS_INTERVAL_SECONDS:
            stats_sent = time.monotonic()
            text += _stats_frame(request)
        yield text
    yield bodies.DONE


def _stats_frame(request: web.Request) -> str:
    stats = snapshot(request.app[DAEMON], _chosen(request))
    return bodies.frame(StatsEvent(time=stats.time, stats=stats).model_dump_json())


def _chosen(request: web.Request) -> ServedModel:
    """A watcher may outlast its model. It then gets the default, as `about` tells it."""
    models = request.app[DAEMON].models
    with suppress(UnrunnableError):
        return models.choose(request.query.get("model"))
    return models.default


def _is_anthropic(request: web.Request) -> bool:
    return "anthropic-version" in request.headers


async def _model_card(request: web.Request, model: ServedModel) -> ModelCard:
    started = int(request.app[DAEMON].started)
    card = ModelCard(id=model.id, object="model", created=started, owned_by="mtplxd")
    card["context_length"] = card["max_model_len"] = length = await model.context_length()
    if not _is_anthropic(request):  # There, that name is taken by an object.
        card["capabilities"] = await model.capabilities()
    else:
        card["type"], card["display_name"], card["lifecycle"] = "model", model.id, "active"
        card["created_at"] = datetime.fromtimestamp(started, UTC).isoformat()
        card["max_input_tokens"] = length
    return card


def _reply(shape: BaseModel, status: int = 200) -> web.Response:
    return web.json_response(text=shape.model_dump_json(), status=status)


# fmt: off
ROUTES = [
    Route("GET", routes.MODELS, models, "List the models, the default first.", reply=ModelList),
    Route("GET", routes.MODELS + "/{id:.+}", model, "The model that a name gets.", reply=ModelCard),
    Route("GET", routes.CONTROLS, model_controls, "The depths that can be chosen.",
          reply=ModelControls, takes_model=True),
    Route("POST", routes.DEFAULT_MODEL, change_default_model,
          "Load a model and make it the default. Only on the Unix socket.",
          body=DefaultModelChange, reply=DefaultModel),
    Route("GET", routes.STATS, stats, "All that the dashboard shows.", reply=Stats,
          takes_model=True),
    Route("GET", routes.EVENTS, events, "Follow the daemon's work.", event=Event, takes_model=True),
    Route("GET", routes.HEALTH, health, "200 if ready, else 503 with the same body.", reply=Health),
    Route("GET", "/metrics", metrics, "The stats, for Prometheus."),
    *(Route("GET", path, settings, "The settings in force.", reply=AppliedSettings)
      for path in _SETTINGS_PATHS),
    *(Route(method, path, change_settings, "Apply all of the changes or none.",
            body=SettingsChange, reply=AppliedSettings)
      for path in _SETTINGS_PATHS for method in ("PATCH", "POST")),
]
# fmt: on
