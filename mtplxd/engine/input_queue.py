"""Where requests enter the engine's thread, and where each one's end is reported."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from math import inf
from time import perf_counter

import structlog

from mtplxd.engine.request import Outcome, RequestHandle
from mtplxd.errors import BusyError, MtplxError, UnavailableError
from mtplxd.schema.usage import Timings, Usage
from mtplxd.telemetry import Telemetry

_STOPPED = "the engine has stopped; start it again"

log = structlog.get_logger()


class InputQueue:
    """A bounded queue of requests. Any thread adds, and the engine's thread takes."""

    def __init__(self, telemetry: Telemetry) -> None:
        self.changed = threading.Event()
        self.telemetry = telemetry
        self._lock = threading.Lock()
        self._expected: dict[Future[None], float] = {}
        self._pending: list[RequestHandle] = []
        self._unfinished: set[RequestHandle] = set()
        self._closed = False

    @property
    def busy(self) -> bool:
        """Whether the scheduler has an unfinished request."""
        with self._lock:
            return len(self._unfinished) > len(self._pending)

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    @property
    def wants_model(self) -> bool:
        with self._lock:
            return bool(self._pending) or not all(each.done() for each in self._expected)

    @property
    def oldest_arrival(self) -> float:
        """When the oldest expected or pending request arrived; infinity if there is none."""
        with self._lock:
            return min([*self._expected.values(), *(t.arrived for t in self._pending), inf])

    @contextmanager
    def expect(self) -> Iterator[Future[None]]:
        """Keep a place in line for a request that cannot be made before the model has loaded."""
        loaded = Future[None]()
        loaded.set_running_or_notify_cancel()
        with self._lock:
            if self._closed:
                raise UnavailableError(_STOPPED)
            self._expected[loaded] = perf_counter()
        self.changed.set()
        try:
            yield loaded
        finally:
            with self._lock:
                del self._expected[loaded]
            self.changed.set()

    def report_load(self, failure: str = "", kind: type[MtplxError] = UnavailableError) -> None:
        """Tell the callers of `expect` how the load went. A failure ends the pending requests."""
        with self._lock:
            for loaded in (each for each in self._expected if not each.done()):
                if failure:
                    loaded.set_exception(kind(failure))
                else:
                    loaded.set_result(None)
        if failure:
            for handle in self.pending():
                self.end(handle, kind(failure))

    def add(self, handle: RequestHandle, capacity: int) -> None:
        """`capacity` bounds the requests that are running or waiting."""
        request = handle.request
        with self._lock:
            if self._closed:
                raise UnavailableError(_STOPPED)
            if len(self._unfinished) >= capacity:
                raise BusyError(
                    f"{capacity} requests are already running or waiting; try again shortly"
                )
            self.telemetry.request_queued(request.id, request.num_prompt_tokens, request.priority)
            self._unfinished.add(handle)
            handle.arrived = min([handle.arrived, *self._expected.values()])
            self._pending.append(handle)
        self.changed.set()

    def pending(self) -> list[RequestHandle]:
        """The requests that the scheduler has yet to take. Cancelled ones end here."""
        with self._lock:
            pending = list(self._pending)
        for handle in pending:
            if handle.cancelled:
                self.end(handle, Outcome("cancelled", Usage(), Timings()))
        return [handle for handle in pending if handle in self._unfinished]

    def take(self, handles: list[RequestHandle]) -> list[RequestHandle]:
        with self._lock:
            self._pending = [each for each in self._pending if each not in handles]
        return handles

    def end(self, handle: RequestHandle, result: Outcome | MtplxError) -> None:
        """Report how a request ended, exactly once."""
        with self._lock:
            if handle not in self._unfinished:
                return
            self._unfinished.remove(handle)
            if handle in self._pending:
                self._pending.remove(handle)
        request_id = handle.request.id
        try:
            if isinstance(result, Outcome):
                self.telemetry.request_finished(
                    request_id, result.finish_reason, result.usage, result.timings
                )
                handle.listener.on_finish(result)
            else:
                self.telemetry.request_finished(request_id, "error")
                handle.listener.on_error(result)
        except Exception:
            log.exception("a request's end could not be reported", request_id=request_id)

    def close(self, reason: str) -> None:
        """Fail every unfinished request, and refuse later ones."""
        with self._lock:
            self._closed = True
            unfinished = list(self._unfinished)
        self.report_load(reason)
        for handle in unfinished:
            self.end(handle, UnavailableError(reason))
