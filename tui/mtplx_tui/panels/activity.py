"""What has just happened: rounds, requests and the controller's decisions."""

from itertools import groupby

from mtplx_tui import text
from mtplx_tui.panels.base import Panel
from mtplx_tui.panels.tiles import depth_name
from mtplx_tui.text import Column, Line, Role, Span, Table
from mtplxd.schema.events import RoundRecord
from mtplxd.schema.stats import DepthReason, FinishedRequest, RunningRequest

_REQUESTS = (
    Column("ended", 8, "left", needs=64),
    Column("state", 0, "left"),
    Column("prompt", 7),
    Column("cached", 7, needs=54),
    Column("reply", 6),
    Column("depth", 5, needs=40),
    Column("first", 7, needs=88),
    Column("t/s", 5),
    Column("head", 4, needs=74),
    Column("copy", 4, needs=80),
    Column("id", 14, "left", needs=106),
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
_AXIS_WIDTH = 3


class RoundsPanel(Panel):
    """A column for each round, newest on the right, with its drafts stacked from the bottom."""

    TITLE = "Rounds"

    def lines(self, width: int, height: int) -> list[Line]:
        room = width - _AXIS_WIDTH
        rounds = list(self.view.rounds)[-room:] if room > 0 else []
        if not rounds:
            return [[("No rounds yet.", "muted")]]
        lines = []
        for position in range(height, 0, -1):
            marks = groupby(_mark(round, position, position == height) for round in rounds)
            axis: Span = (f"{position:2}".ljust(width - len(rounds)), "muted")
            lines.append([axis, *((glyph * len(list(run)), role) for (glyph, role), run in marks)])
        return lines

    def caption(self) -> str:
        return "■ accepted  ◆ copied  × rejected  _ plain  + more"


class RequestsPanel(Panel):
    TITLE = "Requests"

    def lines(self, width: int, height: int) -> list[Line]:
        stats = self.view.stats
        table = Table(_REQUESTS, width)
        room = height - 1
        rows = [_running(request) for request in stats.running_requests[:room]]
        rows += [_finished(request) for request in stats.recent_requests[::-1][: room - len(rows)]]
        if not rows:
            return [[("No requests yet.", "muted")]]
        return [table.heading(), *(table.row(*([cell] for cell in row)) for row in rows)]

    def caption(self) -> str:
        batch = self.view.stats.batch
        if not batch.requests:
            return ""
        parts = {"draft": batch.draft_rows, "prompt": batch.prefill_rows}
        kinds = "".join(f" · {rows} {kind}" for kind, rows in parts.items() if rows)
        return f"batch of {batch.requests} · {batch.rows} rows{kinds}"


class DecisionsPanel(Panel):
    TITLE = "Decisions"

    def lines(self, width: int, height: int) -> list[Line]:
        lines: list[Line] = [
            [(f"{text.clock(decision.time)} ", "muted"), (decision.reason, "plain")]
            for decision in self.view.stats.decisions[::-1][:height]
        ]
        return lines or [[("The controller has not changed the depth yet.", "muted")]]


def _mark(round: RoundRecord, position: int, top: bool) -> Span:
    if position > round.depth:
        return ("_", "muted") if position == 1 else (" ", "plain")
    if position > round.accepted:
        return ("×", "bad")
    glyph = "+" if top and round.accepted > position else "◆" if round.source == "context" else "■"
    return (glyph, "copy" if round.source == "context" else "good")


def _running(request: RunningRequest) -> list[Span]:
    state: Span = (request.phase, "warn" if request.phase == "queued" else "accent")
    if request.phase == "prefill":
        share = request.prefilled_tokens / max(1, request.prompt_tokens)
        state = (f"read {text.percent(share)}", "accent")
    elif request.depth_reason:
        state = (_REASONS[request.depth_reason], "accent")
    blank: Span = ("", "plain")
    return [
        ("▶", state[1]),
        state,
        (text.count(request.prompt_tokens), "plain"),
        _cached(request.cached_tokens),
        (text.count(request.completion_tokens), "plain"),
        blank if request.depth is None else (depth_name(request.depth), "strong"),
        *[blank] * 4,
        (request.id, "muted"),
    ]


def _finished(request: FinishedRequest) -> list[Span]:
    usage, timings = request.usage, request.timings
    accepted, copies = usage.accepted_draft_tokens, usage.context_drafts
    drafted = accepted + usage.rejected_draft_tokens
    role: Role = "bad" if request.finish_reason == "error" else "plain"
    return [
        (text.clock(request.time), "muted"),
        (request.finish_reason, role),
        (text.count(usage.prompt_tokens), "plain"),
        _cached(usage.prompt_tokens_details.cached_tokens),
        (text.count(usage.completion_tokens), "plain"),
        ("", "plain"),
        (text.duration(timings.time_to_first_token_seconds), "plain"),
        (text.rate(timings.decode_tokens_per_second), "strong"),
        (text.percent(accepted / drafted if drafted else None), "plain"),
        (text.percent(copies.accepted / copies.drafted if copies.drafted else None), "copy"),
        (request.id, "muted"),
    ]


def _cached(tokens: int) -> Span:
    return (text.count(tokens), "plain" if tokens else "muted")
