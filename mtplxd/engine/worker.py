"""The engine: one model's thread, and the methods that other threads may call."""

import gc
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from math import inf
from time import monotonic, perf_counter
from typing import Any, Literal, Self

import mlx.core as mx
import structlog

from mtplxd.controller import DepthController
from mtplxd.engine import memory
from mtplxd.engine.admission import max_running
from mtplxd.engine.budget import Budget, Share
from mtplxd.engine.collect import Collector, Completion, OnTokens
from mtplxd.engine.context import REMEMBERED_TOKENS, ReplyIndex
from mtplxd.engine.intake import Intake, Ticket
from mtplxd.engine.messages import Listener, Request
from mtplxd.engine.room import make_room
from mtplxd.engine.scheduler import Scheduler
from mtplxd.engine.turns import Device, Turn
from mtplxd.engine.warmup import warm_up
from mtplxd.engine.watch import StepWatch
from mtplxd.errors import ModelError, MtplxError, UnavailableError, out_of_memory_advice
from mtplxd.host.awake import KeepAwake
from mtplxd.models import hub
from mtplxd.models.loading import load_model
from mtplxd.models.protocols import LoadedModel
from mtplxd.schema.model import ModelInfo
from mtplxd.settings import Settings
from mtplxd.telemetry import Telemetry

Status = Literal["loading", "ready", "unloaded", "failed", "stopped"]

_TIDY_SECONDS = 0.25
_TRIM_AFTER_SECONDS = 1.0
_SAVE_SECONDS = 60.0

log = structlog.get_logger()


