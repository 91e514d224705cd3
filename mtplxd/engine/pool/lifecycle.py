"""The model lifecycle: loading, housekeeping while idle, unloading, and a watchdog for hangs."""

import gc
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from math import inf
from time import monotonic, perf_counter
from typing import Any

import structlog

from mtplxd.controller import DepthController
from mtplxd.drafters.ngram import REMEMBERED_TOKENS, ReplyIndex
from mtplxd.engine.input_queue import InputQueue
from mtplxd.engine.kv import memory
from mtplxd.engine.pool.memory_budget import Reservation
from mtplxd.engine.pooling import PoolingScheduler
from mtplxd.engine.runner.runner import warm_up
from mtplxd.engine.scheduler import Scheduler
from mtplxd.errors import (
    ModelError,
    MtplxError,
    UnavailableError,
    UnrunnableError,
    describe,
    is_device_lost,
    out_of_memory_advice,
)
from mtplxd.host.stopwatch import Stopwatch
from mtplxd.models.protocols import LoadedModel, LoadedPooler
from mtplxd.schema.model import ModelInfo
from mtplxd.settings import Settings

_TRIM_AFTER_SECONDS = 1.0
_SAVE_SECONDS = 60.0
_STUCK_SECONDS = 300.0
# A quantized product can take over a minute to compile, and one pass may need several.
_STUCK_SECONDS_ON_CUDA = 1800.0
_NOTICE_SECONDS = 10.0
_COMPILING = "on CUDA, MLX compiles each kernel at first use, which can take minutes, and keeps it"

log = structlog.get_logger()


@dataclass(frozen=True)
class LoadConfig:
    """How engines load models, and their limits. Engines in one process have the same."""

    load: Callable[[Settings], LoadedModel | LoadedPooler]
    weigh: Callable[[Settings], int]  # the bytes that a downloaded model's weights will take
    offline: Callable[[], AbstractContextManager[None]]  # in which `load` downloads nothing
    make_controller: Callable[[ModelInfo, Settings], DepthController]
    device_bytes: Callable[[], int]
    cache_bytes: int | None = None  # for all caches together; by default what the weights leave
    max_queued: int = 64
    remembered_tokens: int = REMEMBERED_TOKENS  # of earlier replies, for n-gram drafts
    stuck_seconds: float | None = None  # a step or reload this long is a hang; None: by back end


