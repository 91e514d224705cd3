"""Ctrl-C that ends a command at once, though a download or a pass cannot be interrupted."""

import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

_GRACE_SECONDS = [0.5]  # A stack, whose last entry is in force.
_SHOW_CURSOR = b"\x1b[?25h\n"


class Terminated(KeyboardInterrupt):
    """SIGTERM, for a command that has something to save."""


def exit_soon_after_interrupts() -> None:
    """Give the main thread a moment to clean up, then end the process. This is permanent.

    Python runs a handler only between bytecodes, but writes to the wake-up descriptor at once.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    threading.Thread(target=_watch, args=(reader,), name="mtplxd-interrupts", daemon=True).start()


@contextmanager
def saving_on_interrupt(seconds: float) -> Iterator[None]:
    """The block gets this long to save its work, on Ctrl-C or SIGTERM."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if takes_over := on_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _terminate)
    _GRACE_SECONDS.append(seconds)
    try:
        yield
    finally:
        _GRACE_SECONDS.pop()
        if takes_over:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def exit_now(status: int) -> NoReturn:
    """End the process. A normal exit would wait for a download's threads, or abort in a pass."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def _terminate(number: int, frame: object) -> None:
    raise Terminated


def _watch(reader: int) -> None:
    while (number := os.read(reader, 1)[0]) not in (signal.SIGINT, signal.SIGTERM):
        pass
    since = time.monotonic()
    while time.monotonic() - since < _GRACE_SECONDS[-1]:
        # `uv run` and `timeout` pass on a signal that has also come from the terminal.
        again = select.select([reader], [], [], 0.05)[0] and os.read(reader, 1)[0] == signal.SIGINT
        if again and time.monotonic() - since > _GRACE_SECONDS[0]:
            break
    if os.isatty(2):
        os.write(2, _SHOW_CURSOR)  # A progress bar may have hidden the cursor.
    os._exit(128 + number)
