"""The daemon's hold on its sandboxes: it starts them, calls them, and ends those that take much.

The caller watches while it waits, since macOS enforces no memory limit of its own.
"""

import os
import select
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil
import structlog

from mtplxd.errors import BusyError, UnavailableError
from mtplxd.sandbox.calls import Question, Result

MOST_AT_ONCE = 128
MEMORY_BYTES = 128 * 2**20
MEMORY_BYTES_IN_ALL = 2**30
# Only one patient call at a time may go on past this, so that a crowd of them takes one core.
QUICK_SECONDS = 0.05
# Limits count CPU time, which a busy machine does not inflate. This ends one that gets none.
STALLED_SECONDS = 30.0
_LOOK_SECONDS = 0.01

log = structlog.get_logger()


class OverLimitError(Exception):
    """A sandbox was ended, or crashed. The message completes "It ..."."""


class _Crowd:
    """What a zygote's sandboxes share, by process id."""

    def __init__(self) -> None:
        self.grown_bytes: dict[int, int] = {}
        self.slow_lane: list[int] = []  # The first runs, and the others are paused.

    def leave_lane(self, pid: int) -> None:
        with suppress(ValueError):
            self.slow_lane.remove(pid)


class Zygote:
    """Starts sandboxes that run `module`, from any thread. Its process starts at first use."""

    def __init__(self, module: str, setup: Callable[[], object]) -> None:
        self._module = module
        self._setup = setup
        self._starting = threading.Lock()
        self._running: _Running | None = None
        self._crowd = _Crowd()

    def fork(self, answer: Callable[[Any], object]) -> "Sandbox":
        """`answer` answers the sandbox's questions. Raises BusyError or UnavailableError."""
        if len(self._crowd.grown_bytes) >= MOST_AT_ONCE:
            raise BusyError(f"{MOST_AT_ONCE} replies with a schema are open. Try again shortly.")
        try:
            with ExitStack() as ours, ExitStack() as theirs:
                line, leash = (_pair(ours, theirs) for _ in range(2))
                running = self._started()
                socket.send_fds(running.control, [b"+"], [line[1].fileno(), leash[1].fileno()])
                process = psutil.Process(running.await_pid(leash[0]))
                sandbox = Sandbox(self._crowd, process, line[0], leash[0], answer)
                ours.pop_all()
                return sandbox
        except (OSError, psutil.Error) as error:
            log.error("could not start a sandbox", reason=str(error))
            raise UnavailableError(
                f"The process that follows schemas could not start ({error}). Try again shortly."
            ) from error

    def _started(self) -> "_Running":
        with self._starting:
            if self._running and (status := self._running.process.poll()) is not None:
                log.warning("starting the sandboxes' parent again", exit_status=status)
                self._running = None
            self._running = self._running or _Running(self._module, self._setup)
            return self._running


class _Running:
    def __init__(self, module: str, setup: Callable[[], object]) -> None:
        with ExitStack() as ours, ExitStack() as theirs:
            (self.control, control), (feeding, fed) = (_pair(ours, theirs) for _ in range(2))
            descriptors = (control.fileno(), fed.fileno())
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, descriptors)],
                pass_fds=descriptors,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # A panic may quote a client's input.
                start_new_session=True,  # Ctrl-C is for the daemon.
            )
            weakref.finalize(self, _dismiss, self.control, self.process)
            # On a thread of its own, so that the first request neither pays for it nor cancels it.
            line = Connection(feeding.detach())
            threading.Thread(target=_feed, args=(line, setup), daemon=True).start()
            ours.pop_all()

    def await_pid(self, leash: socket.socket) -> int:
        deadline = time.monotonic() + STALLED_SECONDS
        while not _readable(leash.fileno()):
            if (status := self.process.poll()) is not None:
                raise OSError(f"it ended with status {status}")
            if time.monotonic() > deadline:
                raise OSError("it does not answer")
        if not (pid := int.from_bytes(leash.recv(4))):
            raise OSError("the system allows no more processes")
        return pid


