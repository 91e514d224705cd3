"""Which panels a page shows in a terminal of a given size."""

from typing import Literal, NamedTuple, get_args

from mtplx_tui.panels.activity import DecisionsPanel, ModelsPanel, RequestsPanel, RoundsPanel
from mtplx_tui.panels.base import Panel
from mtplx_tui.panels.charts import AcceptanceChart, DepthChart, SpeedChart
from mtplx_tui.panels.depths import AcceptancePanel, CostsPanel
from mtplx_tui.panels.tiles import ControllerPanel, DaemonPanel, DecodePanel, PrefillPanel

Page = Literal["Overview", "Charts", "Costs", "Log"]
PAGES: tuple[Page, ...] = get_args(Page)

TILE_WIDTH = 38
TILE_HEIGHT = 6
MOST_MODELS = 6


class Row(NamedTuple):
    """Panels side by side, each with its share of the width. `height` is the least it takes."""

    shares: dict[type[Panel], int]
    height: int
    grows: bool = False


def arrange(page: Page, width: int, height: int, max_depth: int, models: int = 1) -> list[Row]:
    """The rows of a page. Those that do not fit are reached by scrolling."""
    # Borders, a heading, and a row more than the depths: the n-gram drafts, or depth 0.
    table_height = max(1, max_depth) + 4
    listing = [Row({ModelsPanel: 1}, min(models, MOST_MODELS) + 3)] if models > 1 else []
    if page == "Overview":
        return _overview(width, height, table_height, listing, has_drafter=max_depth > 0)
    if page == "Charts" and not max_depth:
        return [Row({SpeedChart: 1}, 8, True)]
    if page == "Charts":
        return [Row({SpeedChart: 1}, 8, True), Row({DepthChart: 1, AcceptanceChart: 1}, 8, True)]
    if page == "Costs":
        return [Row({CostsPanel: 1}, table_height), Row({RoundsPanel: 1}, 5, True)]
    tiles = Row({PrefillPanel: 1, DaemonPanel: 1}, TILE_HEIGHT)
    return [
        *(listing or [tiles]),
        Row({RequestsPanel: 1}, 5, True),
        Row({DecisionsPanel: 1}, 5, True),
    ]


def _overview(
    width: int, height: int, table_height: int, listing: list[Row], *, has_drafter: bool
) -> list[Row]:
    tiles = (DecodePanel, ControllerPanel, PrefillPanel, DaemonPanel)
    across = next(n for n in (4, 2, 1) if n == 1 or width >= n * TILE_WIDTH)
    first, *others = (
        Row(dict.fromkeys(tiles[start : start + across], 1), TILE_HEIGHT)
        for start in range(0, len(tiles), across)
    )
    wide = width >= 130
    tables: dict[type[Panel], int] = (
        {AcceptancePanel: 5, CostsPanel: 3} if wide else {AcceptancePanel: 1}
    )
    logs: dict[type[Panel], int] = (
        {RequestsPanel: 5, DecisionsPanel: 4} if wide else {RequestsPanel: 1}
    )
    charts = (SpeedChart, AcceptanceChart, DepthChart)[: max(1, width // 40) if has_drafter else 1]
    # Each row with its place on the page. The first three are always there.
    rows = [(1, first), (2, Row(tables, table_height)), (6, Row(logs, 4, True))]
    for place, extra in (
        *((0, row) for row in listing),
        *((3, row) for row in others),
        (5, Row(dict.fromkeys(charts, 1), 10, True)),
        (4, Row({RoundsPanel: 1}, max(5, table_height - 2))),
    ):
        if sum(row.height for _, row in rows) + extra.height <= height:
            rows.append((place, extra))
    return [row for _, row in sorted(rows, key=lambda each: each[0])]
