"""The Python work between a request's bytes and the engine: parsing, templates, tokenizing.

Each request has a thread, which is stopped when its client leaves or its CPU time is spent. A
template or a validator cannot be asked to stop, so the interpreter raises an exception in it.
"""

import asyncio
import contextvars
import ctypes
import gc
import json
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Generic, TypeVar

from mtplxd.api import limits
from mtplxd.errors import RequestError
from mtplxd.host import heap
from mtplxd.sandbox.budget import BUDGET, Budget

T = TypeVar("T")

_LOOK_SECONDS = 0.05
# The engine and the event loop wait this long for the GIL each time, and by default 5 ms.
_TURN_SECONDS = 0.0001
_SWEEP_AFTER_BYTES = 2**20
_SWEEP_SECONDS = 1.0


class _Stopped(BaseException):
    """Not an Exception, which templates' callers catch."""


class Preparer:
    """It belongs to the event loop."""

    def __init__(self) -> None:
        self._large = asyncio.Semaphore(limits.LARGE_BODIES_AT_ONCE)
        self._running = 0
        self._usual_turn = sys.getswitchinterval()
        self._sweep: asyncio.TimerHandle | None = None

    async def run(self, work: Callable[[], T], body_bytes: int, cpu_seconds: float) -> T:
        async with self._large if body_bytes > limits.LARGE_BODY_BYTES else nullcontext():
            sweeping = self._sweeping() if body_bytes > _SWEEP_AFTER_BYTES else nullcontext()
            with sweeping, self._short_turns(), _Job(work, Budget(cpu_seconds)) as job:
                return await job.result()

    @contextmanager
    def _sweeping(self) -> Iterator[None]:
        """Each thread's heap would keep the tens of megabytes that its largest body took."""

        def sweep() -> None:
            gc.collect()  # It also empties Python's free lists, which pin whole arenas.
            heap.trim()
            heap.trim_eagerly(on=False)

        if self._sweep:
            self._sweep.cancel()
        heap.trim_eagerly(on=True)
        try:
            yield
        finally:
            if self._sweep:
                self._sweep.cancel()
            self._sweep = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, sweep)

    @contextmanager
    def _short_turns(self) -> Iterator[None]:
        self._running += 1
        sys.setswitchinterval(_TURN_SECONDS)
        try:
            yield
        finally:
            self._running -= 1
            if not self._running:
                sys.setswitchinterval(self._usual_turn)


class _Job(Generic[T]):
    def __init__(self, work: Callable[[], T], budget: Budget) -> None:
        self._work, self._context = work, contextvars.copy_context()
        self._future: Future[T] = Future()
        self._future.set_running_or_notify_cancel()
        self._thread = threading.Thread(target=self._run, name="mtplxd-prepare", daemon=True)
        self._budget = budget
        self._context.run(BUDGET.set, budget)
        self._changing = threading.Lock()
        self._working = self._abandoned = False

    def __enter__(self) -> "_Job[T]":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        del self._future  # An error's traceback would keep the request alive through it.

    def _stop(self) -> None:
        with self._changing:
            self._abandoned = True
            if self._working:
                thread = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Stopped))
                # Again, since one that lands in a finalizer is swallowed.
                asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._stop)

    async def result(self) -> T:
        waiting = asyncio.wrap_future(self._future)
        try:
            while not (await asyncio.wait([waiting], timeout=_LOOK_SECONDS))[0]:
                with suppress(OSError):  # The thread has just ended.
                    if self._budget.left < 0:
                        raise RequestError(
                            f"Reading this request takes over {self._budget.seconds:.1f} s. Send "
                            "fewer or simpler messages, tools and schemas.",
                            code="request_too_complex",
                        )
            return waiting.result()
        finally:
            waiting.cancel()
            del waiting

    def _run(self) -> None:
        try:
            with self._changing:
                if self._abandoned:
                    return
                self._budget.thread_seconds = _own_clock()
                future, self._working = self._future, True
            try:
                report = partial(future.set_result, self._context.run(self._work))
            except Exception as error:
                report = partial(future.set_exception, error)
            with self._changing:
                self._working = False
            report()
            del report, future
        except _Stopped:
            self._working = False


def _own_clock() -> Callable[[], float]:
    """This thread's CPU time, for another thread to read."""
    if sys.platform == "darwin":  # It has no such clock, so allow for a busy machine.
        started = time.monotonic()
        return lambda: (time.monotonic() - started) / 4
    return partial(time.clock_gettime, time.pthread_getcpuclockid(threading.get_ident()))


def loads(body: bytes, **options: Any) -> Any:
    """`json.loads`, which would hold the GIL throughout but for these calls into Python."""
    return json.loads(
        body,
        parse_int=lambda text: int(text),
        parse_float=lambda text: float(text),
        object_hook=lambda value: value,
        **options,
    )
