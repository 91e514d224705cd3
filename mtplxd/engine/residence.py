"""A model's stay in memory: loading it, looking after it while it is idle, and unloading it."""

import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf
from time import monotonic, perf_counter
from typing import Any

import structlog

from mtplxd.controller import DepthController
from mtplxd.engine import memory
from mtplxd.engine.budget import Share
from mtplxd.engine.context import ReplyIndex
from mtplxd.engine.intake import Intake
from mtplxd.engine.scheduler import Scheduler
from mtplxd.engine.warmup import warm_up
from mtplxd.engine.watch import StepWatch
from mtplxd.errors import ModelError, MtplxError, out_of_memory_advice
from mtplxd.models import hub
from mtplxd.models.protocols import LoadedModel
from mtplxd.schema.model import ModelInfo
from mtplxd.settings import Settings
from mtplxd.telemetry import Telemetry

_TRIM_AFTER_SECONDS = 1.0
_SAVE_SECONDS = 60.0

log = structlog.get_logger()


@dataclass(frozen=True)
class Recipe:
    """How to load a model. Engines that are siblings have the same."""

    load: Callable[[Settings], LoadedModel]
    weigh: Callable[[Settings], int]
    make_controller: Callable[[ModelInfo, Settings], DepthController]
    cache_bytes: int | None
    remembered_tokens: int


class Residence:
    """Only the engine's thread calls this. The attributes below exist after the first load."""

    info: ModelInfo
    tokenizer: Any
    eos_tokens: frozenset[int]
    generation_config: Mapping[str, Any]
    controller: DepthController
    most_tokens: int  # that there is memory for in one text

    def __init__(
        self, recipe: Recipe, share: Share, intake: Intake, watch: StepWatch, telemetry: Telemetry
    ) -> None:
        self.scheduler: Scheduler | None = None  # while it is loaded
        self.loads = 0
        self.is_loading = False
        self.failure: str | None = None  # of the latest load on demand
        self.last_work = self._last_save = self._last_trim = monotonic()
        self._recipe, self._share, self._intake = recipe, share, intake
        self._watch, self._telemetry = watch, telemetry
        self._replies = ReplyIndex(recipe.remembered_tokens)
        self._weight_bytes = 0

    def load_at_start(self, settings: Settings) -> None:
        # It may have to be downloaded, so its size is not known.
        self._share.ask(self._share.budget.total, perf_counter())
        self._load(settings)

    def load_on_demand(self, settings: Settings) -> None:
        """A model that will not load fails the requests that waited. The next tries anew."""
        intake = self._intake
        if not (intake.arrivals() or intake.wants_model):
            return self._share.withdraw()
        try:
            with hub.offline():
                self._weight_bytes = self._weight_bytes or self._recipe.weigh(settings)
                if self._share.ask(self._weight_bytes, intake.since):
                    self.is_loading = True
                    if self.loads:  # A first load may have to quantize, which is no hang.
                        self._watch.step()
                    self._load(settings)
                    log.info("loaded a model on demand", model=self.info.id)
            return None
        except Exception as error:
            self.failure = str(explain(error, loading=True))
        finally:
            self.is_loading = False
        log.error("a model did not load", model=settings.model, reason=self.failure)
        if not self.loads:
            self._weight_bytes = 0
        if self._share.held:
            self.unload()
        return intake.report_load(f"the model did not load: {self.failure}")

    def tidy(self, settings: Settings) -> None:
        """What an engine does that has no step to run, a few times a second."""
        now, is_woken = monotonic(), self._intake.changed.is_set
        idle, patience = now - self.last_work, settings.idle_unload_seconds
        if now - self._last_save > _SAVE_SECONDS:
            self.save_learned()
        if self.scheduler is None:
            self._telemetry.memory(memory.in_use(), 0)
        elif self._intake.busy:
            pass  # Its replies wait for memory.
        elif self._share.must_leave():
            self.scheduler.close(settings)
            self.unload()
            log.info("unloaded a model to make room for another", model=self.info.id)
        elif patience and idle >= patience and not self._intake.has_new:
            if self.scheduler.save(inf, is_woken):
                self.unload()
                log.info("unloaded an idle model until its next request", model=self.info.id)
        else:
            self.scheduler.save(idle, is_woken)
            self.scheduler.check_memory(settings)
            if idle >= _TRIM_AFTER_SECONDS and self._last_trim < self.last_work:
                self._last_trim = now
                memory.return_to_system()

    def unload(self) -> None:
        self.scheduler = None
        gc.collect()
        memory.return_to_system()
        self._telemetry.memory(memory.in_use(), 0)
        self._share.leave()
        self._intake.changed.set()  # Requests may be waiting for it to load again.

    def save_learned(self) -> None:
        if self.loads and self.last_work > self._last_save:
            self._last_save = monotonic()
            try:
                self.controller.save()
            except Exception:
                log.exception("what the controller has learned could not be saved")

    def _load(self, settings: Settings) -> None:
        recipe, before = self._recipe, memory.in_use()
        model = self._load_again(settings) if self.loads else recipe.load(settings)
        if not self.loads:
            self.info, self.tokenizer = model.info, model.tokenizer
            self.eos_tokens, self.generation_config = model.eos_tokens, model.generation_config
            self.controller = recipe.make_controller(model.info, settings)
        elif model.info != self.info:
            raise ModelError("the model's files changed while it was unloaded; restart the daemon")
        model.backend.limit_memory()
        self._watch.expect(compiles_kernels=model.backend.compiles_kernels)
        warm_up(model)
        grown = memory.in_use() - before
        plan = memory.plan_memory(model, self._share.budget.total, grown, recipe.cache_bytes)
        scheduler = Scheduler(
            model, plan, self.controller, self._intake, self._telemetry, self._replies
        )
        scheduler.use_disk(model, settings)
        scheduler.check_memory(settings)
        self._weight_bytes, self.most_tokens = plan.weight_bytes, plan.most_tokens
        self.loads += 1
        self.scheduler, self.failure, self.last_work = scheduler, None, monotonic()

    def _load_again(self, settings: Settings) -> LoadedModel:
        """With the same head: one downloaded since would not fit what the controller learned."""
        load, head = self._recipe.load, self.info.head
        if head:  # Some heads can only be found, and not named.
            if (model := load(settings)).info.head == head:
                return model
            del model
            gc.collect()
        return load(settings.model_copy(update={"head": head or "none"}))


def explain(error: BaseException, loading: bool) -> MtplxError:
    if isinstance(error, MtplxError):
        return error
    if not (cause := out_of_memory_advice(error)):
        log.exception("the engine failed")
        cause = f"{type(error).__name__}: {error}"
    return ModelError(f"the model could not be run: {cause}") if loading else MtplxError(cause)
