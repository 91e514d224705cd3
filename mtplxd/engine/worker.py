"""The engine: one thread that owns MLX, and the methods that other threads may call."""

import gc
import threading
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any, Literal, Self

import mlx.core as mx
import structlog

from mtplxd.controller import DepthController
from mtplxd.engine import memory
from mtplxd.engine.admission import max_running
from mtplxd.engine.collect import Collector, Completion, OnTokens
from mtplxd.engine.context import REMEMBERED_TOKENS, ReplyIndex
from mtplxd.engine.intake import Intake, Ticket
from mtplxd.engine.messages import Listener, Request
from mtplxd.engine.scheduler import Scheduler
from mtplxd.engine.warmup import warm_up
from mtplxd.engine.watch import StepWatch
from mtplxd.errors import ModelError, MtplxError, UnavailableError
from mtplxd.host.awake import KeepAwake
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

    `memory_budget` bounds all caches together; by default it is what the weights leave free.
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
    ) -> None:
        self.settings = settings
        self.status: Status = "loading"
        self.error: MtplxError | None = None  # why the status is `failed`
        self._make_controller = make_controller
        self._telemetry = telemetry or Telemetry()
        self._load_model = load
        self._max_queued = max_queued
        self._memory_budget = memory_budget
        self._watch = StepWatch(stuck_seconds)
        self._intake = Intake(self._telemetry)
        self._thread = threading.Thread(target=self._live, name="mtplxd-engine", daemon=True)
        self._loaded_or_failed = threading.Event()
        self._stopping = False
        self._tokens_in_memory = 0
        # Only the engine's thread touches these.
        self._scheduler: Scheduler | None = None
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

    def start(self) -> None:
        self._thread.start()

    def wait_ready(self) -> None:
        """Wait until the model has loaded, or raise the reason that it did not."""
        self._loaded_or_failed.wait()
        if self.error:
            raise self.error

    def stop(self, timeout: float = 10.0) -> bool:
        """Fail the unfinished requests and end the thread. Says whether it ended in time."""
        self._stopping = True
        self._intake.changed.set()
        if self._thread.is_alive():
            self._thread.join(timeout)
        self._intake.close("the engine is shutting down")
        return not self._thread.is_alive()

    def stuck(self) -> bool:
        return self._watch.stuck()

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
            self._load()
            self._loaded_or_failed.set()
            self._serve()
            self._save()
            self.status = "stopped"
        except BaseException as error:
            self.error = _explain(error, loading=self._scheduler is None)
            if error is self.error and self.status != "loading":
                log.error("the engine failed", reason=str(error))
            self.status = "failed"
        finally:
            self._intake.close(str(self.error or "the engine is shutting down"))
            self._loaded_or_failed.set()
            self._awake.release()
            self._watch.close()
            self._scheduler = None
            mx.synchronize()
            mx.clear_cache()
            mx.clear_streams()  # without this, the process can abort as it exits

    def _load(self) -> None:
        settings = self.settings
        model = self._load_model(settings)
        if self.status == "loading":
            self.info, self.tokenizer = model.info, model.tokenizer
            self.eos_tokens, self.generation_config = model.eos_tokens, model.generation_config
            self.controller = self._make_controller(model.info, settings)
        elif model.info != self.info:
            raise ModelError("the model's files changed while it was unloaded; restart the daemon")
        model.backend.limit_memory()
        self._watch.expect(compiles_kernels=model.backend.compiles_kernels)
        warm_up(model)
        plan = memory.plan_memory(model, self._memory_budget)
        self._tokens_in_memory = plan.most_tokens
        self._scheduler = Scheduler(
            model, plan, self.controller, self._intake, self._telemetry, self._replies
        )
        self._scheduler.check_memory(settings)
        self._last_work = monotonic()
        self.status = "ready"

    def _serve(self) -> None:
        while True:
            self._intake.changed.clear()
            if self._stopping:
                return
            if self._intake.busy:
                self._awake.hold()
                self._work()
            else:
                self._awake.release()
                self._tidy()
                self._intake.changed.wait(_TIDY_SECONDS)

    def _work(self) -> None:
        self._watch.step()
        if self._scheduler is None:
            self._reload()
        while self._scheduler and self._intake.busy and not self._stopping:
            self._watch.step()
            self._scheduler.step(self._current_settings())
        self._watch.rest()
        self._last_work = monotonic()

    def _reload(self) -> None:
        """A model that will not load again fails the requests that waited. The next tries anew."""
        try:
            return self._load()
        except Exception as error:
            cause = str(_explain(error, loading=True))
        log.error("the model did not load again", reason=cause)
        self._unload()
        for ticket in self._intake.take():
            self._intake.end(ticket, UnavailableError(f"the model did not load again: {cause}"))
        return None

    def _unload(self) -> None:
        self._scheduler = None
        gc.collect()
        memory.return_to_system()
        self._telemetry.memory(memory.in_use(), 0)
        self.status = "unloaded"

    def _tidy(self) -> None:
        """What an idle engine does, a few times a second."""
        settings, now = self._current_settings(), monotonic()
        if now - self._last_save > _SAVE_SECONDS:
            self._save()
        if self._scheduler is None:
            return
        idle = now - self._last_work
        if settings.idle_unload_seconds and idle >= settings.idle_unload_seconds:
            self._unload()
            log.info("unloaded the idle model; the next request loads it again")
            return
        self._scheduler.check_memory(settings)
        if idle >= _TRIM_AFTER_SECONDS and self._last_trim < self._last_work:
            self._last_trim = now
            memory.return_to_system()

    def _current_settings(self) -> Settings:
        settings = self.settings
        if settings is not self._applied:
            self._applied = settings
            self.controller.configure(settings)
        return settings

    def _save(self) -> None:
        if self._last_work > self._last_save:
            self._last_save = monotonic()
            try:
                self.controller.save()
            except Exception:
                log.exception("what the controller has learned could not be saved")


def _explain(error: BaseException, loading: bool) -> MtplxError:
    if isinstance(error, MtplxError):
        return error
    log.exception("the engine failed")
    cause = f"{type(error).__name__}: {error}"
    return ModelError(f"the model could not be run: {cause}") if loading else MtplxError(cause)
