"""The `/metrics` route: the stats in Prometheus's text format."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mtplxd.api.daemon.state import DAEMON
from mtplxd.api.daemon.stats import snapshot
from mtplxd.schema.stats import FinishReason, ModelStats, Stats, Totals

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_REASONS, _ENDED = get_args(FinishReason), "Requests that have ended."

Figures = Sequence[tuple[str, str, float | None]]  # name, help and value
Gauge = GaugeMetricFamily
Counter = CounterMetricFamily


async def metrics(request: web.Request) -> web.Response:
    daemon = request.app[DAEMON]
    text = generate_latest(_Metrics(snapshot(daemon, daemon.models.default)))
    return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE})


@dataclass
class _Metrics(Collector):
    """The metrics of one snapshot. Those whose names lack `model_` are the default model's."""

    stats: Stats

    def collect(self) -> Iterator[Metric]:
        stats, models = self.stats, self.stats.models
        model, backend = (stats.model.id, stats.model.backend) if stats.model else ("", "")
        running = {(stats.version, model, backend): 1}
        yield _family(Gauge, "info", "What is running.", ["version", "model", "backend"], running)
        for kind, figures in ((Gauge, _gauges(stats)), (Counter, _counters(stats.totals))):
            yield from (kind(f"mtplxd_{n}", about, v) for n, about, v in figures if v is not None)
        ended = {(reason,): stats.totals.requests.get(reason, 0) for reason in _REASONS}
        yield _family(Counter, "requests", _ENDED, ["finish_reason"], ended)
        drafted = {(str(row.depth),): row.drafted for row in stats.acceptance.total}
        yield _family(Counter, "depth_drafted", "Drafts at each position.", ["depth"], drafted)
        accepted = {(str(row.depth),): row.accepted for row in stats.acceptance.total}
        yield _family(Counter, "depth_accepted", "Accepted drafts.", ["depth"], accepted)
        for kind, figures_of in ((Gauge, _model_gauges), (Counter, _model_counters)):
            for same in zip(*map(figures_of, models), strict=True):
                values = {(each.id,): value for each, (*_, value) in zip(models, same, strict=True)}
                yield _family(kind, f"model_{same[0][0]}", same[0][1], ["model"], values)
        by_model = {(m.id, r): m.totals.requests.get(r, 0) for m in models for r in _REASONS}
        yield _family(Counter, "model_requests", _ENDED, ["model", "finish_reason"], by_model)


def _family(
    kind: type[Gauge | Counter], name: str, about: str, labels: list[str], series: Mapping[Any, Any]
) -> Metric:
    """`series` maps the values of the labels to a figure, or to None if there is none yet."""
    family = kind(f"mtplxd_{name}", about, labels=labels)
    for label_values, value in series.items():
        if value is not None:
            family.add_metric(label_values, value)
    return family


def _model_gauges(model: ModelStats) -> Figures:
    return [
        ("default", "1 for the default model.", model.default),
        ("loaded", "1 while its weights are in memory.", model.status == "ready"),
        ("weight_bytes", "The size of its weights.", model.weight_bytes),
        ("prefix_cache_bytes", "The size of its prefix cache.", model.prefix_cache_bytes),
        *_work(model),
    ]


def _model_counters(model: ModelStats) -> Figures:
    return [("loads", "The times that it has loaded.", model.loads), *_counters(model.totals)]


def _work(stats: Stats | ModelStats) -> Figures:
    speed = stats.speed
    return [
        ("active_requests", "Requests in prefill or decoding.", stats.active_requests),
        ("queued_requests", "Requests that wait in the queue.", stats.queued_requests),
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
        ("head_probably_mismatched", "1 if drafts rarely pass.", stats.head_probably_mismatched),
        ("process_bytes", "The daemon's resident memory.", memory.process_bytes),
        ("mlx_bytes", "MLX's arrays: weights and caches.", memory.mlx_bytes),
        ("prefix_cache_bytes", "The size of the prefix cache.", memory.prefix_cache_bytes),
    ]


def _counters(totals: Totals) -> Figures:
    return [
        ("prompt_tokens", "Prompt tokens, cached ones included.", totals.prompt_tokens),
        ("cached_tokens", "Prompt tokens found in the prefix cache.", totals.cached_tokens),
        ("completion_tokens", "Output tokens.", totals.completion_tokens),
        ("rounds", "Rounds of decoding.", totals.rounds),
        ("decode_seconds", "Time spent in those rounds.", totals.decode_seconds),
        ("accepted_draft_tokens", "The drafter's accepted drafts.", totals.accepted_draft_tokens),
        ("rejected_draft_tokens", "The drafter's rejected drafts.", totals.rejected_draft_tokens),
        ("context_drafted", "N-gram drafts, from the context.", totals.context_drafts.drafted),
        ("context_accepted", "Accepted n-gram drafts.", totals.context_drafts.accepted),
    ]