class Sandbox:
    """One process, for one request. It ends on `close`, or once nothing refers to it."""

    def __init__(
        self,
        crowd: _Crowd,
        process: psutil.Process,
        line: socket.socket,
        leash: socket.socket,
        answer: Callable[[Any], object],
    ) -> None:
        self.cpu_seconds = 0.0  # in all of its finished calls
        self._crowd = crowd
        self._process = process
        self._first_bytes = process.memory_info().rss
        self._line = Connection(line.detach())
        self._answer = answer
        crowd.grown_bytes[process.pid] = 0
        self.close = weakref.finalize(self, _release, self._line, leash, crowd, process.pid)

    def call(self, method: str, *arguments: object, seconds: float, patient: bool = False) -> Any:
        """Raises OverLimitError past `seconds` of CPU time. A `patient` call may wait its turn."""
        try:
            self._line.send((method, arguments))
            result = self._await_result(seconds, patient)
            self._crowd.leave_lane(self._process.pid)
            if result.cpu_seconds - self.cpu_seconds > seconds:
                raise OverLimitError("takes too long")
            self.cpu_seconds = result.cpu_seconds
            self._check_memory(result.grown_bytes)
        except BaseException as error:
            with suppress(psutil.Error):
                self._process.kill()  # The zygote would too, unless it has died itself.
            self.close()
            if isinstance(error, EOFError | OSError | psutil.Error):
                raise OverLimitError("crashed the schema compiler") from None
            raise
        return result.value

    def _await_result(self, seconds: float, patient: bool) -> Result:
        looked = waiting_since = time.monotonic()
        while True:
            if _readable(self._line.fileno()):
                message: Question | Result = self._line.recv()
                if isinstance(message, Result):
                    return message
                self._line.send(self._answer(message.about))
            if (now := time.monotonic()) - looked < _LOOK_SECONDS:
                continue
            looked, used = now, sum(self._process.cpu_times()[:2]) - self.cpu_seconds
            self._check_memory(self._process.memory_info().rss - self._first_bytes)
            if used > seconds or now - waiting_since > STALLED_SECONDS:
                raise OverLimitError("takes too long")
            if patient and used > QUICK_SECONDS:
                self._await_turn()
                patient, waiting_since = False, time.monotonic()

    def _await_turn(self) -> None:
        """A place in a list, unlike a lock, is given up however its thread is stopped."""
        lane = self._crowd.slow_lane
        lane.append(self._process.pid)
        if lane[0] != self._process.pid:
            self._process.suspend()
            while lane[0] != self._process.pid:
                time.sleep(_LOOK_SECONDS)
            self._process.resume()

    def _check_memory(self, grown: int) -> None:
        if grown > MEMORY_BYTES:
            raise OverLimitError(f"takes over {MEMORY_BYTES >> 20} MiB of memory")
        self._crowd.grown_bytes[self._process.pid] = grown
        sizes = list(self._crowd.grown_bytes.values())
        if sum(sizes) > MEMORY_BYTES_IN_ALL and grown >= sum(sizes) / len(sizes):
            raise BusyError("The open requests' schemas fill their memory. Try again shortly.")


def _pair(ours: ExitStack, theirs: ExitStack) -> tuple[socket.socket, socket.socket]:
    near, far = socket.socketpair()
    return ours.enter_context(near), theirs.enter_context(far)


def _readable(descriptor: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(_LOOK_SECONDS * 1000))


def _feed(line: Connection, setup: Callable[[], object]) -> None:
    with line, suppress(OSError):  # It has died, which `await_pid` reports.
        line.send(setup())


def _dismiss(control: socket.socket, process: "subprocess.Popen[bytes]") -> None:
    control.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(0.2)


def _release(line: Connection, leash: socket.socket, crowd: _Crowd, pid: int) -> None:
    crowd.grown_bytes.pop(pid, None)
    crowd.leave_lane(pid)
    leash.close()
    line.close()