class ModelLifecycle:
    """One model, loaded or not. Only the engine's thread calls its methods.

    The attributes below exist after the first load, and any thread may read them.
    """

    info: ModelInfo  # with the context that there is memory for
    tokenizer: Any
    eos_tokens: frozenset[int]
    generation_config: Mapping[str, Any]
    image_processor: Any
    pooling_processor: Any
    controller: DepthController

    def __init__(
        self,
        config: LoadConfig,
        reservation: Reservation,
        input_queue: InputQueue,
        watchdog: "Watchdog",
    ) -> None:
        self.scheduler: Scheduler | PoolingScheduler | None = None  # while it is loaded
        self.loads = 0
        self.is_loading = False
        self.is_outdated: Callable[[], bool] = lambda: False  # Its files have changed since.
        self.failure: str | None = None  # of the latest load on demand
        self.last_work = self._last_save = self._last_trim = monotonic()
        self._config, self._reservation, self._input_queue = config, reservation, input_queue
        self._watchdog, self._telemetry = watchdog, input_queue.telemetry
        self._replies = ReplyIndex(config.remembered_tokens)
        self._weight_bytes = 0
        self.mapped: LoadedModel | None = None  # It outlasts idling, with its files released.

    def load_at_start(self, settings: Settings) -> None:
        # The model may have to be downloaded, so its size is not known.
        self._reservation.ask(self._reservation.budget.total, perf_counter())
        self._load(settings)

    def load_on_demand(self, settings: Settings) -> None:
        """Load for a pending request. A failure ends those that waited, and the next tries anew."""
        input_queue = self._input_queue
        if not (input_queue.pending() or input_queue.wants_model):
            return self._reservation.withdraw()
        try:
            with self._config.offline():
                self._weight_bytes = self._weight_bytes or self._config.weigh(settings)
                if self._reservation.ask(self._weight_bytes, input_queue.oldest_arrival):
                    self.is_loading = True
                    if self.loads:  # A first load may have to quantize, which is no hang.
                        self._watchdog.arm()
                    self._load(settings)
                    log.info("loaded a model on demand", model=self.info.id)
            return None
        except Exception as error:
            if is_device_lost(error):
                raise
            self.failure = str(explain(error, loading=True))
            is_final = isinstance(error, ModelError)  # Its files are at fault, so no retry helps.
        finally:
            self.is_loading = False
        log.error("a model did not load", model=settings.model, reason=self.failure)
        if not self.loads:
            self._weight_bytes = 0
        if self._reservation.held:
            self.unload()
        kind = UnrunnableError if is_final else UnavailableError
        return input_queue.report_load(f"the model did not load: {self.failure}", kind)

    def on_idle(self, settings: Settings) -> None:
        """Housekeeping, a few times a second while there is no step to run."""
        now, is_woken = monotonic(), self._input_queue.changed.is_set
        idle, patience = now - self.last_work, settings.idle_unload_seconds
        if now - self._last_save > _SAVE_SECONDS:
            self.save_learned()
        if self.scheduler is None:
            self._telemetry.memory(memory.in_use(), 0)
        elif self._input_queue.busy:
            pass  # Its replies wait for memory.
        elif self._reservation.must_unload():
            self.scheduler.close(settings)
            self.unload()
            log.info("unloaded a model to make room for another", model=self.info.id)
        elif patience and idle >= patience and not self._input_queue.has_pending:
            if self.scheduler.save(inf, is_woken):
                self.unload(is_idle=True)
                log.info("unloaded an idle model until its next request", model=self.info.id)
        else:
            self.scheduler.save(idle, is_woken)
            self.scheduler.check_memory(settings)
            if idle >= _TRIM_AFTER_SECONDS and self._last_trim < self.last_work:
                self._last_trim = now
                memory.return_to_system()

    def unload(self, *, is_idle: bool = False) -> None:
        self.scheduler, self.mapped = None, self.mapped if is_idle else None
        gc.collect()
        memory.return_to_system()
        for file in self.mapped.mapped_files if self.mapped else ():
            file.release()
        self._telemetry.memory(memory.in_use(), 0)
        self._reservation.release()
        self._input_queue.changed.set()  # Requests may be waiting for it to load again.

    def save_learned(self) -> None:
        if self.loads and self.info.task == "generate" and self.last_work > self._last_save:
            self._last_save = monotonic()
            try:
                self.controller.save()
            except Exception:
                log.exception("what the controller has learned could not be saved")

    def _load(self, settings: Settings) -> None:
        config = self._config
        memory.forget_random_keys()
        model = self._load_again(settings) if self.loads else config.load(settings)
        if not self.loads:
            self._loaded_info, self.tokenizer = model.info, model.tokenizer
            self.pooling_processor = getattr(model, "pooling_processor", None)
            self.eos_tokens, self.generation_config = model.eos_tokens, model.generation_config
            self.image_processor = model.image_processor
            self.is_outdated = model.is_outdated
            self.controller = config.make_controller(model.info, settings)
        elif model.info != self._loaded_info:
            raise UnavailableError("the model's files changed while it was unloaded; try again")
        self._watchdog.expect(compiles_kernels=model.backend.compiles_kernels)
        scheduler = self._new_scheduler(model, settings)
        plan = scheduler.plan
        scheduler.check_memory(settings)
        self._weight_bytes = plan.weight_bytes
        self.info = model.info.model_copy(update={"context_length": plan.most_tokens})
        if plan.most_tokens < model.info.context_length and not self.loads:
            log.info("memory allows less than the model's context", tokens=plan.most_tokens)
        self.loads += 1
        self.mapped = model if isinstance(model, LoadedModel) and model.mapped_files else None
        self.scheduler, self.failure, self.last_work = scheduler, None, monotonic()

    def _new_scheduler(
        self, model: LoadedModel | LoadedPooler, settings: Settings
    ) -> Scheduler | PoolingScheduler:
        total, cache_bytes = self._reservation.budget.total, self._config.cache_bytes
        if isinstance(model, LoadedPooler):
            model.backend.limit_memory()
            plan = memory.plan_memory(model, total, cache_bytes)
            plan.most_cache_bytes = 0  # With no prefix cache, it has no use for spare memory.
            return PoolingScheduler(model.pooler, plan, self._input_queue)
        plan = prepare(model, total, cache_bytes)
        scheduler = Scheduler(model, plan, self.controller, self._input_queue, self._replies)
        scheduler.open_disk_cache(settings)
        return scheduler

    def _load_again(self, settings: Settings) -> LoadedModel | LoadedPooler:
        """Reload with the same drafter: a newer one would not fit what the controller learned."""
        if self.mapped and _refilled(self.mapped):
            return self.mapped
        self.mapped = None
        gc.collect()
        load, head = self._config.load, self.info.head
        if head:  # Some drafters can only be found, and not named.
            if (model := load(settings)).info.head == head:
                return model
            del model
            gc.collect()
        return load(settings.model_copy(update={"head": head or "none"}))


def _refilled(model: LoadedModel) -> bool:
    """Whether a model whose files were released has them back, whole and up to date."""
    try:
        for file in model.mapped_files:
            file.fill()
    except (OSError, RuntimeError, ValueError):
        return False
    return not model.is_outdated()


def prepare(
    model: LoadedModel, total_bytes: int, cache_bytes: int | None = None
) -> memory.MemoryPlan:
    """Warm a loaded model up and plan its memory."""
    model.backend.limit_memory()
    warm_up(model)
    return memory.plan_memory(model, total_bytes, cache_bytes)


def explain(error: BaseException, loading: bool) -> MtplxError:
    if isinstance(error, MtplxError):
        return error
    if not (cause := out_of_memory_advice(error)):
        log.exception("the engine failed")
        cause = describe(error)
    return ModelError(f"the model could not be run: {cause}") if loading else MtplxError(cause)


class Watchdog:
    """A timer on the current step. The engine's thread arms it, and the server reads it."""

    def __init__(self, stuck_seconds: float | None) -> None:
        self._stuck_seconds = stuck_seconds
        self._compiles = False
        self._step: Stopwatch | None = None
        self._closed = threading.Event()

    def expect(self, *, compiles_kernels: bool) -> None:
        """Call this before the warm-up, which is the first to wait for the compiler."""
        if compiles_kernels and not self._compiles:
            self._compiles = True
            log.info(f"warming up; {_COMPILING}")
            threading.Thread(target=self._explain_waits, name="mtplxd-watch", daemon=True).start()

    def arm(self) -> None:
        self._step = Stopwatch()

    def disarm(self) -> None:
        self._step = None

    def close(self) -> None:
        self._closed.set()

    def stuck(self) -> bool:
        step = self._step
        usual = _STUCK_SECONDS_ON_CUDA if self._compiles else _STUCK_SECONDS
        return step is not None and step.read() > (self._stuck_seconds or usual)

    def _explain_waits(self) -> None:
        explained = None
        while not self._closed.wait(_NOTICE_SECONDS / 10):
            step = self._step
            if step and step is not explained and step.read() > _NOTICE_SECONDS:
                explained = step
                log.info(f"a step is taking long; {_COMPILING}")
