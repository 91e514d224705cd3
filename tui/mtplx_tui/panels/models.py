"""Every model of a daemon that has several."""

from mtplx_tui import text
from mtplx_tui.panels.base import Panel
from mtplx_tui.panels.tiles import depth_name, speedup
from mtplx_tui.text import Column, Line, Span, Table
from mtplxd.schema.stats import ModelStats, ModelStatus

_COLUMNS = (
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


class ModelsPanel(Panel):
    TITLE = "Models"

    def lines(self, width: int, height: int) -> list[Line]:
        stats, table, room = self.view.stats, Table(_COLUMNS, width), max(1, height - 1)
        rows = [_row(model, model.id == stats.about, table.spare) for model in stats.models]
        first = max(0, self.view.place + 1 - room)
        return [table.heading(), *(table.row(*row) for row in rows[first : first + room])]

    def caption(self) -> str:
        return "▶ is in the other panels"


def _row(model: ModelStats, is_shown: bool, room: int) -> list[Line]:
    role = " default" if model.default else ""
    name = text.model_name(model.id, room - len(role))
    speed, loaded = model.speed, model.status == "ready"
    return [
        [("▶" if is_shown else "", "chosen")],
        [(name, "strong" if is_shown else "plain"), (role, "muted")],
        [_STATES[model.status]],
        [(text.size(model.weight_bytes) if loaded else text.NOTHING, "plain")],
        [(text.size(model.prefix_cache_bytes) if loaded else text.NOTHING, "plain")],
        [(str(model.active_requests), "accent" if model.active_requests else "muted")],
        [(str(model.queued_requests), "warn" if model.queued_requests else "muted")],
        [(text.count(sum(model.totals.requests.values())), "plain")],
        [(depth_name(model.depth) if model.loads else text.NOTHING, "plain")],
        [
            (
                text.rate(speed.decode_tokens_per_second),
                "strong" if model.active_requests else "muted",
            )
        ],
        speedup(speed.speedup) if speed.speedup else [(text.NOTHING, "plain")],
    ]
