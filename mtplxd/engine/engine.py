"""The engine: one model's thread, and the methods that other threads may call."""

import threading
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from time import monotonic
from typing import Any, Literal, Self

import mlx.core as mx
import structlog

from mtplxd.controller.controller import DepthController
from mtplxd.engine.input_queue import InputQueue
from mtplxd.engine.kv import memory
from mtplxd.engine.pool.admission import admit
from mtplxd.engine.pool.lifecycle import LoadConfig, ModelLifecycle, Watchdog, explain
from mtplxd.engine.pool.memory_budget import MemoryBudget, Reservation
from mtplxd.engine.pool.threads import start_on_a_thread
from mtplxd.engine.pool.time_slices import DeviceQueue, TimeSlice
from mtplxd.engine.queues import max_running
from mtplxd.engine.request import (
    BlockingCollector,
    Completion,
    Listener,
    OnTokens,
    Request,
    RequestHandle,
)
from mtplxd.errors import MtplxError, UnavailableError
from mtplxd.host.power import KeepAwake
from mtplxd.schema.model import ModelInfo
from mtplxd.settings.model import Settings
from mtplxd.telemetry import Telemetry

Status = Literal["loading", "ready", "unloaded", "failed", "stopped"]

_IDLE_POLL_SECONDS = 0.25

log = structlog.get_logger()


