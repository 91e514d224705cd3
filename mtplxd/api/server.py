"""The server's life: listen, load the model, watch the engines, and end every reply at the exit."""

import asyncio
import os
import signal
import threading
import time
from contextlib import suppress

import structlog
from aiohttp import web

from mtplxd import __version__
from mtplxd.api.daemon.state import Daemon
from mtplxd.api.http.connections import Connections
from mtplxd.api.http.listening import Listeners
from mtplxd.api.routes.app import make_app
from mtplxd.errors import MtplxError, UnrunnableError
from mtplxd.host.notify import notify, watchdog_interval
from mtplxd.host.stopwatch import Stopwatch

LOAD_POLL_SECONDS = 0.02
WATCH_SECONDS = 1.0
# aiohttp may wait twice this long for handlers to send their last events.
HANDLER_GRACE_SECONDS = 0.5
# Under the 5 s after which a service manager may send SIGKILL.
EXIT_DEADLINE_SECONDS = 3.5

log = structlog.get_logger()


class ServerLoop(asyncio.SelectorEventLoop):
    """An event loop whose clock stops while the process is paused, so no time limit counts that.

    `_supervise` wakes the loop as often as a stopwatch must be read.
    """

    def __init__(self) -> None:
        self._stopwatch = Stopwatch()
        super().__init__()

    def time(self) -> float:
        return self._stopwatch.read()


async def serve(daemon: Daemon, listeners: Listeners, stop: asyncio.Event) -> None:
    """Start the engine and serve until `stop` is set. The caller stops the models.

    Raises if the model does not load, or if an engine dies or sticks.
    """
    daemon.port = listeners.tcp.getsockname()[1] if listeners.tcp else None
    app, connections = make_app(daemon), Connections(listeners)
    app.middlewares.insert(0, connections.track)
    runner = web.AppRunner(
        app, handler_cancellation=True, shutdown_timeout=HANDLER_GRACE_SECONDS, access_log=None
    )
    await runner.setup()
    assert runner.server
    try:
        connections.start(runner.server)
        tcp = {"url": listeners.url} if listeners.url else {}
        log.info("listening", socket=str(listeners.unix.path), **tcp, version=__version__)
        # A download can take longer than systemd allows for starting, so ready means listening.
        notify("READY=1")
        notify("STATUS=Loading the model")
        daemon.engine.start()
        await _supervise(daemon, connections, stop)
    finally:
        connections.accept_on([])
        notify("STOPPING=1")
        daemon.end_replies()
        await runner.cleanup()


async def _supervise(daemon: Daemon, connections: Connections, stop: asyncio.Event) -> None:
    watchdog = watchdog_interval()
    pause = min(WATCH_SECONDS, watchdog or WATCH_SECONDS)
    pinged = 0.0
    while not stop.is_set():
        if daemon.leader and daemon.leader.failure:
            raise MtplxError(daemon.leader.failure)
        if daemon.chat:
            for engine in (model.engine for model in daemon.models):
                if engine.stuck():
                    raise MtplxError("The engine is stuck, so the daemon exits to be restarted.")
                if engine.status in ("failed", "stopped"):
                    raise MtplxError(f"The engine has died, so the daemon exits: {engine.error}")
        elif daemon.engine.status != "loading":
            await _open_for_requests(daemon)
        connections.maintain()
        if watchdog and time.monotonic() - pinged + pause >= watchdog:
            pinged = time.monotonic()
            notify("WATCHDOG=1")
        with suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), pause if daemon.chat else LOAD_POLL_SECONDS)


async def _open_for_requests(daemon: Daemon) -> None:
    daemon.engine.wait_ready()  # The load is over, so this only raises its error, if it had one.
    await daemon.open()
    info = daemon.engine.info
    log.info("ready", model=info.id, backend=info.backend)
    notify(f"STATUS=Serving {info.id}")
    for model in daemon.models.listed()[1:]:
        try:
            await model.context_length()
        except UnrunnableError as error:
            log.warning("a listed model cannot be served", model=model.id, reason=str(error))


def run_until_signalled(daemon: Daemon, listeners: Listeners) -> None:
    """Serve until SIGTERM or SIGINT, then stop the engines. Raises as `serve` does."""
    failure: Exception | None = None

    def exit_now() -> None:
        # A pass or a download cannot be interrupted, and a normal exit would abort inside it.
        if failure:
            log.error(str(failure))
        log.warning("exiting without waiting for the engine")
        listeners.unix.remove()
        os._exit(1 if failure else 0)

    deadline = threading.Timer(EXIT_DEADLINE_SECONDS, exit_now)
    stop = asyncio.Event()

    def begin_stopping() -> None:
        if not stop.is_set():
            stop.set()
            deadline.start()

    async def main() -> None:
        nonlocal failure
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, begin_stopping)
        try:
            await serve(daemon, listeners, stop)
        except Exception as error:
            failure = error
            raise
        finally:
            begin_stopping()
            if not daemon.models.stop(EXIT_DEADLINE_SECONDS):
                exit_now()

    try:
        with asyncio.Runner(loop_factory=ServerLoop) as runner:
            runner.run(main())
    finally:
        deadline.cancel()
    log.info("stopped")
