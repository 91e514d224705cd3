"""A daemon for one command's own use: in its process, on a socket that nobody else knows."""

import asyncio
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from time import sleep

from mtplxd.api.daemon import Daemon
from mtplxd.api.listening import listen
from mtplxd.api.server import LOAD_POLL_SECONDS, serve
from mtplxd.engine.engine import Engine
from mtplxd.settings import Settings
from mtplxd.telemetry import Telemetry


@contextmanager
def private_daemon(
    settings: Settings, make_engine: Callable[[Settings, Telemetry], Engine]
) -> Iterator[tuple[Path, Engine]]:
    """Gives its socket once the model has loaded, or raises the reason that it did not."""
    stop, loop, ended = asyncio.Event(), asyncio.new_event_loop(), Future[None]()

    def live() -> None:
        try:
            ended.set_result(loop.run_until_complete(serve(daemon, listeners, stop)))
        except Exception as error:
            ended.set_exception(error)

    # A socket's path holds about 100 bytes, which a Mac's own temporary folder nearly fills.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        path, telemetry = Path(folder) / "mtplxd.sock", Telemetry()
        private = {"socket": path, "port": None, "host": "127.0.0.1", "models": None}
        settings = settings.model_copy(update=private)
        daemon = Daemon(settings, make_engine(settings, telemetry), telemetry)
        with listen(settings) as listeners:
            thread = threading.Thread(target=live, daemon=True)
            thread.start()
            try:
                while not (daemon.chat or ended.done()):
                    sleep(LOAD_POLL_SECONDS)
                if ended.done():
                    ended.result()
                yield path, daemon.engine
            finally:
                loop.call_soon_threadsafe(stop.set)
                thread.join()
                loop.close()
                daemon.models.stop(timeout=1.0)
