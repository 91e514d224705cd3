"""The scheduler of a pooling model, which runs whole inputs and keeps nothing between them."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np
import structlog

from mtplxd.engine.input_queue import InputQueue
from mtplxd.engine.kv import memory
from mtplxd.engine.request import Outcome, RequestHandle
from mtplxd.errors import MtplxError, describe, is_device_lost, out_of_memory_advice
from mtplxd.models.protocols import MAX_PASS_INPUTS, Pooled, Pooler, PoolingInput
from mtplxd.schema.usage import Timings, Usage
from mtplxd.settings.model import Settings

log = structlog.get_logger()


@dataclass(eq=False)
class _Job:
    """One request's progress."""

    handle: RequestHandle
    waiting: deque[PoolingInput]
    pooled: list[Pooled] = field(default_factory=list)
    tokens: int = 0  # of the inputs that have been pooled


class PoolingScheduler:
    """Packs inputs into passes, taking one from each request in turn. A step is a piece of a pass.

    So a query does not wait for a large batch, and nor does another model.
    """

    def __init__(self, pooler: Pooler, plan: memory.MemoryPlan, input_queue: InputQueue) -> None:
        self._pooler, self.plan = pooler, plan
        self._input_queue, self._telemetry = input_queue, input_queue.telemetry
        self._jobs = deque[_Job]()
        self._packed: list[tuple[_Job, PoolingInput]] = []
        self._pieces: Iterator[Pooled | None] | None = None

    def add(self, handles: Iterable[RequestHandle]) -> None:
        for handle in handles:
            handle.submitted = perf_counter()  # timings leave out loading
            self._jobs.append(_Job(handle, deque(handle.request.inputs)))
            self._telemetry.request_started(handle.request.id, 0)

    def demand(self) -> tuple[int, int]:
        """The bytes that caches hold, and the longest input."""
        return 0, max((len(job.handle.request.prompt) for job in self._jobs), default=0)

    def step(self, settings: Settings, *, overlap: bool = True) -> None:
        for job in [job for job in self._jobs if job.handle.cancelled]:
            self._end(job, Outcome("cancelled", Usage(), Timings()))
        try:
            if self._pieces is None and self._pack():
                self._pieces = self._pooler.run([tokens for _, tokens in self._packed])
            if self._pieces and (pooled := next(self._pieces)) is not None:
                self._record(pooled)
        except Exception as error:
            if is_device_lost(error):
                raise
            log.exception("a pass failed")
            for job, _ in self._packed:
                self._end(job, MtplxError(out_of_memory_advice(error) or describe(error)))

    def _pack(self) -> bool:
        """Choose the next pass's inputs. One that is longer than a pass goes alone."""
        self._packed, rows = [], 0
        while len(self._packed) < MAX_PASS_INPUTS and any(job.waiting for job in self._jobs):
            if (job := self._jobs[0]).waiting:
                if rows and rows + job.waiting[0].shape[1] > self._pooler.rows:
                    break
                rows += job.waiting[0].shape[1]
                self._packed.append((job, job.waiting.popleft()))
            self._jobs.rotate(-1)
        self._telemetry.step(len({job for job, _ in self._packed}), rows, 0, rows)
        return bool(rows)

    def _record(self, pooled: Pooled) -> None:
        self._pieces = None
        self._telemetry.memory(memory.in_use(), 0)
        for (job, tokens), row in zip(self._packed, pooled, strict=True):
            if not np.isfinite(row).all():
                self._end(job, MtplxError("The model's output is not a number. Check its files."))
            if job not in self._jobs:
                continue
            job.pooled.append(row)
            job.tokens += tokens.shape[1]
            self._telemetry.prefilled(job.handle.request.id, job.tokens)
            if len(job.pooled) == len(job.handle.request.inputs):
                speed = job.tokens / (perf_counter() - job.handle.submitted)
                usage = Usage(prompt_tokens=job.tokens, total_tokens=job.tokens)
                timings = Timings(prefill_tokens_per_second=speed)
                self._end(job, Outcome("stop", usage, timings, np.stack(job.pooled)))

    def _end(self, job: _Job, result: Outcome | MtplxError) -> None:
        self._jobs = deque(each for each in self._jobs if each is not job)
        self._input_queue.end(job.handle, result)
        if not any(each in self._jobs for each, _ in self._packed):
            self._pieces = None

    # It has no replies to end, and no prefix cache to shrink or save.

    def end_longest_reply(self) -> bool:
        return False

    def check_memory(self, settings: Settings) -> None:
        self._telemetry.memory(memory.in_use(), 0)

    def save(self, *_: object) -> bool:
        return True

    def close(self, settings: Settings) -> None:
        self._pieces = None
