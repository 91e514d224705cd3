"""Shares one loaded model among requests: its time equally, and its memory within a budget."""

from time import perf_counter

import mlx.core as mx
import structlog

from mtplxd.controller import DepthController
from mtplxd.engine import memory
from mtplxd.engine.intake import Intake
from mtplxd.engine.job import Job, Ticket
from mtplxd.engine.messages import Outcome
from mtplxd.engine.prefix_cache import PrefixCache
from mtplxd.errors import BusyError, MtplxError
from mtplxd.models.protocols import LoadedModel
from mtplxd.schema.usage import Timings, Usage
from mtplxd.settings import Settings
from mtplxd.telemetry import Telemetry

# Most requests may use the whole context and few do, so memory is set aside only this far ahead.
_RESERVED_TOKENS = 1024
_MEMORY_CHECK_SECONDS = 1.0

log = structlog.get_logger()


class Scheduler:
    """Lives on the engine's thread, for as long as the model stays loaded."""

    def __init__(
        self,
        model: LoadedModel,
        plan: memory.MemoryPlan,
        controller: DepthController,
        intake: Intake,
        telemetry: Telemetry,
        max_active: int,
    ) -> None:
        self._model = model
        self._plan = plan
        self._controller = controller
        self._intake = intake
        self._telemetry = telemetry
        self._max_active = max_active
        self._prefixes = PrefixCache(0)
        self._seconds: dict[Job, float] = {}  # the running jobs, oldest first, and their shares
        self._shared = False  # whether the latest step was one of several jobs'
        self._memory_checked = self._loaded = perf_counter()

    def step(self, settings: Settings) -> None:
        """Give one prefill chunk or one round to the request that has had the least time."""
        if self._intake.waiting:
            self._admit(settings)
        if not self._seconds:
            return
        job = min(self._seconds, key=lambda job: (not job.ticket.cancelled, self._seconds[job]))
        ticket = job.ticket
        try:
            result: Outcome | MtplxError | None = self._advance(job, settings)
        except Exception as error:
            self._seconds.pop(job, None)
            result = _failure(ticket, error)
        del job  # so that an ended job's caches are not in the memory that is reported
        if result or perf_counter() - self._memory_checked > _MEMORY_CHECK_SECONDS:
            self.check_memory(settings)
        if result:
            self._intake.end(ticket, result)

    def check_memory(self, settings: Settings) -> None:
        """Running requests come first, then the rest of the machine, then the prefix cache."""
        self._memory_checked = perf_counter()
        while len(self._seconds) > 1 and self._held(ahead=0) > self._plan.cache_bytes:
            newest, _ = self._seconds.popitem()
            error = BusyError("the running requests outgrew this machine's memory; try again")
            self._intake.end(newest.ticket, error)
        self._fit_prefixes(settings)
        self._telemetry.memory(mx.get_active_memory(), self._prefixes.nbytes)

    def _advance(self, job: Job, settings: Settings) -> Outcome | None:
        was_shared, self._shared = self._shared, len(self._seconds) > 1
        if not job.ticket.cancelled:
            started = perf_counter()
            job.step(settings, alone=not (was_shared or self._shared))
            self._seconds[job] += perf_counter() - started
        if not (job.reply.finish_reason or job.ticket.cancelled):
            return None
        del self._seconds[job]
        self._fit_prefixes(settings)  # the job's memory is free to become an entry
        return job.finish()

    def _admit(self, settings: Settings) -> None:
        waiting = self._intake.waiting
        for ticket in [ticket for ticket in waiting.copy() if ticket.cancelled]:
            waiting.remove(ticket)
            self._intake.end(ticket, Outcome("cancelled", Usage(), Timings()))
        while waiting and len(self._seconds) < self._max_active:
            ticket = waiting[0]
            needed = self._held(_RESERVED_TOKENS) + self._size(
                len(ticket.request.prompt), ticket.max_tokens, _RESERVED_TOKENS
            )
            if self._seconds and needed > self._plan.cache_bytes:
                return
            waiting.popleft()
            ticket.submitted = max(ticket.submitted, self._loaded)  # timings leave out loading
            try:
                self._fit_prefixes(settings)  # its budget is a live setting
                policy = self._controller.start_request()
                job = Job(ticket, self._model, policy, self._prefixes, self._telemetry)
            except Exception as error:
                self._intake.end(ticket, _failure(ticket, error))
            else:
                self._seconds[job] = min(self._seconds.values(), default=0.0)
                # Room is made after the lookup, or a job could evict the entry that it needs.
                self._fit_prefixes(settings)

    def _held(self, ahead: int) -> int:
        """What the running requests' caches will take once each has written `ahead` more tokens."""
        return sum(self._size(len(j.reply.text), j.reply.remaining, ahead) for j in self._seconds)

    def _size(self, length: int, remaining: int, ahead: int) -> int:
        return self._model.trunk.cache_bytes(length + min(remaining, ahead))

    def _fit_prefixes(self, settings: Settings) -> None:
        budget = settings.prefix_cache_bytes
        if budget is None:
            budget = self._plan.prefix_cache_bytes
        budget = min(budget, self._plan.cache_bytes - self._held(_RESERVED_TOKENS))
        if shortage := memory.shortage():
            budget = min(budget, self._prefixes.nbytes - shortage)
        self._prefixes.resize(budget)
        if shortage:
            mx.clear_cache()


def _failure(ticket: Ticket, error: Exception) -> MtplxError:
    """One request's failure, without the traceback that would keep its caches alive."""
    if isinstance(error, MtplxError):
        return error.with_traceback(None)
    log.exception("a request failed", request_id=ticket.request.id)
    return MtplxError(f"the engine failed on this request: {type(error).__name__}: {error}")
