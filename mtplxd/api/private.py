"""A daemon for one command's own use: in its process, on a socket that nobody else knows."""

import asyncio
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from math import inf
from pathlib import Path

from mtplxd.api.daemon.state import Daemon
from mtplxd.api.http.listening import Listeners, listen
from mtplxd.api.server import ServerLoop, serve
from mtplxd.engine.engine import Engine
from mtplxd.host.commands import wait_until
from mtplxd.settings import Settings
from mtplxd.telemetry import Telemetry


@contextmanager
def serving_on_a_thread(daemon: Daemon, listeners: Listeners) -> Iterator[Future[None]]:
    """Serve until the block ends. The future has whatever ended the server sooner."""
    stop = asyncio.Event()
    with closing(ServerLoop()) as loop, ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(loop.run_until_complete, serve(daemon, listeners, stop))
        finally:
            loop.call_soon_threadsafe(stop.set)


@contextmanager
def private_daemon(
    settings: Settings, make_engine: Callable[[Settings, Telemetry], Engine]
) -> Iterator[tuple[Path, Engine]]:
    """Gives the socket once the model has loaded, or raises the reason that it did not."""
    # A socket's path holds about 100 bytes, which a Mac's own temporary folder nearly fills.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        path, telemetry = Path(folder) / "mtplxd.sock", Telemetry()
        private = {"socket": path, "port": None, "host": "127.0.0.1", "models": None}
        settings = settings.model_copy(update=private)
        daemon = Daemon(settings, make_engine(settings, telemetry), telemetry)
        try:
            with listen(settings) as listeners, serving_on_a_thread(daemon, listeners) as server:
                wait_until(lambda: bool(daemon.chat) or server.done(), seconds=inf)
                if server.done():
                    server.result()
                yield path, daemon.engine
        finally:
            daemon.models.stop(timeout=1.0)
