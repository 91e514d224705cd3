"""What the routes share: the models, the settings in force, and what they report about both."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import TypeVar, TypeVarTuple

import structlog
from aiohttp import web

from mtplxd import __version__
from mtplxd.api import limits
from mtplxd.api.guards import Slots
from mtplxd.api.preparing import Preparer
from mtplxd.api.relay import Relay
from mtplxd.api.roster import Roster
from mtplxd.api.served import ServedModel
from mtplxd.chat import Chat, Prepared
from mtplxd.chat.masks import Masks
from mtplxd.distributed import check_settings
from mtplxd.distributed.leader import Leader
from mtplxd.engine.engine import Engine
from mtplxd.errors import RequestError, UnavailableError
from mtplxd.host.notify import notify
from mtplxd.schema.controls import AppliedSettings, DefaultModel
from mtplxd.schema.stats import Health, Stats, Status
from mtplxd.settings import LIVE_SETTINGS, Settings
from mtplxd.settings.model import MODEL_SETTINGS
from mtplxd.telemetry import Telemetry

_LOADING = "The model is still loading. Try again when /health is ready."
_STOPPING = "The daemon is shutting down. Send the request again once it is back."

T = TypeVar("T")
Rest = TypeVarTuple("Rest")

log = structlog.get_logger()


class Daemon:
    """It belongs to the event loop."""

    def __init__(
        self, settings: Settings, engine: Engine, telemetry: Telemetry, leader: Leader | None = None
    ) -> None:
        self.leader = leader  # of several ranks
        self.settings = settings  # Each engine has its own model's version of these.
        self.models = Roster(settings, engine, telemetry)
        self.port = settings.port  # as bound, once the server listens
        self.started = time.time()
        self.stopping = False
        self.completion_slots = Slots(limits.OPEN_COMPLETIONS, "requests")
        self.event_slots = Slots(limits.EVENT_STREAMS, "event streams")
        self._preparer = Preparer()
        self._relays: set[Relay] = set()
        self._loads: set[asyncio.Future[None]] = set()
        self._loaded_or_stopping = asyncio.Event()

    @property
    def engine(self) -> Engine:
        return self.models.default.engine

    @property
    def chat(self) -> Chat | None:
        return self.models.default.chat

    def status(self, model: ServedModel) -> Status:
        if any(each.status == "stuck" for each in self.models):
            return "stuck"
        return "stopped" if self.stopping and model.status != "failed" else model.status

    async def open(self) -> None:
        """Take requests, now that the first model has loaded."""
        await self.models.default.open()
        self._loaded_or_stopping.set()

    async def loaded(self) -> None:
        """Wait a while for the first model, so that a restart does not fail the next request."""
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.LOAD_SECONDS):
                await self._loaded_or_stopping.wait()
        if self.chat is None:
            raise UnavailableError(_STOPPING if self.stopping else _LOADING)

    @asynccontextmanager
    async def turn(self, model: ServedModel, *, load: bool = False) -> AsyncIterator[Chat]:
        """A model's chat. If that takes a load, what the block submits keeps its place in line."""
        if model.chat and not load:
            yield model.chat
            return
        if self.stopping:
            raise UnavailableError(_STOPPING)
        with model.engine.expect() as loaded:
            self._loads.add(waiting := asyncio.wrap_future(loaded))
            try:
                await waiting
            finally:
                self._loads.remove(waiting)
            yield await model.open()

    async def use(self, name: str) -> DefaultModel:
        """Make another model the default, once it has loaded."""
        if self.leader:
            raise RequestError("Several ranks load only one model, together. Launch them anew.")
        await self.loaded()
        with self.models.using(self.models.for_owner(name)) as model:
            async with self.turn(model, load=True):
                previous, self.models.default = self.models.default, model
        log.info("the default model has changed", model=model.id, previous=previous.id)
        notify(f"STATUS=Serving {model.id}")
        sources: dict[str, str] = {key: self.settings.source(key) for key in MODEL_SETTINGS}
        return DefaultModel(model=model.engine.info, previous=previous.id, sources=sources)

    async def prepare(self, work: Callable[[bytes, *Rest], T], body: bytes, *rest: *Rest) -> T:
        """Run `work` off the event loop, within the limits, and only while its client waits."""
        tokens = max(each.engine.info.context_length if each.chat else 0 for each in self.models)
        seconds = limits.PREPARE_SECONDS + tokens * limits.PREPARE_SECONDS_A_TOKEN
        return await self._preparer.run(partial(work, body, *rest), len(body), seconds)

    @contextmanager
    def generating(self, model: ServedModel, prepared: Prepared) -> Iterator[Relay]:
        """Run a request, for no longer than the block lasts."""
        with ExitStack() as held:
            if isinstance(masks := prepared.request.grammar, Masks):
                held.callback(masks.close)
            if self.stopping:
                raise UnavailableError(_STOPPING)
            relay = Relay(prepared.parser)
            held.callback(model.engine.submit(prepared.request, relay).cancel)
            self._relays.add(relay)
            held.callback(self._relays.remove, relay)
            yield relay

    def end_replies(self) -> None:
        """Tell every client at once, since the engine may be deep in a pass, or stuck."""
        self.stopping = True
        self._loaded_or_stopping.set()
        reason = self.leader and self.leader.failure
        for relay in self._relays:
            relay.on_error(UnavailableError(reason or _STOPPING))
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

    def health(self) -> Health:
        health = Health(status=self.status(self.models.default), version=__version__)
        health.ranks = self.leader.size if self.leader else 1
        if self.chat:
            health.model, health.backend = self.engine.info.id, self.engine.info.backend
        return health

    def applied_settings(self) -> AppliedSettings:
        model, configured = self.models.default, self.settings.shown()
        values, totals = model.engine.settings.shown(), model.telemetry.totals()
        control = model.draft_control() if model.chat else None
        fixed = control.value if control else self.settings.draft_block_size
        return AppliedSettings(
            **{**values, "port": self.port, "draft_block_size": "auto" if fixed is None else fixed},
            draft_control=control,
            accepted_draft_tokens=totals.accepted_draft_tokens,
            rejected_draft_tokens=totals.rejected_draft_tokens,
            sources={
                name: self.settings.source(name) if value == configured[name] else "live"
                for name, value in values.items()
            },
            live=list(LIVE_SETTINGS),
        )

    def stats(self, model: ServedModel) -> Stats:
        now, default = time.time(), self.models.default
        daemon = Stats(
            version=__version__,
            status=self.status(model),
            time=now,
            uptime_seconds=now - self.started,
            draft_top_p=self.settings.draft_top_p,
        )
        every = {each: each.fill(daemon.model_copy()) for each in self.models}
        stats = every[model]
        stats.memory.mlx_bytes = every[default].memory.mlx_bytes
        stats.models = [each.summary(own, default=each is default) for each, own in every.items()]
        return stats


DAEMON = web.AppKey("daemon", Daemon)
REQUEST_ID = web.RequestKey("request_id", str)
