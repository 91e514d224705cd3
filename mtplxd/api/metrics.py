"""The stats, as Prometheus text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mtplxd.api.daemon import DAEMON
from mtplxd.schema.stats import FinishReason, ModelStats, Stats, Totals

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Figures = Sequence[tuple[str, str, float | None]]  # name, help and value


async def metrics(request: web.Request) -> web.Response:
    daemon = request.app[DAEMON]
    text = generate_latest(_Snapshot(daemon.stats(daemon.models.default)))
    return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE})


class _Snapshot(Collector):
    def __init__(self, stats: Stats) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats
        info = GaugeMetricFamily(
            "mtplxd_info", "What is running.", labels=["version", "model", "backend"]
        )
        model, backend = (stats.model.id, stats.model.backend) if stats.model else ("", "")
        info.add_metric([stats.version, model, backend], 1)
        yield info
        for name, about, value in _gauges(stats):
            if value is not None:
                yield GaugeMetricFamily(f"mtplxd_{name}", about, value)
        for name, about, value in _counters(stats.totals):
            yield CounterMetricFamily(f"mtplxd_{name}", about, value)
        ended = {reason: stats.totals.requests.get(reason, 0) for reason in get_args(FinishReason)}
        yield _labelled("requests", "Requests that have ended.", "finish_reason", ended)
        drafted = {str(row.depth): row.drafted for row in stats.acceptance.total}
        yield _labelled("depth_drafted", "The head's drafts at each position.", "depth", drafted)
        accepted = {str(row.depth): row.accepted for row in stats.acceptance.total}
        yield _labelled("depth_accepted", "Those that were accepted.", "depth", accepted)
        yield from _by_model(stats.models)


def _by_model(models: Sequence[ModelStats]) -> Iterator[Metric]:
    """The names above are the default model's. These have a series for each model."""
    for kind, figures in (
        (GaugeMetricFamily, _model_gauges),
        (CounterMetricFamily, _model_counters),
    ):
        for same in zip(*map(figures, models), strict=True):
            family = kind(f"mtplxd_model_{same[0][0]}", same[0][1], labels=["model"])
            for model, (_, _, value) in zip(models, same, strict=True):
                if value is not None:
                    family.add_metric([model.id], value)
            yield family
    about, labels = "Requests that have ended.", ["model", "finish_reason"]
    ended = CounterMetricFamily("mtplxd_model_requests", about, labels=labels)
    for model in models:
        for reason in get_args(FinishReason):
            ended.add_metric([model.id, reason], model.totals.requests.get(reason, 0))
    yield ended


def _model_gauges(model: ModelStats) -> Figures:
    return [
        ("default", "1 for the default model.", model.default),
        ("loaded", "1 while its weights are in memory.", model.status == "ready"),
        ("weight_bytes", "The size of those.", model.weight_bytes),
        ("prefix_cache_bytes", "The size of its prefix cache.", model.prefix_cache_bytes),
        *_work(model),
    ]


def _model_counters(model: ModelStats) -> Figures:
    return [("loads", "The times that it has loaded.", model.loads), *_counters(model.totals)]


def _work(stats: Stats | ModelStats) -> Figures:
    speed = stats.speed
    return [
        ("active_requests", "Requests in prefill or decoding.", stats.active_requests),
        ("queued_requests", "Requests that wait their turn.", stats.queued_requests),
        ("draft_depth", "The fixed depth, else the policy's.", stats.depth),
        ("decode_tokens_per_second", "Over the latest rounds.", speed.decode_tokens_per_second),
        ("speedup_ratio", "Decode speed over plain decoding's.", speed.speedup),
        ("prefill_tokens_per_second", "Of the latest request.", speed.prefill_tokens_per_second),
        ("first_token_seconds", "Of the latest request.", speed.time_to_first_token_seconds),
    ]


def _gauges(stats: Stats) -> Figures:
    memory = stats.memory
    return [
        ("ready", "1 while requests are served.", stats.status in ("ready", "unloaded")),
        *_work(stats),
        ("head_probably_mismatched", "1 if it is rarely right.", stats.head_probably_mismatched),
        ("process_bytes", "The daemon's resident memory.", memory.process_bytes),
        ("mlx_bytes", "MLX's arrays: weights and caches.", memory.mlx_bytes),
        ("prefix_cache_bytes", "The size of the prefix cache.", memory.prefix_cache_bytes),
    ]


def _counters(totals: Totals) -> Figures:
    return [
        ("prompt_tokens", "Prompt tokens, cached ones included.", totals.prompt_tokens),
        ("cached_tokens", "Prompt tokens found in the prefix cache.", totals.cached_tokens),
        ("completion_tokens", "Tokens written.", totals.completion_tokens),
        ("rounds", "Rounds of decoding.", totals.rounds),
        ("decode_seconds", "Time spent in those rounds.", totals.decode_seconds),
        ("accepted_draft_tokens", "The head's accepted drafts.", totals.accepted_draft_tokens),
        ("rejected_draft_tokens", "The head's rejected drafts.", totals.rejected_draft_tokens),
        ("context_drafted", "Drafts copied from the context.", totals.context_drafts.drafted),
        ("context_accepted", "Those that were accepted.", totals.context_drafts.accepted),
    ]


def _labelled(name: str, about: str, label: str, values: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(f"mtplxd_{name}", about, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
