"""One model of the daemon: its engine, its chat template, and what it reports."""

import asyncio

from mtplxd.chat import Chat
from mtplxd.engine.engine import Engine
from mtplxd.schema.controls import DraftControl
from mtplxd.schema.stats import DepthCost, ModelStats, ModelStatus, Stats, Status
from mtplxd.telemetry import Telemetry


class ServedModel:
    """It belongs to the event loop."""

    def __init__(self, name: str, engine: Engine, telemetry: Telemetry) -> None:
        self.engine = engine
        self.telemetry = telemetry
        self.chat: Chat | None = None  # set once the model has loaded, and kept while it is not
        self.users = 0  # the requests that have chosen it
        self._name = name
        self._opening = asyncio.Lock()

    @property
    def id(self) -> str:
        return self.engine.info.id if self.chat else self._name

    @property
    def status(self) -> Status:
        engine = self.engine
        if engine.status != "failed" and engine.stuck():
            return "stuck"
        is_opening = engine.is_loading or self._opening.locked() or engine.status == "ready"
        return "loading" if is_opening and not self.chat else engine.status

    async def open(self) -> Chat:
        """Only once the engine has loaded."""
        engine = self.engine
        async with self._opening:
            self.chat = self.chat or await asyncio.to_thread(
                Chat, engine.tokenizer, engine.info, engine.eos_tokens, engine.generation_config
            )
        return self.chat

    def draft_control(self) -> DraftControl:
        """Only once the model has loaded."""
        depths, controller = self.engine.info.depths, self.engine.controller
        fixed = self.engine.settings.draft_block_size
        # With no head the depth is not clamped, as it still bounds drafts from the context.
        if fixed and depths.maximum:
            fixed = min(fixed, depths.maximum)
        return DraftControl(
            minimum=depths.minimum,
            maximum=depths.maximum,
            default=controller.start_depth,
            value=fixed,
            source=controller.source,
            value_labels=[f"D{d}" for d in range(max(1, depths.minimum), depths.maximum + 1)],
        )

    def fill(self, stats: Stats) -> Stats:
        """Add this model's part to `stats`, which describes the daemon."""
        stats.about = self.id
        if self.chat:
            controller = self.engine.controller
            stats.model = self.engine.info
            stats.draft_control = control = self.draft_control()
            stats.policy = "expected_value" if controller.adaptive else "none"
            stats.depth = controller.depth if controller.adaptive else controller.start_depth
            if control.value is not None:
                stats.policy, stats.depth = "fixed", control.value
            stats.costs = [
                DepthCost(
                    depth=estimate.depth,
                    round_seconds=estimate.seconds,
                    measured=estimate.measured,
                    expected_tokens_per_second=estimate.tokens_per_second,
                    break_even=estimate.break_even,
                )
                for estimate in controller.estimates()
            ]
        return self.telemetry.fill(stats)

    def summary(self, stats: Stats, *, default: bool) -> ModelStats:
        """The gist of what `fill` gave."""
        engine, info = self.engine, stats.model
        return ModelStats(
            id=self.id,
            default=default,
            status=self._activity(),
            failure=engine.load_failure,
            loads=engine.loads,
            head=info.head if info else None,
            weight_bytes=info.weight_bytes if info and engine.status == "ready" else 0,
            prefix_cache_bytes=stats.memory.prefix_cache_bytes,
            active_requests=stats.active_requests,
            queued_requests=stats.queued_requests,
            depth=stats.depth,
            speed=stats.speed,
            totals=stats.totals,
        )

    def _activity(self) -> ModelStatus:
        engine = self.engine
        if engine.is_loading:
            return "loading"
        if engine.status == "ready":
            return "ready"
        if engine.lacks_memory():
            return "waiting"
        return "failed" if engine.load_failure else "unloaded"
