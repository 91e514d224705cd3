"""The engine: one model's thread, and the methods that other threads may call."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from time import monotonic
from typing import Any, Literal, Self

import mlx.core as mx
import structlog

from mtplxd.controller import DepthController
from mtplxd.engine import memory
from mtplxd.engine.admission import max_running
from mtplxd.engine.budget import Budget, Share
from mtplxd.engine.collect import Collector, Completion, OnTokens
from mtplxd.engine.context import REMEMBERED_TOKENS
from mtplxd.engine.intake import Intake, Ticket
from mtplxd.engine.messages import Listener, Request
from mtplxd.engine.residence import Recipe, Residence, explain
from mtplxd.engine.room import make_room
from mtplxd.engine.turns import Device, Turn
from mtplxd.engine.watch import StepWatch
from mtplxd.errors import MtplxError, UnavailableError
from mtplxd.host.awake import KeepAwake
from mtplxd.models.loading import load_model
from mtplxd.models.protocols import LoadedModel
from mtplxd.schema.model import ModelInfo
from mtplxd.settings import Settings
from mtplxd.telemetry import Telemetry

Status = Literal["loading", "ready", "unloaded", "failed", "stopped"]

_TIDY_SECONDS = 0.25

log = structlog.get_logger()


class Engine:
    """Loads a model and serves requests from it. `info` and the like exist once it has loaded.

    `memory_budget` bounds all caches together; by default it is what the weights leave free of
    `budget`, which siblings share. `weigh` says what a model will take before it is loaded.
    A step or a reload that takes `stuck_seconds` counts as a hang; by default, the back end decides
    how long that is. `remembered_tokens` bounds the earlier replies that drafts are copied from.
    """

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
        self.settings = self._applied = settings
        self.error: MtplxError | None = None  # why the status is `failed`
        self._recipe = Recipe(load, weigh, make_controller, memory_budget, remembered_tokens)
        self._max_queued, self._stuck_seconds = max_queued, stuck_seconds
        telemetry = telemetry or Telemetry()
        self._watch, self._intake = StepWatch(stuck_seconds), Intake(telemetry)
        self._share = Share(budget or Budget(), self._intake.changed.set)
        self._turn, self._awake = Turn(Device()), KeepAwake()
        # Other threads may read its plain values.
        self.residence = Residence(self._recipe, self._share, self._intake, self._watch, telemetry)
        self._thread = threading.Thread(target=self._live, name="mtplxd-engine", daemon=True)
        self._started_up = threading.Event()
        self._stopping = self._retiring = self._ended = False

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

    @property
    def status(self) -> Status:
        if self._ended:
            return "failed" if self.error else "stopped"
        if not self._started_up.is_set():
            return "loading"
        return "ready" if self.residence.scheduler else "unloaded"

    @property
    def is_loading(self) -> bool:
        """At the start, or on demand."""
        return self.residence.is_loading or self.status == "loading"

    @property
    def info(self) -> ModelInfo:
        return self.residence.info

    @property
    def tokenizer(self) -> Any:
        return self.residence.tokenizer

    @property
    def eos_tokens(self) -> frozenset[int]:
        return self.residence.eos_tokens

    @property
    def generation_config(self) -> Mapping[str, Any]:
        return self.residence.generation_config

    @property
    def controller(self) -> DepthController:
        return self.residence.controller

    def sibling(self, settings: Settings, telemetry: Telemetry) -> "Engine":
        """An engine for another model, within the same budget. It loads only on demand."""
        recipe = self._recipe
        engine = Engine(
            settings,
            recipe.make_controller,
            telemetry,
            recipe.load,
            max_queued=self._max_queued,
            memory_budget=recipe.cache_bytes,
            stuck_seconds=self._stuck_seconds,
            remembered_tokens=recipe.remembered_tokens,
            budget=self._share.budget,
            weigh=recipe.weigh,
        )
        engine._turn = Turn(self._turn.device)
        engine._started_up.set()
        return engine

    def start(self) -> None:
        self._thread.start()

    def wait_ready(self) -> None:
        """Wait until the model has loaded, or raise the reason that it did not."""
        self._started_up.wait()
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
        ticket = Ticket(request, listener, self.residence.most_tokens)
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
        residence, budget = self.residence, self._share.budget
        try:
            budget.total = budget.total or memory.usable()
            if self._started_up.is_set():
                structlog.contextvars.bind_contextvars(model=self.settings.model)
            else:
                residence.load_at_start(self.settings)
                self._started_up.set()
            self._serve()
            residence.save_learned()
            if residence.scheduler:
                residence.scheduler.close(self.settings)
        except BaseException as error:
            self.error = explain(error, loading=residence.scheduler is None)
            if error is self.error and self._started_up.is_set():
                log.error("the engine failed", reason=str(error))
        finally:
            self._ended = True
            self._intake.close(str(self.error or "the engine is shutting down"))
            self._started_up.set()
            self._rest()
            self._watch.close()
            residence.scheduler = None
            if self._retiring:
                residence.unload()
            self._share.close()
            mx.synchronize()
            mx.clear_cache()
            mx.clear_streams()  # without this, the process can abort as it exits

    def _serve(self) -> None:
        while True:
            self._intake.changed.clear()
            if self._stopping:
                return self._rest()
            if self.residence.scheduler is None:
                self.residence.load_on_demand(self.settings)
            if not self._step():
                self._rest()
                self.residence.tidy(self._current_settings())
                self._intake.changed.wait(_TIDY_SECONDS)

    def _step(self) -> bool:
        """Run a step, if there is work, and the memory for it."""
        if (scheduler := self.residence.scheduler) is None:
            return False
        self._watch.rest()
        self._intake.report_load()
        may_run = make_room(self._share, self._intake, scheduler, self.settings)
        if not (may_run and self._turn.take(lambda: self._stopping)):
            return False
        self._awake.hold()
        self._watch.step()
        is_last = self._turn.is_ending()
        scheduler.step(self._current_settings(), run_ahead=not is_last)
        self._turn.stepped()
        if is_last:
            self._turn.release()
        self.residence.last_work = monotonic()
        return True

    def _rest(self) -> None:
        self._turn.release()
        self._watch.rest()
        self._awake.release()

    def _current_settings(self) -> Settings:
        settings = self.settings
        if settings is not self._applied and self.residence.loads:
            self._applied = settings
            self.controller.configure(settings)
        return settings
