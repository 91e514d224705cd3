"""The snapshot of the daemon that the dashboard and `/metrics` show."""

import time

from mtplxd import __version__
from mtplxd.api.daemon.models import ServedModel
from mtplxd.api.daemon.state import Daemon
from mtplxd.schema.stats import DepthCost, ModelStats, ModelStatus, Stats


def snapshot(daemon: Daemon, model: ServedModel) -> Stats:
    """One model's stats, with a summary of every model's."""
    now, default = time.time(), daemon.models.default
    shared = Stats(
        version=__version__,
        status=daemon.status(model),
        time=now,
        uptime_seconds=now - daemon.started,
        draft_top_p=daemon.settings.draft_top_p,
        refusals=list(daemon.refusals),
    )
    every = {each: _fill(each, shared.model_copy()) for each in (*daemon.models, model)}
    stats = every[model]
    stats.memory.mlx_bytes = every[default].memory.mlx_bytes
    stats.models = [_summary(each, own, default=each is default) for each, own in every.items()]
    return stats


def _fill(model: ServedModel, stats: Stats) -> Stats:
    stats.about = model.id
    if model.chat:
        controller = model.engine.controller
        stats.model = model.engine.info
        stats.draft_control = control = model.draft_control()
        stats.policy = "expected_value" if controller.adaptive else "none"
        stats.depth = controller.depth
        if control.value is not None:
            stats.policy, stats.depth = "fixed", control.value
        stats.costs = [
            DepthCost(
                depth=estimate.depth,
                round_seconds=estimate.seconds,
                measured=estimate.measured,
                expected_tokens_per_second=estimate.tokens_per_second,
                acceptance=estimate.acceptance,
                break_even=estimate.break_even,
                pays=estimate.pays,
            )
            for estimate in controller.estimates()
        ]
    return model.telemetry.fill(stats)


def _summary(model: ServedModel, stats: Stats, *, default: bool) -> ModelStats:
    engine, info = model.engine, stats.model
    status: ModelStatus = "failed" if engine.lifecycle.failure else "unloaded"
    if engine.is_loading:
        status = "loading"
    elif engine.status == "ready":
        status = "ready"
    elif engine.lacks_memory():
        status = "waiting"
    return ModelStats(
        id=model.id,
        default=default,
        status=status,
        failure=engine.lifecycle.failure,
        loads=engine.lifecycle.loads,
        head=info.head if info else None,
        weight_bytes=info.weight_bytes if info and engine.status == "ready" else 0,
        prefix_cache_bytes=stats.memory.prefix_cache_bytes,
        active_requests=stats.active_requests,
        queued_requests=stats.queued_requests,
        depth=stats.depth,
        speed=stats.speed,
        totals=stats.totals,
    )
