"""Lines of styled text, tables and figures. No text is ever parsed as markup."""

import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.filesize import decimal

from mtplxd.errors import printable

Role = Literal[
    "plain", "strong", "muted", "faint", "good", "bad", "warn", "accent", "ngram", "chosen"
]
Span = tuple[str, Role]
Line = list[Span]
Cell = Line | Span | str  # Bare text is plain.

NOTHING = "–"
COLUMN_GAP = 2


class Column(NamedTuple):
    """A table's column. Width 0 takes what is left. Hidden in a table narrower than `needs`."""

    title: str
    width: int
    align: Literal["left", "right"] = "right"
    needs: int = 0


class Table:
    """Lays cells out in columns of fixed widths, one line at a time."""

    def __init__(self, columns: Sequence[Column], width: int) -> None:
        self._columns = columns
        self._width = width
        shown = [column.width for column in columns if width >= column.needs]
        self.spare = max(0, width - sum(shown) - COLUMN_GAP * (len(shown) - 1))

    def heading(self) -> Line:
        return self.row(*((column.title, "muted") for column in self._columns))

    def row(self, *cells: Cell) -> Line:
        """Cells that are left off the end are empty."""
        line: Line = []
        for column, cell in zip(self._columns, map(_as_line, cells), strict=False):
            if self._width >= column.needs:
                width = column.width or self.spare
                sides = (cell, []) if column.align == "left" else ([], cell)
                line += [*spread(*sides, width), (" " * COLUMN_GAP, "plain")]
        return line[:-1]


def _as_line(cell: Cell) -> Line:
    if isinstance(cell, str):
        return [(cell, "plain")]
    return cell if isinstance(cell, list) else [cell]


def length(line: Line) -> int:
    return sum(cell_len(text) for text, _ in line)


def clip(line: Line, width: int) -> Line:
    """The line with control characters spelt out, ended with an ellipsis if it does not fit."""
    line = [(text if text.isprintable() else printable(text), role) for text, role in line]
    if length(line) <= width:
        return line
    kept: Line = []
    for text, role in line:
        if cell_len(text) >= width:
            return [*kept, (set_cell_size(text, width - 1) + "…", role)] if width > 0 else kept
        kept.append((text, role))
        width -= cell_len(text)
    return kept


def spread(left: Line, right: Line, width: int) -> Line:
    """One part at each end of exactly `width` cells. The left gives way first."""
    right = clip(right, width)
    left = clip(left, width - length(right) - bool(right))
    return [*left, (" " * (width - length(left) - length(right)), "plain"), *right]


def tabs(names: Sequence[str], chosen: str) -> Line:
    return [(f"[{name}]", "chosen") if name == chosen else (f" {name} ", "muted") for name in names]


def meter(share: float, width: int, role: Role) -> Line:
    filled = cells(share, width)
    return [("■" * filled, role), ("·" * (width - filled), "faint")]


def sparkline(values: Sequence[float]) -> str:
    top = max(values, default=0.0) or 1.0
    return "".join("▁▂▃▄▅▆▇█"[cells(value / top, 7)] for value in values)


def cells(share: float, width: int) -> int:
    return round(min(1.0, max(0.0, share)) * width)


def model_name(name: str, width: int) -> str:
    """The name, without its publisher or parent folders if the whole does not fit."""
    return name if cell_len(name) <= width else name.rstrip("/").rpartition("/")[2]


def percent(share: float | None) -> str:
    return NOTHING if share is None else f"{share:.0%}"


def rate(tokens_per_second: float | None) -> str:
    if not tokens_per_second:
        return NOTHING
    return f"{tokens_per_second:,.0f}" if tokens_per_second >= 99.95 else f"{tokens_per_second:.1f}"


def count(number: int) -> str:
    return f"{number:,}" if number < 10**6 else f"{number / 1e6:.1f}M"


def duration(seconds: float | None) -> str:
    if not seconds:
        return NOTHING
    if seconds >= 0.9995:
        return f"{seconds:.1f} s"
    return f"{seconds * 1000:.{1 if seconds < 0.1 else 0}f} ms"


def elapsed(seconds: float) -> str:
    for size, unit in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(0.0, seconds):.0f} s"


def size(byte_count: int) -> str:
    return decimal(byte_count, precision=1 if byte_count >= 1e9 else 0)


def clock(epoch_seconds: float) -> str:
    try:
        return time.strftime("%H:%M:%S", time.localtime(epoch_seconds))
    except (OverflowError, OSError, ValueError):
        return NOTHING
