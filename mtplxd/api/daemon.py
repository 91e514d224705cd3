"""What the routes share: the engine, the settings in force, and what they report about both."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TypeVar, TypeVarTuple

import structlog
from aiohttp import web

from mtplxd import __version__
from mtplxd.api import limits
from mtplxd.api.guards import Slots
from mtplxd.api.preparing import Preparer
from mtplxd.api.relay import Relay
from mtplxd.chat import Chat, Prepared
from mtplxd.chat.masks import Masks
from mtplxd.distributed import check_settings
from mtplxd.distributed.leader import Leader
from mtplxd.engine.worker import Engine
from mtplxd.errors import UnavailableError
from mtplxd.schema.controls import AppliedSettings, DraftControl
from mtplxd.schema.stats import DepthCost, Health, Stats, Status
from mtplxd.settings import LIVE_SETTINGS, Settings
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
        self.settings = settings
        self.engine = engine
        self.telemetry = telemetry
        self.chat: Chat | None = None  # set once the model has loaded
        self.port = settings.port  # as bound, once the server listens
        self.started = time.time()
        self.stopping = False
        self.completion_slots = Slots(limits.OPEN_COMPLETIONS, "requests")
        self.event_slots = Slots(limits.EVENT_STREAMS, "event streams")
        self._preparer = Preparer()
        self._relays: set[Relay] = set()
        self._loaded_or_stopping = asyncio.Event()

    @property
    def status(self) -> Status:
        if self.engine.status == "failed":
            return "failed"
        if self.engine.stuck():
            return "stuck"
        if self.stopping:
            return "stopped"
        return self.engine.status if self.chat else "loading"

    def open(self, chat: Chat) -> None:
        self.chat = chat
        self._loaded_or_stopping.set()

    async def loaded(self) -> Chat:
        """Wait a while for the model, so that a restart does not fail the next request."""
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.LOAD_SECONDS):
                await self._loaded_or_stopping.wait()
        if self.chat is None:
            raise UnavailableError(_STOPPING if self.stopping else _LOADING)
        return self.chat

    async def prepare(self, work: Callable[[bytes, *Rest], T], body: bytes, *rest: *Rest) -> T:
        """Run `work` off the event loop, within the limits, and only while its client waits."""
        tokens = self.engine.info.context_length if self.chat else 0
        seconds = limits.PREPARE_SECONDS + tokens * limits.PREPARE_SECONDS_A_TOKEN
        return await self._preparer.run(partial(work, body, *rest), len(body), seconds)

    @contextmanager
    def generating(self, prepared: Prepared) -> Iterator[Relay]:
        """Run a request, for no longer than the block lasts."""
        with ExitStack() as held:
            if isinstance(masks := prepared.request.grammar, Masks):
                held.callback(masks.close)
            if self.stopping:
                raise UnavailableError(_STOPPING)
            relay = Relay(prepared.parser)
            held.callback(self.engine.submit(prepared.request, relay).cancel)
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

    def change_settings(self, changes: Mapping[str, object]) -> None:
        before, after = self.settings, self.settings.with_changes(changes)
        if self.leader:
            check_settings(after)
        self.settings = after
        self.engine.update(self.settings)
        was = before.shown()
        if changed := {k: v for k, v in after.shown().items() if v != was[k]}:
            log.info("settings changed", **changed)

    def health(self) -> Health:
        health = Health(status=self.status, version=__version__)
        health.ranks = self.leader.size if self.leader else 1
        if self.chat:
            health.model, health.backend = self.engine.info.id, self.engine.info.backend
        return health

    def draft_control(self) -> DraftControl:
        """Only once the model has loaded."""
        depths, controller = self.engine.info.depths, self.engine.controller
        fixed = self.settings.draft_block_size
        # With no head the depth is not clamped, as it still bounds drafts from the context.
        if fixed and depths.maximum:
            fixed = min(fixed, depths.maximum)
        return DraftControl(
            minimum=depths.minimum,
            maximum=depths.maximum,
            default=controller.start_depth,
            value=fixed,
            source=controller.source,
            value_labels=[f"D{d}" for d in range(max(1, depths.minimum), depths.maximum + 1)],
        )

    def applied_settings(self) -> AppliedSettings:
        values, totals = self.settings.shown(), self.telemetry.totals()
        control = self.draft_control() if self.chat else None
        fixed = control.value if control else self.settings.draft_block_size
        return AppliedSettings(
            **{**values, "port": self.port, "draft_block_size": "auto" if fixed is None else fixed},
            draft_control=control,
            accepted_draft_tokens=totals.accepted_draft_tokens,
            rejected_draft_tokens=totals.rejected_draft_tokens,
            sources={name: self.settings.source(name) for name in values},
            live=list(LIVE_SETTINGS),
        )

    def stats(self) -> Stats:
        now = time.time()
        stats = Stats(
            version=__version__,
            status=self.status,
            time=now,
            uptime_seconds=now - self.started,
            draft_top_p=self.settings.draft_top_p,
        )
        if self.chat:
            controller = self.engine.controller
            stats.model = self.engine.info
            stats.draft_control = control = self.draft_control()
            stats.policy = "expected_value" if controller.adaptive else "none"
            stats.depth = controller.depth if controller.adaptive else controller.start_depth
            if control.value is not None:
                stats.policy, stats.depth = "fixed", control.value
            stats.costs = [
                DepthCost(
                    depth=estimate.depth,
                    round_seconds=estimate.seconds,
                    measured=estimate.measured,
                    expected_tokens_per_second=estimate.tokens_per_second,
                    break_even=estimate.break_even,
                )
                for estimate in controller.estimates()
            ]
        return self.telemetry.fill(stats)


DAEMON = web.AppKey("daemon", Daemon)
REQUEST_ID = web.RequestKey("request_id", str)
