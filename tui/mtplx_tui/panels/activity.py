"""The lists of what has just happened: rounds, requests, decisions and models."""

from itertools import groupby

from mtplx_tui import text
from mtplx_tui.panels.base import Panel
from mtplx_tui.panels.tiles import depth_name, speedup
from mtplx_tui.text import Cell, Column, Line, Span, Table
from mtplxd.schema.events import RoundRecord
from mtplxd.schema.stats import (
    DepthReason,
    FinishedRequest,
    ModelStats,
    ModelStatus,
    Refusal,
    RunningRequest,
)

_REQUESTS = (
    Column("ended", 8, "left", needs=72),
    Column("state", 0, "left"),
    Column("prompt", 7),
    Column("cached", 7, needs=62),
    Column("reply", 6),
    Column("context", 7),
    Column("depth", 5, needs=48),
    Column("first", 7, needs=96),
    Column("t/s", 5),
    Column("head", 4, needs=82),
    Column("copy", 4, needs=88),
    Column("id", 14, "left", needs=114),
)
_REASONS: dict[DepthReason, str] = {
    "pays": "drafts pay",
    "too dear": "drafts too dear",
    "copy": "copying",
    "probe": "probing",
    "fixed": "depth is set",
    "drafter behind": "drafter behind",
    "nothing to draft": "no drafts",
}
_MODELS = (
    Column("", 1, "left"),
    Column("model", 0, "left"),
    Column("state", 10, "left"),
    Column("weights", 7, needs=80),
    Column("cache", 7, needs=100),
    Column("active", 6, needs=50),
    Column("queued", 6, needs=90),
    Column("served", 6, needs=110),
    Column("depth", 5, needs=120),
    Column("t/s", 5),
    Column("vs plain", 8, needs=70),
)
_STATES: dict[ModelStatus, Span] = {
    "ready": ("● loaded", "good"),
    "loading": ("◌ loading", "warn"),
    "waiting": ("◌ waiting", "warn"),
    "unloaded": ("○ unloaded", "muted"),
    "failed": ("! failed", "bad"),
}
_AXIS_WIDTH = 3
_REFUSAL_SECONDS = 30


class RoundsPanel(Panel):
    """A column for each round, newest on the right, with its drafts stacked from the bottom."""

    TITLE = "Rounds"
    CAPTION = "■ accepted  ◆ copied  × rejected  _ plain  + more"

    def lines(self, width: int, height: int) -> list[Line]:
        columns = width - _AXIS_WIDTH
        rounds = list(self.view.rounds)[-columns:] if columns > 0 else []
        if not rounds:
            return [[("No rounds yet.", "muted")]]
        lines = []
        for position in range(height, 0, -1):
            marks = groupby(_mark(round, position, position == height) for round in rounds)
            axis: Span = (f"{position:2}".ljust(width - len(rounds)), "muted")
            lines.append([axis, *((glyph * len(list(run)), role) for (glyph, role), run in marks)])
        return lines


class RequestsPanel(Panel):
    """The running requests, and then the latest finished and refused ones."""

    TITLE = "Requests"

    def lines(self, width: int, height: int) -> list[Line]:
        stats = self.view.stats
        table = Table(_REQUESTS, width)
        context = stats.model.context_length if stats.model else 0
        ended = [
            (each.time, table.row(*_finished(each, context))) for each in stats.recent_requests
        ]
        ended += [(each.time, _refused(each)) for each in stats.refusals]
        rows = [table.row(*_running(each, context)) for each in stats.running_requests[:height]]
        rows += [line for _, line in sorted(ended, key=lambda each: -each[0])]
        return [table.heading(), *rows[: height - 1]] if rows else [[("No requests yet.", "muted")]]

    def caption(self) -> str:
        stats = self.view.stats
        if not (batch := stats.batch).requests:
            return ""
        # Running requests may fill the list.
        if stats.refusals and stats.time - stats.refusals[-1].time < _REFUSAL_SECONDS:
            return f"! {stats.refusals[-1].status}: {stats.refusals[-1].reason}"
        parts = {"draft": batch.draft_rows, "prompt": batch.prefill_rows}
        kinds = "".join(f" · {rows} {kind}" for kind, rows in parts.items() if rows)
        return f"batch of {batch.requests} · {batch.rows} rows{kinds}"


