"""Makes an engine that loads real checkpoints."""

from dataclasses import replace
from typing import Any

from mtplxd.checkpoints import hub
from mtplxd.controller.startup import make_controller
from mtplxd.engine.engine import Engine
from mtplxd.engine.pool.lifecycle import LoadConfig
from mtplxd.engine.pool.memory_budget import MemoryBudget
from mtplxd.engine.pool.time_slices import DeviceQueue
from mtplxd.loader.inspection import inspect_downloaded
from mtplxd.loader.loading import load_model
from mtplxd.models.backend import current_backend
from mtplxd.settings.model import Settings
from mtplxd.telemetry import Telemetry


def create_engine(
    settings: Settings,
    telemetry: Telemetry | None = None,
    budget: MemoryBudget | None = None,
    **changes: Any,
) -> Engine:
    """An engine that has yet to be started. `changes` replace fields of its `LoadConfig`."""
    config = LoadConfig(
        load_model, _weigh, hub.offline, make_controller, lambda: current_backend().capacity()
    )
    config, budget = replace(config, **changes), budget or MemoryBudget()
    return Engine(settings, config, telemetry or Telemetry(), budget, DeviceQueue())


def _weigh(settings: Settings) -> int:
    return inspect_downloaded(settings).weight_bytes
