"""A row for each depth: how its drafts fare against break-even, and what it costs."""

import textwrap
from itertools import groupby

from mtplx_tui import text
from mtplx_tui.panels.base import Panel
from mtplx_tui.panels.tiles import depth_name, speedup
from mtplx_tui.text import Cell, Column, Line, Role, Span, Table
from mtplx_tui.view import break_even
from mtplxd.schema.stats import DepthAcceptance, DepthCost

_ACCEPTANCE = (
    Column("", 4, "left"),
    Column("", 0, "left"),
    Column(" accepted", 12, "left"),
    Column("┃break-even", 11, needs=44),
    Column("position", 8, needs=68),
    Column("samples", 7, needs=58),
)
_UNTRIED: Line = [(" untried", "muted")]
_NO_VERDICT: Span = ("", "accent")
_VERDICTS: dict[bool | None, Span] = {
    True: ("▲ pays", "good"),
    False: ("▼ loses", "bad"),
    None: ("too few", "muted"),
}
_COSTS = (
    Column("", 5, "left"),
    Column("round", 9),
    Column("cost", 5, needs=52),
    Column("", 0, "left", needs=40),
    Column("t/s", 5),
    Column("vs plain", 8),
)


class AcceptancePanel(Panel):
    """Each depth's share of accepted drafts, against its break-even."""

    TITLE = "Acceptance by depth"

    def lines(self, width: int, height: int) -> list[Line]:
        stats = self.view.stats
        if failure := next((m.failure for m in stats.models if m.id == stats.about), None):
            return [[(line, "bad")] for line in textwrap.wrap(failure, max(1, width))]
        table = Table(_ACCEPTANCE, width)
        rows = stats.acceptance.total if self.view.show_totals else stats.acceptance.recent
        lines = [table.heading(), *(self._row(table, row) for row in rows)]
        if not rows:
            advice = "No drafter is loaded. `mtplxd inspect MODEL` says why, and what to do."
            lines.append([(advice if stats.model else "The model has not loaded yet.", "plain")])
        return [*lines, self._ngram_row(table)]

    def caption(self) -> str:
        stats = self.view.stats
        if stats.head_probably_mismatched:
            return "! The drafter is probably mismatched: run `mtplxd inspect`"
        if self.view.show_totals:
            return "totals since the start"
        window = f"expected now · positions of the last {stats.acceptance.window_rounds} rounds"
        return window if self.view.max_depth else ""

    def _row(self, table: Table, row: DepthAcceptance) -> Line:
        stats = self.view.stats
        label = _label(row.depth, stats.depth)
        needed = break_even(stats, row.depth)
        about = "≈" if needed is not None and stats.costs[row.depth].pays is None else ""
        threshold = about + text.percent(needed)
        if row.acceptance is None:
            return table.row(label, _bar(None, needed, table.spare, "faint"), _UNTRIED, threshold)
        share, verdict = row.acceptance, _NO_VERDICT
        # Only the controller's own estimate is judged, so that no two panels can disagree.
        if not self.view.show_totals and needed is not None:
            cost = stats.costs[row.depth]
            share = share if cost.acceptance is None else cost.acceptance
            verdict = _VERDICTS[cost.pays]
        bar = _bar(share, needed, table.spare, verdict[1])
        accepted: Line = [(f"{share:4.0%} ", "strong"), verdict]
        position, samples = text.percent(row.position_acceptance), text.count(row.drafted)
        return table.row(label, bar, accepted, threshold, position, (samples, "muted"))

    def _ngram_row(self, table: Table) -> Line:
        ngrams = self.view.stats.totals.context_drafts
        share = ngrams.accepted / max(1, ngrams.drafted)
        cells: list[Cell] = [("copy", "ngram"), text.meter(share, table.spare, "ngram")]
        if not ngrams.drafted:
            return table.row(*cells, _UNTRIED)
        cells += [[(f"{share:4.0%} ", "strong"), ("context", "ngram")], ("(in total)", "muted")]
        return table.row(*cells, "", (text.count(ngrams.drafted), "muted"))


class CostsPanel(Panel):
    """The time of a round at each depth, and the speed that the controller expects."""

    TITLE = "Cost and expected speed"
    CAPTION = "▶ in use  ≈ too few timings"

    def lines(self, width: int, height: int) -> list[Line]:
        stats = self.view.stats
        table = Table(_COSTS, width)
        fastest = max((cost.expected_tokens_per_second or 0.0 for cost in stats.costs), default=0.0)

        def cells(cost: DepthCost, plain: DepthCost) -> list[Cell]:
            seconds, speed = cost.round_seconds, cost.expected_tokens_per_second
            if not (seconds and speed and plain.round_seconds and plain.expected_tokens_per_second):
                return [("untried", "muted")]
            role: Role = "accent" if cost.depth == stats.depth else "muted"
            ratio = speed / plain.expected_tokens_per_second
            versus: Cell = (f"≈ {ratio:.2f}×", "muted") if cost.pays is None else speedup(ratio)
            return [
                ("" if cost.measured else "≈") + text.duration(seconds),
                (f"{seconds / plain.round_seconds:.2f}×", "muted"),
                text.meter(speed / fastest, table.spare, role),
                (text.rate(speed), "strong"),
                versus if cost.depth else "",
            ]

        rows = ([_label(c.depth, stats.depth), *cells(c, stats.costs[0])] for c in stats.costs)
        return [table.heading(), *(table.row(*row) for row in rows)]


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