class DecisionsPanel(Panel):
    """The controller's latest changes of depth."""

    TITLE = "Decisions"

    def lines(self, width: int, height: int) -> list[Line]:
        lines: list[Line] = [
            [(f"{text.clock(decision.time)} ", "muted"), (decision.reason, "plain")]
            for decision in self.view.stats.decisions[::-1][:height]
        ]
        return lines or [[("The controller has not changed the depth yet.", "muted")]]


class ModelsPanel(Panel):
    """A row for each model of a daemon that has several."""

    TITLE = "Models"
    CAPTION = "▶ is in the other panels"

    def lines(self, width: int, height: int) -> list[Line]:
        stats, table, most = self.view.stats, Table(_MODELS, width), max(1, height - 1)
        rows = [_model(model, model.id == stats.about, table.spare) for model in stats.models]
        first = max(0, self.view.place + 1 - most)
        return [table.heading(), *(table.row(*row) for row in rows[first : first + most])]


def _mark(round: RoundRecord, position: int, top: bool) -> Span:
    if position > round.depth:
        return ("_", "muted") if position == 1 else (" ", "plain")
    if position > round.accepted:
        return ("×", "bad")
    glyph = "+" if top and round.accepted > position else "◆" if round.source == "context" else "■"
    return (glyph, "ngram" if round.source == "context" else "good")


def _running(request: RunningRequest, context: int) -> list[Cell]:
    state: Span = (request.phase, "warn" if request.phase == "queued" else "accent")
    if request.phase == "prefill":
        share = request.prefilled_tokens / max(1, request.prompt_tokens)
        state = (f"prefill {text.percent(share)}", "accent")
    elif request.depth_reason:
        state = (_REASONS[request.depth_reason], "accent")
    return [
        ("▶", state[1]),
        state,
        *_counts(request.prompt_tokens, request.cached_tokens, request.completion_tokens, context),
        "" if request.depth is None else (depth_name(request.depth), "strong"),
        *[""] * 4,
        (request.id, "muted"),
    ]


def _finished(request: FinishedRequest, context: int) -> list[Cell]:
    usage, timings = request.usage, request.timings
    accepted, ngrams = usage.accepted_draft_tokens, usage.context_drafts
    drafted = accepted + usage.rejected_draft_tokens
    cached = usage.prompt_tokens_details.cached_tokens
    return [
        (text.clock(request.time), "muted"),
        (request.finish_reason, "bad" if request.finish_reason == "error" else "plain"),
        *_counts(usage.prompt_tokens, cached, usage.completion_tokens, context),
        "",
        text.duration(timings.time_to_first_token_seconds),
        (text.rate(timings.decode_tokens_per_second), "strong"),
        text.percent(accepted / drafted if drafted else None),
        (text.percent(ngrams.accepted / ngrams.drafted if ngrams.drafted else None), "ngram"),
        (request.id, "muted"),
    ]


def _refused(refusal: Refusal) -> Line:
    return [
        (f"{text.clock(refusal.time)} ", "muted"),
        (f"{refusal.status} {refusal.reason}", "bad"),
        (f" · {refusal.route}", "muted"),
    ]


def _counts(prompt: int, cached: int, reply: int, context: int) -> list[Cell]:
    full = (prompt + reply) / context if context else None
    return [
        text.count(prompt),
        (text.count(cached), "plain" if cached else "muted"),
        text.count(reply),
        (text.percent(full), "warn" if full and full > 0.8 else "plain"),
    ]


def _model(model: ModelStats, is_shown: bool, name_width: int) -> list[Cell]:
    role = " default" if model.default else ""
    name = text.model_name(model.id, name_width - len(role))
    speed, loaded, active = model.speed, model.status == "ready", model.active_requests
    return [
        ("▶" if is_shown else "", "chosen"),
        [(name, "strong" if is_shown else "plain"), (role, "muted")],
        _STATES[model.status],
        text.size(model.weight_bytes) if loaded else text.NOTHING,
        text.size(model.prefix_cache_bytes) if loaded else text.NOTHING,
        (str(active), "accent" if active else "muted"),
        (str(model.queued_requests), "warn" if model.queued_requests else "muted"),
        text.count(sum(model.totals.requests.values())),
        depth_name(model.depth) if model.loads else text.NOTHING,
        (text.rate(speed.decode_tokens_per_second), "strong" if active else "muted"),
        speedup(speed.speedup) if speed.speedup else text.NOTHING,
    ]
