"""The daemon's side of the sandboxes: processes that run llguidance on a client's schema.

A sandbox may crash or be killed, and only its request fails. The calling thread enforces the limits
while it waits for a result, since macOS enforces no memory limit of its own.
"""

import os
import pickle
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import IO, Any

import psutil
import structlog

from mtplxd.errors import BusyError, UnavailableError
from mtplxd.host.stopwatch import Stopwatch

MOST_AT_ONCE = 128
MEMORY_BYTES = 128 * 2**20
MEMORY_BYTES_IN_ALL = 2**30
# Only one compilation at a time may go on past this, so that many slow ones take one core.
QUICK_SECONDS = 0.05
# Limits count CPU time, which a busy machine does not inflate. This ends a sandbox that gets none.
STALLED_SECONDS = 30.0
_POLL_SECONDS = 0.01

log = structlog.get_logger()


class OverLimitError(Exception):
    """A sandbox passed a limit, or crashed. The message follows "it", the schema."""


@dataclass
class CpuBudget:
    """A request's CPU seconds before its prefill, which its worker and its sandboxes share."""

    seconds: float
    spent: float = 0.0  # by calls that have finished
    running: Callable[[], float] | None = None  # the CPU clock of the call that has not

    @property
    def left(self) -> float:
        return self.seconds - self.spent - (clock() if (clock := self.running) else 0.0)


# Unset outside the daemon, where only each sandbox's own limit applies.
CPU_BUDGET: ContextVar[CpuBudget] = ContextVar("cpu_budget")


class Zygote:
    """A handle on the process that forks one model's sandboxes. Any thread may use it."""

    def __init__(self, setup: Callable[[], object], encode: Callable[[str], list[int]]) -> None:
        """`setup` gives the process its vocabulary, and `encode` tokenizes for the sandboxes."""
        self.encode = encode
        self.grown_bytes: dict[int, int] = {}  # of each open sandbox, by process id
        self.slow_queue: list[int] = []  # The first of these runs, and the others are paused.
        self._setup = setup
        self._starting = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def fork(self) -> "Sandbox":
        """Start a sandbox, and first the zygote if need be. Raises BusyError, UnavailableError."""
        if len(self.grown_bytes) >= MOST_AT_ONCE:
            raise BusyError(f"{MOST_AT_ONCE} replies with a schema are open. Try again shortly.")
        try:
            with self._starting:
                if self._process and (status := self._process.poll()) is not None:
                    log.warning("starting the sandboxes' parent again", exit_status=status)
                    self._stop()
                    self._process = None
                self._process = parent = self._process or self._start()
            with _socket_pair() as (calls, far_calls), _socket_pair() as (lifeline, far_lifeline):
                socket.send_fds(self._control, [b"+"], [far_calls.fileno(), far_lifeline.fileno()])
                process = psutil.Process(_await_pid(parent, lifeline))
                return Sandbox(self, process, Connection(calls.detach()), lifeline.dup())
        except (OSError, psutil.Error) as error:
            log.error("could not start a sandbox", reason=str(error))
            raise UnavailableError(
                f"The process that follows schemas could not start ({error}). Try again shortly."
            ) from error

    def _start(self) -> "subprocess.Popen[bytes]":
        with _socket_pair() as (control, far):
            # With `cwd`, `pass_fds` or a new session, Popen would fork, unsafe beside Metal.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.zygote"],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                close_fds=False,
                stdin=subprocess.PIPE,
                stdout=far.fileno(),
                stderr=subprocess.DEVNULL,  # A panic may quote a client's input.
            )
            self._control = control.dup()
        self._stop = weakref.finalize(self, _stop_zygote, self._control, process)
        # On a thread of its own, so that the first request neither pays for it nor cancels it.
        threading.Thread(target=_send_setup, args=(process.stdin, self._setup), daemon=True).start()
        return process