class Engine:
    """A thread that loads one model and serves its requests.

    `info`, `tokenizer` and `controller` exist once the model has loaded. `lifecycle` has the rest.
    """

    def __init__(
        self,
        settings: Settings,
        config: LoadConfig,
        telemetry: Telemetry,
        budget: MemoryBudget,
        device: DeviceQueue,
    ) -> None:
        self.settings = self._applied = settings
        self.error: MtplxError | None = None  # why the status is `failed`
        self._config = config
        self._watchdog, self._input_queue = Watchdog(config.stuck_seconds), InputQueue(telemetry)
        self._reservation = Reservation(budget, self._input_queue.changed.set)
        self._time_slice, self._awake = TimeSlice(device), KeepAwake()
        self.lifecycle = ModelLifecycle(
            config, self._reservation, self._input_queue, self._watchdog
        )
        self._returned: threading.Event | None = None  # from the thread, once that has started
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

    def submit(self, request: Request, listener: Listener) -> RequestHandle:
        """Queue a request, or raise RequestError, BusyError or UnavailableError."""
        if self.status == "loading":
            raise UnavailableError("the model is still loading; try again shortly")
        if self.error:
            raise UnavailableError(f"the engine has failed: {self.error}")
        handle = RequestHandle(request, listener, self.info.context_length)
        self._input_queue.add(handle, max_running(self.settings) + self._config.max_queued)
        return handle

    def run(self, request: Request, on_tokens: OnTokens | None = None) -> Completion:
        """Submit a request and wait for its end. `on_tokens` runs on the engine's thread."""
        collector = BlockingCollector(on_tokens)
        handle = self.submit(request, collector)
        try:
            return collector.result()
        finally:
            handle.cancel()

    def _loop(self) -> None:
        while True:
            self._input_queue.changed.clear()
            if self._stopping:
                return self._pause()
            if self.lifecycle.scheduler is None:
                self.lifecycle.load_on_demand(self.settings)
            if not self._step():
                self._pause()
                self.lifecycle.on_idle(self._current_settings())
                self._input_queue.changed.wait(_IDLE_POLL_SECONDS)

    def _step(self) -> bool:
        """Run one step. Returns False if there is no work, or no memory for the work."""
        if (scheduler := self.lifecycle.scheduler) is None:
            return False
        self._watchdog.disarm()
        self._input_queue.report_load()
        has_work = admit(self._input_queue, scheduler, self._reservation, self.settings)
        if not (has_work and self._time_slice.acquire(lambda: self._stopping)):
            return False
        self._watchdog.arm()
        self._awake.hold()
        is_last = self._time_slice.is_ending()
        scheduler.step(self._current_settings(), overlap=not is_last)
        self._time_slice.count_step()
        if is_last:
            self._time_slice.release()
        self.lifecycle.last_work = monotonic()
        return True

    def _pause(self) -> None:
        self._time_slice.release()
        self._watchdog.disarm()
        self._awake.release()

    def _current_settings(self) -> Settings:
        settings = self.settings
        if settings is not self._applied and self.lifecycle.loads:
            self._applied = settings
            self.controller.settings = settings
        return settings

    def _main(self) -> None:
        lifecycle, budget = self.lifecycle, self._reservation.budget
        try:
            budget.total = budget.total or memory.usable(self._config.device_bytes())
            if self._started_up.is_set():
                structlog.contextvars.bind_contextvars(model=self.settings.model)
            else:
                lifecycle.load_at_start(self.settings)
                self._started_up.set()
            self._loop()
            lifecycle.save_learned()
            if lifecycle.scheduler:
                lifecycle.scheduler.close(self.settings)
        except BaseException as error:
            self.error = explain(error, loading=lifecycle.scheduler is None)
            if error is self.error and self._started_up.is_set():
                log.error("the engine failed", reason=str(error))
        finally:
            self._ended = True
            self._input_queue.close(str(self.error or "the engine is shutting down"))
            self._started_up.set()
            self._pause()
            self._watchdog.close()
            lifecycle.scheduler = lifecycle.mapped = None
            if self._retiring:
                lifecycle.unload()
            self._reservation.close()
            with suppress(RuntimeError):  # The device may be what has failed.
                mx.synchronize()
            mx.clear_cache()

    def start(self) -> None:
        self._returned = start_on_a_thread(self._main)

    def wait_ready(self) -> None:
        """Wait until the model has loaded, or raise the reason that it did not."""
        self._started_up.wait()
        if self.error:
            raise self.error

    def expect(self) -> AbstractContextManager[Future[None]]:
        """Load the model, and keep a place in the queue for a request submitted in the block."""
        if self._returned is None:
            self.start()
        return self._input_queue.expect()

    def update(self, settings: Settings) -> None:
        """Use these settings from the next step on."""
        self.settings = settings
        self._input_queue.changed.set()

    def sibling(self, settings: Settings, telemetry: Telemetry) -> "Engine":
        """An engine for another model, which shares memory and the device, and loads on demand."""
        budget, device = self._reservation.budget, self._time_slice.device
        engine = Engine(settings, self._config, telemetry, budget, device)
        engine._started_up.set()
        return engine

    def begin_stopping(self) -> None:
        self._stopping = True
        self._input_queue.changed.set()

    def stop(self, timeout: float = 10.0) -> bool:
        """Fail the unfinished requests and end the thread. Returns whether it ended in time."""
        self.begin_stopping()
        has_ended = self._returned is None or self._returned.wait(max(timeout, 0))
        self._input_queue.close("the engine is shutting down")
        if self._returned is None:
            self._reservation.close()
        return has_ended

    def retire(self, timeout: float) -> None:
        """Stop, and hand the model's memory on to the other engines."""
        self._retiring = True
        self.stop(timeout)

    def stuck(self) -> bool:
        return self._watchdog.stuck()

    def lacks_memory(self) -> bool:
        """Whether this engine waits for other models to free memory."""
        return bool(self._reservation.wanted)

    @property
    def status(self) -> Status:
        if self._ended:
            return "failed" if self.error else "stopped"
        if not self._started_up.is_set():
            return "loading"
        return "ready" if self.lifecycle.scheduler else "unloaded"

    @property
    def is_loading(self) -> bool:
        """Whether a load is under way, at the start or on demand."""
        return self.lifecycle.is_loading or self.status == "loading"

    @property
    def info(self) -> ModelInfo:
        return self.lifecycle.info

    @property
    def tokenizer(self) -> Any:
        return self.lifecycle.tokenizer

    @property
    def controller(self) -> DepthController:
        return self.lifecycle.controller
