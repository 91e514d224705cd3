"""Pins a Mac's fans during a measurement, through the external `thermalforge` tool."""

import shutil
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mtplxd.host.interrupts import saving_on_interrupt

_TOOL = "thermalforge"
_TOOL_SECONDS = 30
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


@contextmanager
def max_fans(say: Callable[[str], None]) -> Iterator[None]:
    """The fans are released on every way out but SIGKILL. Use it on the main thread."""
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
        if failure := _set_fans("max"):
            say(f"The fans could not be pinned ({failure}), so they stay on automatic.")
        yield
    finally:
        for number in handlers:  # a second Ctrl-C must not cut the release short
            signal.signal(number, signal.SIG_IGN)
        with saving_on_interrupt(_TOOL_SECONDS):
            stuck = _set_fans("auto")
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if stuck and not failure:
            say(f"The fans could not be released ({stuck}). Run `sudo {_TOOL} auto`.")


def _exit(number: int, frame: object) -> None:
    raise SystemExit(128 + number)


def _set_fans(mode: str) -> str | None:
    """Why it failed, if it did."""
    try:
        done = subprocess.run(
            ["sudo", "-n", _TOOL, mode],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TOOL_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (done.stderr.strip() or f"exit status {done.returncode}") if done.returncode else None
