"""A Mac's power: no idle sleep during a request, and fans pinned during a measurement."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog

from mtplxd.host.commands import failure_of
from mtplxd.host.interrupts import saving_on_interrupt

_TOOL = "thermalforge"
_TOOL_SECONDS = 30
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class KeepAwake:
    """Holds a `caffeinate` process while there is work. Does nothing on other systems."""

    def __init__(self, program: str | None = None) -> None:
        self._program = program or ("/usr/bin/caffeinate" if sys.platform == "darwin" else None)
        self._process: subprocess.Popen[bytes] | None = None

    def hold(self) -> None:
        if self._process is not None or self._program is None:
            return
        # -i prevents idle sleep; -w ends it with this process, even after SIGKILL.
        command = [self._program, "-i", "-w", str(os.getpid())]
        try:  # To close descriptors, Popen would fork, which is unsafe beside Metal's threads.
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, close_fds=False)
        except OSError as error:
            structlog.get_logger().warning("cannot keep the machine awake", cause=str(error))
            self._program = None

    def release(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None


@contextmanager
def max_fans(say: Callable[[str], None]) -> Iterator[None]:
    """Pin the fans, and release them on every way out but SIGKILL. Only on the main thread."""
    if not shutil.which(_TOOL):
        say(f"{_TOOL} is not installed, so the fans stay on automatic.")
        yield
        return
    handlers = {number: signal.getsignal(number) for number in _ENDING_SIGNALS}
    failure = None
    try:
        for number, handler in handlers.items():
            if handler == signal.SIG_DFL:
                signal.signal(number, _exit)
        if failure := failure_of("sudo", "-n", _TOOL, "max", seconds=_TOOL_SECONDS):
            say(f"The fans could not be pinned ({failure}), so they stay on automatic.")
        yield
    finally:
        for number in handlers:  # a second Ctrl-C must not cut the release short
            signal.signal(number, signal.SIG_IGN)
        with saving_on_interrupt(_TOOL_SECONDS):
            stuck = failure_of("sudo", "-n", _TOOL, "auto", seconds=_TOOL_SECONDS)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if stuck and not failure:
            say(f"The fans could not be released ({stuck}). Run `sudo {_TOOL} auto`.")


def _exit(number: int, frame: object) -> None:
    raise SystemExit(128 + number)
