"""Where requests enter and leave the engine's thread: a bounded queue, and each one's end."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from math import inf
from time import perf_counter

import structlog

from mtplxd.engine.messages import Listener, Outcome, Request
from mtplxd.errors import BusyError, MtplxError, RequestError, UnavailableError
from mtplxd.schema.usage import Timings, Usage
from mtplxd.telemetry import Telemetry

_STOPPED = "the engine has stopped; start it again"

log = structlog.get_logger()


class Ticket:
    """A submitted request. Any thread may cancel it."""

    def __init__(self, request: Request, listener: Listener, tokens_in_memory: int) -> None:
        """Raises RequestError if the prompt cannot fit. All else about it has been checked."""
        room = tokens_in_memory - len(request.prompt)
        if room < 1:
            raise RequestError(
                f"the prompt has {len(request.prompt)} tokens, and this machine has the memory for "
                f"{tokens_in_memory} with this model; shorten the prompt or use a smaller model",
                code="context_length_exceeded",
            )
        self.request = request
        self.listener = listener
        self.max_tokens = room if request.max_tokens is None else min(request.max_tokens, room)
        self.submitted = self.arrived = perf_counter()
        self.cancelled = False

    def cancel(self) -> None:
        """Stop within one step. Harmless once the request has ended."""
        self.cancelled = True


class Intake:
    """Any thread adds. The engine's thread lets in what it has memory for, and then takes it."""

    def __init__(self, telemetry: Telemetry) -> None:
        self.changed = threading.Event()
        self._telemetry = telemetry
        self._lock = threading.Lock()
        self._expected: dict[Future[None], float] = {}
        self._arrivals: list[Ticket] = []
        self._new: list[Ticket] = []
        self._unfinished: set[Ticket] = set()
        self._closed = False

    @property
    def busy(self) -> bool:
        """Whether a request that was let in is unfinished."""
        with self._lock:
            return len(self._unfinished) > len(self._arrivals)

    @property
    def has_new(self) -> bool:
        return bool(self._new or self._arrivals)

    @property
    def wants_model(self) -> bool:
        with self._lock:
            return bool(self._arrivals) or not all(each.done() for each in self._expected)

    @property
    def since(self) -> float:
        """When the oldest request came that is expected, or has not been let in."""
        with self._lock:
            return min([*self._expected.values(), *(t.arrived for t in self._arrivals), inf])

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

    def report_load(self, failure: str | None = None) -> None:
        """Tell those who expect the model. A failure also ends the requests that wait for it."""
        with self._lock:
            for loaded in (each for each in self._expected if not each.done()):
                if failure:
                    loaded.set_exception(UnavailableError(failure))
                else:
                    loaded.set_result(None)
        if failure:
            for ticket in self.arrivals():
                self.end(ticket, UnavailableError(failure))

    def add(self, ticket: Ticket, capacity: int) -> None:
        """`capacity` bounds the requests that are running or waiting."""
        request = ticket.request
        with self._lock:
            if self._closed:
                raise UnavailableError(_STOPPED)
            if len(self._unfinished) >= capacity:
                raise BusyError(
                    f"{capacity} requests are already running or waiting; try again shortly"
                )
            self._telemetry.request_queued(request.id, len(request.prompt), request.priority)
            self._unfinished.add(ticket)
            ticket.arrived = min([ticket.arrived, *self._expected.values()])
            self._arrivals.append(ticket)
        self.changed.set()

    def arrivals(self) -> list[Ticket]:
        """Those that have not been let in. Any that were cancelled meanwhile end here."""
        with self._lock:
            arrivals = list(self._arrivals)
        for ticket in arrivals:
            if ticket.cancelled:
                self.end(ticket, Outcome("cancelled", Usage(), Timings()))
        return [ticket for ticket in arrivals if ticket in self._unfinished]

    def let_in(self, tickets: list[Ticket]) -> None:
        with self._lock:
            self._new += tickets
            self._arrivals = [each for each in self._arrivals if each not in tickets]

    def untaken(self) -> list[Ticket]:
        return list(self._new)

    def take(self) -> list[Ticket]:
        with self._lock:
            new, self._new = self._new, []
        return new

    def end(self, ticket: Ticket, result: Outcome | MtplxError) -> None:
        """Report how a request ended, exactly once."""
        with self._lock:
            if ticket not in self._unfinished:
                return
            self._unfinished.remove(ticket)
            if ticket in self._arrivals:
                self._arrivals.remove(ticket)
        request_id = ticket.request.id
        try:
            if isinstance(result, Outcome):
                self._telemetry.request_finished(
                    request_id, result.finish_reason, result.usage, result.timings
                )
                ticket.listener.on_finish(result)
            else:
                self._telemetry.request_finished(request_id, "error")
                ticket.listener.on_error(result)
        except Exception:
            log.exception("a request's end could not be reported", request_id=request_id)

    def close(self, reason: str) -> None:
        """Fail every unfinished request, and refuse later ones."""
        with self._lock:
            self._closed = True
            unfinished = list(self._unfinished)
        self.report_load(reason)
        for ticket in unfinished:
            self.end(ticket, UnavailableError(reason))
