"""Threads for the work between a request's bytes and the engine: parsing, templates, tokenizing.

A thread is stopped when its client leaves or its CPU time is spent. A template or a validator
cannot be asked to stop, so the interpreter raises an exception in its thread.
"""

import asyncio
import contextvars
import ctypes
import gc
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import TypeVar, TypeVarTuple

from mtplxd.api import limits
from mtplxd.chat.grammar.sandbox import CPU_BUDGET, CpuBudget
from mtplxd.errors import RequestError
from mtplxd.host import heap
from mtplxd.host.stopwatch import Stopwatch

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_POLL_SECONDS = 0.05
# The engine and the event loop wait this long for the GIL each time, and by default 5 ms.
_SWITCH_INTERVAL_SECONDS = 0.0001
# Each thread's heap would keep the tens of megabytes that its largest body took, so after a body
# of this size the heaps are trimmed, once no other has come for this long.
_TRIM_AFTER_BYTES = 2**20
_TRIM_DELAY_SECONDS = 1.0


class _Stopped(BaseException):
    """The exception that stops a worker. The callers of templates would catch an `Exception`."""


class Worker:
    """One request's calls off the event loop, which run one at a time and share a CPU budget."""

    def __init__(self, cpu_seconds: float) -> None:
        self._budget = CpuBudget(cpu_seconds)
        self._lock = threading.Lock()
        self._thread_id: int | None = None  # while a call runs
        self._stopped = False

    async def run(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Call `work` on a thread. Raises RequestError once the budget is spent."""
        context, future = contextvars.copy_context(), Future[T]()
        context.run(CPU_BUDGET.set, self._budget)
        future.set_running_or_notify_cancel()
        call = partial(context.run, partial(work, *arguments))
        threading.Thread(None, self._main, "mtplxd-worker", (call, future), daemon=True).start()
        waiting = asyncio.wrap_future(future)
        try:
            while not (await asyncio.wait([waiting], timeout=_POLL_SECONDS))[0]:
                with suppress(OSError):  # The thread has just ended, and its clock with it.
                    if self._budget.left < 0:
                        raise RequestError(
                            f"Reading this request takes over {self._budget.seconds:.1f} s. Send "
                            "fewer or simpler messages, tools and schemas.",
                            code="request_too_complex",
                        )
            return waiting.result()
        finally:
            waiting.cancel()
            del waiting, future  # With an error's traceback, they would form a cycle.

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            if self._thread_id:
                thread = ctypes.c_ulong(self._thread_id)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Stopped))
                # Again, since an exception that lands in a finalizer is swallowed.
                asyncio.get_running_loop().call_later(_POLL_SECONDS, self.stop)

    def _main(self, call: Callable[[], T], future: Future[T]) -> None:
        try:
            with self._lock:
                if self._stopped:
                    return
                self._thread_id = threading.get_ident()
            self._budget.running = clock = _thread_clock()
            try:
                report = partial(future.set_result, call())
            except Exception as error:
                report = partial(future.set_exception, error)
            with self._lock:
                self._thread_id = self._budget.running = None
            self._budget.spent += clock()
            report()
            del report, future
        except _Stopped:
            self._thread_id = None


class Workers:
    """The source of workers, which bounds their effect on the rest. Used only on the event loop."""

    def __init__(self) -> None:
        self._large_bodies = asyncio.Semaphore(limits.LARGE_BODIES_AT_ONCE)
        self._num_open = 0
        self._usual_interval = sys.getswitchinterval()
        self._trim: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def open(self, body_bytes: int, cpu_seconds: float) -> AsyncIterator[Worker]:
        """A worker, which is stopped when the block ends."""
        async with self._large_bodies if body_bytes > limits.LARGE_BODY_BYTES else nullcontext():
            if trims := body_bytes > _TRIM_AFTER_BYTES:
                self._cancel_trim()
                heap.trim_eagerly(on=True)
            self._num_open += 1
            sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
            try:
                yield (worker := Worker(cpu_seconds))
            finally:
                worker.stop()
                self._num_open -= 1
                if not self._num_open:
                    sys.setswitchinterval(self._usual_interval)
                if trims:
                    self._cancel_trim()
                    self._trim = asyncio.get_running_loop().call_later(_TRIM_DELAY_SECONDS, _trim)

    def _cancel_trim(self) -> None:
        if self._trim:
            self._trim.cancel()


def _trim() -> None:
    gc.collect()  # It also empties Python's free lists, which pin whole arenas.
    heap.trim()
    heap.trim_eagerly(on=False)


def _thread_clock() -> Callable[[], float]:
    """A clock of this thread's CPU time, which another thread can read."""
    if sys.platform == "darwin":  # macOS has no such clock, so allow for a busy machine.
        stopwatch = Stopwatch()
        return lambda: stopwatch.read() / 4
    return partial(time.clock_gettime, time.pthread_getcpuclockid(threading.get_ident()))
