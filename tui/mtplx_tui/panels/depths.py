"""A row for each depth: how its drafts fare against break-even, and what it costs."""

from itertools import groupby

from mtplx_tui import text
from mtplx_tui.panels.base import Panel
from mtplx_tui.panels.tiles import depth_name, speedup
from mtplx_tui.text import Column, Line, Role, Span, Table
from mtplx_tui.view import break_even
from mtplxd.schema.stats import DepthAcceptance

_ACCEPTANCE = (
    Column("", 4, "left"),
    Column("", 0, "left"),
    Column(" accepted", 12, "left"),
    Column("┃break-even", 11, needs=44),
    Column("position", 8, needs=68),
    Column("samples", 7, needs=58),
)
_UNTRIED: Line = [(" untried", "muted")]
_COSTS = (
    Column("", 5, "left"),
    Column("round", 9),
    Column("cost", 5, needs=52),
    Column("", 0, "left", needs=40),
    Column("t/s", 5),
    Column("vs plain", 8),
)


class AcceptancePanel(Panel):
    TITLE = "Acceptance by depth"

    def lines(self, width: int, height: int) -> list[Line]:
        stats = self.view.stats
        table = Table(_ACCEPTANCE, width)
        rows = stats.acceptance.total if self.view.show_totals else stats.acceptance.recent
        lines = [table.heading(), *(self._row(table, row) for row in rows)]
        if not rows:
            advice = "No head is loaded. `mtplxd inspect MODEL` says why, and what to do."
            lines.append([(advice if stats.model else "The model has not loaded yet.", "plain")])
        return [*lines, self._copy_row(table)]

    def caption(self) -> str:
        stats = self.view.stats
        if stats.head_probably_mismatched:
            return "! The head is probably mismatched: run `mtplxd inspect`"
        if self.view.show_totals:
            return "totals since the start"
        return (
            f"the head's last {stats.acceptance.window_rounds} rounds"
            if self.view.max_depth
            else ""
        )

    def _row(self, table: Table, row: DepthAcceptance) -> Line:
        stats = self.view.stats
        label = _label(row.depth, stats.depth)
        needed = break_even(stats, row.depth)
        about = "≈" if needed is not None and not stats.costs[row.depth].measured else ""
        threshold: Line = [(about + text.percent(needed), "plain")]
        if row.acceptance is None:
            bar = _bar(None, needed, table.spare, "faint")
            return table.row(label, bar, _UNTRIED, threshold)
        verdict: Span = ("", "accent")
        if needed is not None:
            verdict = ("▲ pays", "good") if row.acceptance >= needed else ("▼ loses", "bad")
        return table.row(
            label,
            _bar(row.acceptance, needed, table.spare, verdict[1]),
            [(f"{row.acceptance:4.0%} ", "strong"), verdict],
            threshold,
            [(text.percent(row.position_acceptance), "plain")],
            [(text.count(row.drafted), "muted")],
        )

    def _copy_row(self, table: Table) -> Line:
        copies = self.view.stats.totals.context_drafts
        label: Line = [("copy", "copy")]
        if not copies.drafted:
            return table.row(label, text.meter(0, table.spare, "copy"), _UNTRIED)
        share = copies.accepted / copies.drafted
        return table.row(
            label,
            text.meter(share, table.spare, "copy"),
            [(f"{share:4.0%} ", "strong"), ("context", "copy")],
            [("(in total)", "muted")],
            [],
            [(text.count(copies.drafted), "muted")],
        )


class CostsPanel(Panel):
    TITLE = "Cost and expected speed"

    def lines(self, width: int, height: int) -> list[Line]:
        stats = self.view.stats
        table = Table(_COSTS, width)
        lines = [table.heading()]
        fastest = max((cost.expected_tokens_per_second or 0.0 for cost in stats.costs), default=0.0)
        for cost in stats.costs:
            plain, label = stats.costs[0], _label(cost.depth, stats.depth)
            seconds, speed = cost.round_seconds, cost.expected_tokens_per_second
            if not (seconds and speed and plain.round_seconds and plain.expected_tokens_per_second):
                lines.append(table.row(label, [("untried", "muted")]))
                continue
            role: Role = "accent" if cost.depth == stats.depth else "muted"
            lines.append(
                table.row(
                    label,
                    [(("" if cost.measured else "≈") + text.duration(seconds), "plain")],
                    [(f"{seconds / plain.round_seconds:.2f}×", "muted")],
                    text.meter(speed / fastest, table.spare, role),
                    [(text.rate(speed), "strong")],
                    speedup(speed / plain.expected_tokens_per_second) if cost.depth else [],
                )
            )
        return lines

    def caption(self) -> str:
        return "▶ in use  ≈ not timed yet"


def _label(depth: int, chosen: int) -> Line:
    name = depth_name(depth)
    return [(f"▶ {name}", "accent")] if depth == chosen else [(f"  {name}", "plain")]


def _bar(share: float | None, needed: float | None, width: int, role: Role) -> Line:
    """The accepted share, then hollow cells for what it lacks, and the break-even mark."""
    filled = text.cells(share or 0.0, width)
    bar: Line = [("■", role)] * filled + [("·", "faint")] * (width - filled)
    if needed is not None and width:
        mark = min(text.cells(needed, width), width - 1)
        if share is not None:
            bar[filled:mark] = [("□", "bad")] * (mark - filled)
        # Past 100%, the depth loses even when every draft is accepted.
        bar[mark] = ("┃" if needed <= 1 else "»", "muted" if share is None else "strong")
    return [(glyph * len(list(run)), role) for (glyph, role), run in groupby(bar)]
