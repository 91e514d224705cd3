"""Where requests enter: the checks that refuse one at once, and the bounded queue."""

import threading
from collections import deque

import structlog

from mtplxd.engine.job import Ticket
from mtplxd.engine.messages import Outcome, Request
from mtplxd.errors import BusyError, MtplxError, RequestError, UnavailableError
from mtplxd.schema.model import ModelInfo
from mtplxd.telemetry import Telemetry

log = structlog.get_logger()


def allowed_tokens(request: Request, info: ModelInfo, tokens_in_memory: int) -> int:
    """The longest reply that a request may get. Raises RequestError if it can get none."""
    length = len(request.prompt)
    if not length:
        raise RequestError("the prompt is empty; give it at least one token", param="prompt")
    if length >= info.context_length:
        raise RequestError(
            f"the prompt has {length} tokens, and this model's maximum context length is "
            f"{info.context_length} tokens, reply included; shorten the prompt",
            code="context_length_exceeded",
        )
    if length >= tokens_in_memory:
        raise RequestError(
            f"the prompt has {length} tokens, and this machine has the memory for "
            f"{tokens_in_memory} with this model; shorten the prompt or use a smaller model",
            code="context_length_exceeded",
        )
    for param, ids in ("prompt", request.prompt), ("logit_bias", request.sampling.logit_bias):
        if ids and not 0 <= min(ids) <= max(ids) < info.vocab_size:
            raise RequestError(
                f"token ids in {param} must be from 0 to {info.vocab_size - 1}", param=param
            )
    for param, value, least in (
        ("max_tokens", request.max_tokens, 1),
        ("draft_block_size", request.draft_block_size, 0),
    ):
        if value is not None and value < least:
            raise RequestError(f"{param} must be at least {least}, not {value}", param=param)
    room = tokens_in_memory - length
    return min(request.max_tokens or room, room)


class Intake:
    """Holds at most `capacity` unfinished requests. Any thread adds; the engine's thread takes."""

    def __init__(self, capacity: int, telemetry: Telemetry) -> None:
        self.waiting: deque[Ticket] = deque()
        self.changed = threading.Event()
        self._capacity = capacity
        self._telemetry = telemetry
        self._lock = threading.Lock()
        self._unfinished: set[Ticket] = set()
        self._closed = False

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    def add(self, ticket: Ticket) -> None:
        with self._lock:
            if self._closed:
                raise UnavailableError("the engine has stopped; start it again")
            if len(self._unfinished) >= self._capacity:
                raise BusyError(
                    f"{self._capacity} requests are already running or waiting; try again shortly"
                )
            self._telemetry.request_queued(ticket.request.id, len(ticket.request.prompt))
            self._unfinished.add(ticket)
            self.waiting.append(ticket)
        self.changed.set()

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
