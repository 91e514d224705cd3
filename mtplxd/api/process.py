"""The daemon as a process: signals, the exit status, and a deadline that nothing can hold up."""

import asyncio
import os
import signal
import threading

import structlog

from mtplxd.api.daemon import Daemon
from mtplxd.api.listening import Listeners
from mtplxd.api.server import serve

# Under the 5 s after which a service manager may send SIGKILL.
EXIT_DEADLINE_SECONDS = 3.5

log = structlog.get_logger()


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
        asyncio.run(main())
    finally:
        deadline.cancel()
    log.info("stopped")