class Engine:
    """Loads a model and serves requests from it. The attributes below exist once it is ready.

    `memory_budget` bounds all caches together; by default it is what the weights leave free of
    `budget`, which siblings share. `weigh` says what a model will take before it is loaded.
    A step or a reload that takes `stuck_seconds` counts as a hang; by default, the back end decides
    how long that is. `remembered_tokens` bounds the earlier replies that drafts are copied from.
    """

    info: ModelInfo
    tokenizer: Any
    eos_tokens: frozenset[int]
    generation_config: Mapping[str, Any]
    controller: DepthController

    def __init__(
        self,
        settings: Settings,
        make_controller: Callable[[ModelInfo, Settings], DepthController],
        telemetry: Telemetry | None = None,
        load: Callable[[Settings], LoadedModel] = load_model,
        *,
        max_queued: int = 64,
        memory_budget: int | None = None,
        stuck_seconds: float | None = None,
        remembered_tokens: int = REMEMBERED_TOKENS,
        budget: Budget | None = None,
        weigh: Callable[[Settings], int] = memory.weigh,
    ) -> None:
        self.settings = settings
        self.status: Status = "loading"
        self.error: MtplxError | None = None  # why the status is `failed`
        self.loads = 0
        self.is_loading = False
        self.load_failure: str | None = None  # of the latest load on demand
        self._make_controller = make_controller
        self._telemetry = telemetry or Telemetry()
        self._load_model = load
        self._max_queued = max_queued
        self._memory_budget = memory_budget
        self._stuck_seconds, self._remembered_tokens = stuck_seconds, remembered_tokens
        self._weigh = weigh
        self._watch = StepWatch(stuck_seconds)
        self._intake = Intake(self._telemetry)
        self._share = Share(budget or Budget(), self._intake.changed.set)
        self._turn = Turn(Device())
        self._thread = threading.Thread(target=self._live, name="mtplxd-engine", daemon=True)
        self._loaded_or_failed = threading.Event()
        self._stopping = self._retiring = False
        self._tokens_in_memory = 0
        # Only the engine's thread touches these.
        self._scheduler: Scheduler | None = None
        self._plan: memory.MemoryPlan | None = None
        self._weight_bytes = 0
        self._replies = ReplyIndex(remembered_tokens)
        self._applied = settings
        self._awake = KeepAwake()
        self._last_work = self._last_save = self._last_trim = monotonic()

    def __enter__(self) -> Self:
        self.start()
        try:
            self.wait_ready()
        except BaseException:
            self.stop(timeout=1.0)  # a download cannot be interrupted, so it is not waited for
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def sibling(self, settings: Settings, telemetry: Telemetry) -> "Engine":
        """An engine for another model, within the same budget. It loads only on demand."""
        engine = Engine(
            settings,
            self._make_controller,
            telemetry,
            self._load_model,
            max_queued=self._max_queued,
            memory_budget=self._memory_budget,
            stuck_seconds=self._stuck_seconds,
            remembered_tokens=self._remembered_tokens,
            budget=self._share.budget,
            weigh=self._weigh,
        )
        engine.status, engine._turn = "unloaded", Turn(self._turn.device)
        return engine

    def start(self) -> None:
        self._thread.start()

    def wait_ready(self) -> None:
        """Wait until the model has loaded, or raise the reason that it did not."""
        self._loaded_or_failed.wait()
        if self.error:
            raise self.error

    def begin_stopping(self) -> None:
        self._stopping = True
        self._intake.changed.set()

    def stop(self, timeout: float = 10.0) -> bool:
        """Fail the unfinished requests and end the thread. Says whether it ended in time."""
        self.begin_stopping()
        if self._thread.is_alive():
            self._thread.join(timeout)
        self._intake.close("the engine is shutting down")
        if self._thread.ident is None:
            self._share.close()
        return not self._thread.is_alive()

    def retire(self, timeout: float) -> None:
        """Stop, and hand the model's memory on to the siblings."""
        self._retiring = True
        self.stop(timeout)

    def stuck(self) -> bool:
        return self._watch.stuck()

    def lacks_memory(self) -> bool:
        """Whether it waits for other models to make room."""
        return bool(self._share.wanted)

    def expect(self) -> AbstractContextManager[Future[None]]:
        """Load the model, and keep its turn for a request that is submitted within the block."""
        if self._thread.ident is None:
            self.start()
        return self._intake.expect()

    def update(self, settings: Settings) -> None:
        """Use these settings from the next round on."""
        self.settings = settings
        self._intake.changed.set()

    def submit(self, request: Request, listener: Listener) -> Ticket:
        """Queue a request, or raise RequestError, BusyError or UnavailableError."""
        if self.status == "loading":
            raise UnavailableError("the model is still loading; try again shortly")
        if self.error:
            raise UnavailableError(f"the engine has failed: {self.error}")
        ticket = Ticket(request, listener, self._tokens_in_memory)
        self._intake.add(ticket, max_running(self.settings) + self._max_queued)
        return ticket

    def run(self, request: Request, on_tokens: OnTokens | None = None) -> Completion:
        """Submit a request and wait for its end. `on_tokens` runs on the engine's thread."""
        collector = Collector(on_tokens)
        ticket = self.submit(request, collector)
        try:
            return collector.wait()
        finally:
            ticket.cancel()

    def _live(self) -> None:
        try:
            self._start_up()
            self._loaded_or_failed.set()
            self._serve()
            self._save()
            if self._scheduler:
                self._scheduler.close(self.settings)
            self.status = "stopped"
        except BaseException as error:
            self.error = _explain(error, loading=self._scheduler is None)
            if error is self.error and self.status != "loading":
                log.error("the engine failed", reason=str(error))
            self.status = "failed"
        finally:
            self._turn.release()
            self._intake.close(str(self.error or "the engine is shutting down"))
            self._loaded_or_failed.set()
            self._awake.release()
            self._watch.close()
            self._scheduler = self._plan = None
            if self._retiring:
                self._unload()
            self._share.close()
            mx.synchronize()
            mx.clear_cache()
            mx.clear_streams()  # without this, the process can abort as it exits

    def _start_up(self) -> None:
        budget = self._share.budget
        budget.total = budget.total or memory.usable()
        if self.status == "loading":
            # It may have to be downloaded, so its size is not known.
            self._share.ask(budget.total, perf_counter())
            self._load()
        else:
            structlog.contextvars.bind_contextvars(model=self.settings.model)

    def _load(self) -> None:
        settings, before = self.settings, memory.in_use()
        if self.loads and self.info.head is None:
            # A head that has been downloaded since would not fit what the controller has learned.
            settings = settings.model_copy(update={"head": "none"})
        model = self._load_model(settings)
        if not self.loads:
            self.info, self.tokenizer = model.info, model.tokenizer
            self.eos_tokens, self.generation_config = model.eos_tokens, model.generation_config
            self.controller = self._make_controller(model.info, settings)
        elif model.info != self.info:
            raise ModelError("the model's files changed while it was unloaded; restart the daemon")
        model.backend.limit_memory()
        self._watch.expect(compiles_kernels=model.backend.compiles_kernels)
        warm_up(model)
        grown = memory.in_use() - before
        plan = memory.plan_memory(model, self._share.budget.total, grown, self._memory_budget)
        self._plan, self._weight_bytes = plan, plan.weight_bytes
        self._tokens_in_memory = plan.most_tokens
        self._scheduler = Scheduler(
            model, plan, self.controller, self._intake, self._telemetry, self._replies
        )
        self._scheduler.use_disk(model, settings)
        self._scheduler.check_memory(settings)
        self._last_work = monotonic()
        if self.status != "loading":
            log.info("loaded a model on demand", model=self.info.id)
        self.status, self.load_failure = "ready", None
        self.loads += 1

    def _serve(self) -> None:
        while True:
            self._intake.changed.clear()
            if self._stopping:
                return self._turn.release()
            if self._scheduler is None:
                self._load_on_demand()
            if not self._step():
                self._turn.release()
                self._watch.rest()
                self._awake.release()
                self._tidy()
                self._intake.changed.wait(_TIDY_SECONDS)

    def _load_on_demand(self) -> None:
        """A model that will not load fails the requests that waited. The next tries anew."""
        intake = self._intake
        if not (intake.arrivals() or intake.wants_model):
            return self._share.withdraw()
        try:
            with hub.offline():
                self._weight_bytes = self._weight_bytes or self._weigh(self.settings)
                if self._share.ask(self._weight_bytes, intake.since):
                    self.is_loading = True
                    self._awake.hold()
                    if self.loads:  # A first load may have to quantize, which is no hang.
                        self._watch.step()
                    self._load()
            return None
        except Exception as error:
            self.load_failure = str(_explain(error, loading=True))
        finally:
            self.is_loading = False
        log.error("a model did not load", model=self.settings.model, reason=self.load_failure)
        if not self.loads:
            self._weight_bytes = 0
        if self._share.held:
            self._unload()
        return intake.report_load(f"the model did not load: {self.load_failure}")

    def _step(self) -> bool:
        """Run a step, if there is work and the memory for it."""
        scheduler, plan, turn = self._scheduler, self._plan, self._turn
        if scheduler is None or plan is None:
            return False
        self._intake.report_load()
        before = plan.cache_bytes
        may_run = make_room(self._share, plan, self._intake, scheduler)
        if plan.cache_bytes < before:
            scheduler.check_memory(self._current_settings())
        self._watch.rest()
        if not (may_run and turn.take(lambda: self._stopping)):
            return False
        self._awake.hold()
        self._watch.step()
        is_last = turn.is_ending()
        scheduler.step(self._current_settings(), run_ahead=not is_last)
        turn.stepped()
        if is_last:
            turn.release()
        self._last_work = monotonic()
        return True

    def _unload(self) -> None:
        self._scheduler = self._plan = None
        gc.collect()
        memory.return_to_system()
        self._telemetry.memory(memory.in_use(), 0)
        self.status = "unloaded" if self.status == "ready" else self.status
        self._share.leave()
        self._intake.changed.set()  # Requests may be waiting for it to load again.

    def _tidy(self) -> None:
        """What an idle engine does, a few times a second."""
        settings, now = self._current_settings(), monotonic()
        if now - self._last_save > _SAVE_SECONDS:
            self._save()
        if self._scheduler is None:
            return self._telemetry.memory(memory.in_use(), 0)
        if self._intake.busy:  # It waits for memory.
            return None
        idle, patience = now - self._last_work, settings.idle_unload_seconds
        if self._share.must_leave():
            self._scheduler.close(settings)
            self._unload()
            log.info("unloaded a model to make room for another", model=self.info.id)
        elif patience and idle >= patience and not self._intake.has_new:
            if not self._scheduler.save(inf, self._intake.changed.is_set):
                return None
            self._unload()
            log.info("unloaded an idle model; its next request loads it again", model=self.info.id)
        else:
            self._scheduler.save(idle, self._intake.changed.is_set)
            self._scheduler.check_memory(settings)
            if idle >= _TRIM_AFTER_SECONDS and self._last_trim < self._last_work:
                self._last_trim = now
                memory.return_to_system()
        return None

    def _current_settings(self) -> Settings:
        settings = self.settings
        if settings is not self._applied and self.loads:
            self._applied = settings
            self.controller.configure(settings)
        return settings

    def _save(self) -> None:
        if self.loads and self._last_work > self._last_save:
            self._last_save = monotonic()
            try:
                self.controller.save()
            except Exception:
                log.exception("what the controller has learned could not be saved")


def _explain(error: BaseException, loading: bool) -> MtplxError:
    if isinstance(error, MtplxError):
        return error
    if not (cause := out_of_memory_advice(error)):
        log.exception("the engine failed")
        cause = f"{type(error).__name__}: {error}"
    return ModelError(f"the model could not be run: {cause}") if loading else MtplxError(cause)
