"""Where requests enter and leave the engine's thread: a bounded queue, and each one's end."""

import threading
from time import perf_counter

import structlog

from mtplxd.engine.messages import Listener, Outcome, Request
from mtplxd.errors import BusyError, MtplxError, RequestError, UnavailableError
from mtplxd.telemetry import Telemetry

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
        self.submitted = perf_counter()
        self.cancelled = False

    def cancel(self) -> None:
        """Stop within one step. Harmless once the request has ended."""
        self.cancelled = True


class Intake:
    """Any thread adds, and the engine's thread takes."""

    def __init__(self, telemetry: Telemetry) -> None:
        self.changed = threading.Event()
        self._telemetry = telemetry
        self._lock = threading.Lock()
        self._new: list[Ticket] = []
        self._unfinished: set[Ticket] = set()
        self._closed = False

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    @property
    def has_new(self) -> bool:
        return bool(self._new)

    def add(self, ticket: Ticket, capacity: int) -> None:
        """`capacity` bounds the requests that are running or waiting."""
        request = ticket.request
        with self._lock:
            if self._closed:
                raise UnavailableError("the engine has stopped; start it again")
            if len(self._unfinished) >= capacity:
                raise BusyError(
                    f"{capacity} requests are already running or waiting; try again shortly"
                )
            self._telemetry.request_queued(request.id, len(request.prompt), request.priority)
            self._unfinished.add(ticket)
            self._new.append(ticket)
        self.changed.set()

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
        for ticket in unfinished:
            self.end(ticket, UnavailableError(reason))
