"""The daemon's life: listen, load, watch the engine, and end every reply on the way out."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import structlog
from aiohttp import web

from mtplxd import __version__
from mtplxd.api.app import make_app
from mtplxd.api.connections import Connections
from mtplxd.api.daemon import Daemon
from mtplxd.api.listening import Listeners
from mtplxd.engine.engine import Engine
from mtplxd.errors import MtplxError
from mtplxd.host.notify import notify, watchdog_interval
from mtplxd.loader import library

LOAD_POLL_SECONDS = 0.02
WATCH_SECONDS = 1.0
# aiohttp may wait twice this long for handlers to send their last words.
HANDLER_GRACE_SECONDS = 0.5

log = structlog.get_logger()


async def serve(daemon: Daemon, listeners: Listeners, stop: asyncio.Event) -> None:
    """Start the engine and serve until `stop` is set. The caller stops the models.

    Raises if the model does not load, or if the engine dies or sticks.
    """
    daemon.port = listeners.tcp.getsockname()[1] if listeners.tcp else None
    app, connections = make_app(daemon), Connections()
    app.middlewares.insert(0, connections.track)
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        shutdown_timeout=HANDLER_GRACE_SECONDS,
        access_log=None,
    )
    await runner.setup()
    assert runner.server
    doorkeeper = _Doorkeeper(listeners, connections, runner.server)
    try:
        doorkeeper.tend()
        tcp = {"url": listeners.url} if listeners.url else {}
        log.info("listening", socket=str(listeners.unix.path), **tcp, version=__version__)
        # A download can take longer than systemd allows for starting, so ready means listening.
        notify("READY=1")
        notify("STATUS=Loading the model")
        daemon.engine.start()
        await _supervise(daemon, doorkeeper.tend, stop)
    finally:
        connections.accept_on([], runner.server)
        notify("STOPPING=1")
        daemon.end_replies()
        await runner.cleanup()


class _Doorkeeper:
    """Keeps the daemon within reach, as cleaners and users delete its files over the weeks."""

    def __init__(self, listeners: Listeners, connections: Connections, server: web.Server) -> None:
        self._listeners = listeners
        self._connections = connections
        self._server = server
        self._accepting: list[object] = []
        self._trouble = ""

    def tend(self) -> None:
        self._connections.sweep()
        try:
            if self._listeners.unix.renew():
                log.warning("the socket was gone, so the daemon listens again")
            if self._accepting != (sockets := self._listeners.sockets):
                self._connections.accept_on(sockets, self._server)
                self._accepting = [*sockets]
        except (MtplxError, OSError) as error:
            if str(error) != self._trouble:
                log.error("the daemon has lost its socket, and keeps trying", reason=str(error))
            self._trouble = str(error)
        else:
            self._trouble = ""


async def _supervise(daemon: Daemon, tend: Callable[[], None], stop: asyncio.Event) -> None:
    watchdog = watchdog_interval()
    pause = min(WATCH_SECONDS, watchdog or WATCH_SECONDS)
    pinged = 0.0
    while not stop.is_set():
        if daemon.leader and daemon.leader.failure:
            raise MtplxError(daemon.leader.failure)
        if daemon.chat:
            for model in daemon.models:
                _check(model.engine)
        elif daemon.engine.status != "loading":
            await _open_for_requests(daemon)
        tend()
        if watchdog and time.monotonic() - pinged + pause >= watchdog:
            pinged = time.monotonic()
            notify("WATCHDOG=1")
        with suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), pause if daemon.chat else LOAD_POLL_SECONDS)


def _check(engine: Engine) -> None:
    if engine.stuck():
        raise MtplxError("The engine is stuck, so the daemon exits to be restarted.")
    if engine.status in ("failed", "stopped"):
        raise MtplxError(f"The engine has died, so the daemon exits: {engine.error}")


async def _open_for_requests(daemon: Daemon) -> None:
    daemon.engine.wait_ready()  # The load is over, so this only raises its error, if it had one.
    await daemon.open()
    info = daemon.engine.info
    log.info("ready", model=info.id, backend=info.backend)
    notify(f"STATUS=Serving {info.id}")
    for model in daemon.models.offered()[1:]:
        if trouble := await asyncio.to_thread(library.missing, model.engine.settings):
            log.warning("requests for a listed model will fail", model=model.id, reason=trouble)