class Sandbox:
    """A handle on one request's process, which ends on `close` or with the last reference."""

    def __init__(
        self, zygote: Zygote, process: psutil.Process, calls: Connection, lifeline: socket.socket
    ) -> None:
        self.zygote = zygote
        self.cpu_seconds = 0.0  # of all its finished calls
        self._process = process
        self._first_bytes = process.memory_info().rss
        self._calls = calls
        zygote.grown_bytes[process.pid] = 0
        self.close = weakref.finalize(self, _release, zygote, process.pid, calls, lifeline)

    def call(self, method: str, *arguments: object, seconds: float, may_pause: bool = False) -> Any:
        """Call a method of `Matcher`. Raises OverLimitError past `seconds` of CPU time."""
        try:
            self._calls.send((method, arguments))
            value, cpu_seconds, grown_bytes = self._await_result(seconds, may_pause)
            with suppress(ValueError):
                self.zygote.slow_queue.remove(self._process.pid)
            if cpu_seconds - self.cpu_seconds > seconds:
                raise OverLimitError("takes too long")
            self.cpu_seconds = cpu_seconds
            self._check_memory(grown_bytes)
        except BaseException as error:
            with suppress(psutil.Error):
                self._process.kill()  # The zygote would too, unless it has died itself.
            self.close()
            if isinstance(error, EOFError | OSError | psutil.Error):
                raise OverLimitError("crashed the schema compiler") from None
            raise
        return value

    def _await_result(self, seconds: float, may_pause: bool) -> Any:
        checked, waited = time.monotonic(), Stopwatch()
        while True:
            if self._calls.poll(_POLL_SECONDS):
                if not isinstance(message := self._calls.recv(), str):
                    return message
                self._calls.send(self.zygote.encode(message))
            if (now := time.monotonic()) - checked < _POLL_SECONDS:
                continue
            checked, used = now, sum(self._process.cpu_times()[:2]) - self.cpu_seconds
            self._check_memory(self._process.memory_info().rss - self._first_bytes)
            if used > seconds:
                raise OverLimitError("takes too long")
            if waited.read() > STALLED_SECONDS:
                raise UnavailableError("The process that follows the schema stalled. Try again.")
            if may_pause and used > QUICK_SECONDS:
                self._wait_in_slow_queue()
                may_pause, waited = False, Stopwatch()

    def _wait_in_slow_queue(self) -> None:
        """Pause until first in the queue. Unlike a lock, a place is freed however a thread ends."""
        queue = self.zygote.slow_queue
        queue.append(self._process.pid)
        if queue[0] != self._process.pid:
            self._process.suspend()
            while queue[0] != self._process.pid:
                time.sleep(_POLL_SECONDS)
            self._process.resume()

    def _check_memory(self, grown: int) -> None:
        if grown > MEMORY_BYTES:
            raise OverLimitError(f"takes over {MEMORY_BYTES >> 20} MiB of memory")
        self.zygote.grown_bytes[self._process.pid] = grown
        sizes = list(self.zygote.grown_bytes.values())
        if sum(sizes) > MEMORY_BYTES_IN_ALL and grown >= sum(sizes) / len(sizes):
            raise BusyError("The open requests' schemas fill their memory. Try again shortly.")


@contextmanager
def _socket_pair() -> Iterator[tuple[socket.socket, socket.socket]]:
    near, far = socket.socketpair()
    with near, far:
        yield near, far


def _await_pid(zygote: "subprocess.Popen[bytes]", lifeline: socket.socket) -> int:
    waited = Stopwatch()
    while not wait([lifeline], _POLL_SECONDS):
        if (status := zygote.poll()) is not None:
            raise OSError(f"it ended with status {status}")
        if waited.read() > STALLED_SECONDS:
            raise OSError("it does not answer")
    if not (pid := int.from_bytes(lifeline.recv(4))):
        raise OSError("the system allows no more processes")
    return pid


def _send_setup(stdin: IO[bytes], setup: Callable[[], object]) -> None:
    with suppress(OSError), stdin:  # The zygote has died, which `_await_pid` reports.
        pickle.dump(setup(), stdin)


def _stop_zygote(control: socket.socket, process: "subprocess.Popen[bytes]") -> None:
    control.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(0.2)


def _release(zygote: Zygote, pid: int, calls: Connection, lifeline: socket.socket) -> None:
    zygote.grown_bytes.pop(pid, None)
    with suppress(ValueError):
        zygote.slow_queue.remove(pid)
    lifeline.close()
    calls.close()
