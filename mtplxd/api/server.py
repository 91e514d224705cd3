"""The daemon's life: listen, load, watch the engine, and end every reply on the way out."""

import asyncio
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

import structlog
from aiohttp import web

from mtplxd import __version__
from mtplxd.api.app import make_app
from mtplxd.api.daemon import Daemon
from mtplxd.api.listening import url_of
from mtplxd.chat import Chat
from mtplxd.errors import MtplxError
from mtplxd.host.notify import notify, watchdog_interval

LOAD_POLL_SECONDS = 0.02
WATCH_SECONDS = 1.0
# aiohttp may wait twice this long for handlers to send their last words.
HANDLER_GRACE_SECONDS = 0.5

log = structlog.get_logger()


async def serve(daemon: Daemon, sockets: Sequence[socket.socket], stop: asyncio.Event) -> None:
    """Start the engine and serve until `stop` is set. The caller stops the engine.

    Raises if the model does not load, or if the engine dies or sticks.
    """
    runner = web.AppRunner(
        make_app(daemon),
        handler_cancellation=True,
        shutdown_timeout=HANDLER_GRACE_SECONDS,
        access_log=None,
    )
    await runner.setup()
    try:
        for listener in sockets:
            # asyncio closes what it is given, and the originals must last as long as the lock.
            await web.SockSite(runner, listener.dup()).start()
        tcp = {"url": url_of(sockets[1])} if sockets[1:] else {}
        log.info("listening", socket=sockets[0].getsockname(), **tcp, version=__version__)
        # A download can take longer than systemd allows for starting, so ready means listening.
        notify("READY=1")
        notify("STATUS=Loading the model")
        daemon.engine.start()
        await _supervise(daemon, stop)
    finally:
        notify("STOPPING=1")
        daemon.end_replies()
        await runner.cleanup()


async def _supervise(daemon: Daemon, stop: asyncio.Event) -> None:
    engine, watchdog = daemon.engine, watchdog_interval()
    pause = min(WATCH_SECONDS, watchdog or WATCH_SECONDS)
    pinged = 0.0
    while not stop.is_set():
        if daemon.chat is None and engine.status != "loading":
            await _open_for_requests(daemon)
        elif engine.stuck():
            raise MtplxError("The engine is stuck, so the daemon exits to be restarted.")
        elif engine.status in ("failed", "stopped"):
            raise MtplxError("The engine has died, so the daemon exits. The log has the cause.")
        if watchdog and time.monotonic() - pinged + pause >= watchdog:
            pinged = time.monotonic()
            notify("WATCHDOG=1")
        with suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), pause if daemon.chat else LOAD_POLL_SECONDS)


async def _open_for_requests(daemon: Daemon) -> None:
    engine = daemon.engine
    engine.wait_ready()  # The load is over, so this only raises its error, if it had one.
    info = engine.info
    chat = await asyncio.to_thread(
        Chat, engine.tokenizer, info, engine.eos_tokens, engine.generation_config
    )
    daemon.open(chat)
    log.info("ready", model=info.id, backend=info.backend)
    notify(f"STATUS=Serving {info.id}")
