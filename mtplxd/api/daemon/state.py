"""The daemon's state, which every handler reaches through the application."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from typing import Any

import structlog
from aiohttp import web

from mtplxd.api import limits
from mtplxd.api.daemon.models import ModelRegistry, ServedModel
from mtplxd.api.daemon.workers import Worker, Workers
from mtplxd.api.http.bodies import parse_object
from mtplxd.chat.processor import ChatProcessor
from mtplxd.distributed import check_settings
from mtplxd.distributed.leader import Leader
from mtplxd.engine.engine import Engine
from mtplxd.engine.request import Listener
from mtplxd.errors import BusyError, RequestError, UnavailableError
from mtplxd.host.notify import notify
from mtplxd.schema.controls import DefaultModel
from mtplxd.schema.stats import Refusal, Status
from mtplxd.settings import Settings
from mtplxd.settings.model import MODEL_SETTINGS
from mtplxd.telemetry import HISTORY, Telemetry

_LOADING = "The model is still loading. Try again when /health is ready."
_STOPPING = "The daemon is shutting down. Send the request again once it is back."

log = structlog.get_logger()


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


class Daemon:
    """The models, the settings in force and the open replies. Used only on the event loop."""

    def __init__(
        self, settings: Settings, engine: Engine, telemetry: Telemetry, leader: Leader | None = None
    ) -> None:
        self.leader = leader  # of several ranks
        self.settings = settings  # Each engine has its own model's version of these.
        self.models = ModelRegistry(settings, engine, telemetry, on_ranks=bool(leader))
        self.port = settings.port  # as bound, once the server listens
        self.started = time.time()
        self.stopping = False
        self.refusals: deque[Refusal] = deque(maxlen=HISTORY)
        self.completion_slots = Slots(limits.OPEN_COMPLETIONS, "requests")
        what = f"requests of over {limits.TEXT_BYTES >> 20} MiB"
        self.image_slots = Slots(limits.BODIES_OF_IMAGES, what)
        self.event_slots = Slots(limits.EVENT_STREAMS, "event streams")
        self.collectors: set[Listener] = set()  # of the requests that the engines have
        self._workers = Workers()
        self._loads: set[asyncio.Future[None]] = set()
        self._loaded_or_stopping = asyncio.Event()

    @property
    def engine(self) -> Engine:
        return self.models.default.engine

    @property
    def chat(self) -> ChatProcessor | None:
        return self.models.default.chat

    def status(self, model: ServedModel) -> Status:
        if any(each.status == "stuck" for each in self.models):
            return "stuck"
        return "stopped" if self.stopping and model.status != "failed" else model.status

    async def open(self) -> None:
        """Take requests, now that the first model has loaded."""
        await self.models.default.open()
        self._loaded_or_stopping.set()

    async def wait_ready(self) -> None:
        """Wait a while for the first model, so that a restart does not fail the next request."""
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.LOAD_SECONDS):
                await self._loaded_or_stopping.wait()
        if self.chat is None:
            raise UnavailableError(_STOPPING if self.stopping else _LOADING)

    @asynccontextmanager
    async def loaded(
        self, model: ServedModel, *, now: bool = False
    ) -> AsyncIterator[ChatProcessor]:
        """A model's chat processor, which takes a load the first time, or with `now`.

        After a load, a request that the block submits keeps its place in the engine's queue.
        """
        if model.chat and not now:
            yield model.chat
            return
        self.refuse_if_stopping()
        with model.engine.expect() as loaded:
            self._loads.add(waiting := asyncio.wrap_future(loaded))
            try:
                await waiting
            finally:
                self._loads.remove(waiting)
            yield await model.open()

    async def choose(self, name: object) -> ServedModel:
        """The model for a request. One that was unloaded is loaded from its files as they are."""
        model = self.models.choose(name)
        if model.engine.status == "unloaded" and model.engine.lifecycle.is_outdated():
            # A client that gives up must not undo the load, or none might ever see its end.
            await asyncio.shield(self._renew(model))
        return self.models.choose(name)

    async def _renew(self, old: ServedModel) -> None:
        with self.models.using(self.models.up_to_date(old)) as new:
            async with self.loaded(new, now=True):
                self.models.replace(old, new)

    async def use(self, name: str) -> DefaultModel:
        """Make another model the default, once it has loaded."""
        if self.leader:
            raise RequestError("Several ranks load only one model, together. Launch them anew.")
        await self.wait_ready()
        found = self.models.find_any(name)
        with self.models.using(self.models.up_to_date(found)) as model:
            async with self.loaded(model, now=True):
                previous = self.models.default
                self.models.replace(found, model)
                self.models.make_default(model)
        log.info("the default model has changed", model=model.id, previous=previous.id)
        notify(f"STATUS=Serving {model.id}")
        sources: dict[str, str] = {key: self.settings.source(key) for key in MODEL_SETTINGS}
        return DefaultModel(model=model.engine.info, previous=previous.id, sources=sources)

    def worker(self, body: bytes, more_seconds: float = 0) -> AbstractAsyncContextManager[Worker]:
        """A worker for one request's body, with the CPU time that a request is allowed."""
        tokens = max(each.engine.info.context_length if each.chat else 0 for each in self.models)
        seconds = limits.PREPARE_SECONDS + tokens * limits.PREPARE_SECONDS_A_TOKEN
        return self._workers.open(len(body), seconds + more_seconds)

    async def parse_json(self, body: bytes) -> dict[str, Any]:
        async with self.worker(body) as worker:
            return await worker.run(parse_object, body)

    def refuse_if_stopping(self) -> None:
        if self.stopping:
            raise UnavailableError(_STOPPING)

    def end_replies(self) -> None:
        """Fail every open reply at once, since an engine may be in a long step, or stuck."""
        self.stopping = True
        self._loaded_or_stopping.set()
        reason = self.leader and self.leader.failure
        for collector in self.collectors:
            collector.on_error(UnavailableError(reason or _STOPPING))
        for waiting in self._loads:
            if not waiting.done():
                waiting.set_exception(UnavailableError(_STOPPING))

    def change_settings(self, changes: Mapping[str, object]) -> None:
        before, after = self.settings, self.settings.with_changes(changes)
        if self.leader:
            check_settings(after)
        self.settings = after
        self.models.update(after)
        was = before.shown()
        if changed := {k: v for k, v in after.shown().items() if v != was[k]}:
            log.info("settings changed", **changed)


DAEMON = web.AppKey("daemon", Daemon)
REQUEST_ID = web.RequestKey("request_id", str)
