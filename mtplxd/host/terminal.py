"""Lines and tables for a terminal. Control characters in them are spelt out."""

import sys
from collections.abc import Container, Sequence

from mtplxd.errors import printable


def say(*lines: str) -> None:
    print(*map(printable, lines), sep="\n", flush=True)


def note(*lines: str) -> None:
    """Print to standard error, so that standard output holds only a command's result."""
    print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def table(rows: Sequence[Sequence[str]], left: Container[int] = (0,)) -> str:
    """Plain text that survives pipes and pasting. The columns not in `left` are aligned right."""
    from rich.console import Console  # Slow to import, and most commands print no table.
    from rich.table import Table

    grid = Table.grid(padding=(0, 2))
    for index in range(len(rows[0])):
        grid.add_column(justify="left" if index in left else "right")
    for row in rows:
        grid.add_row(*map(printable, row))
    lines = Console(width=10_000, markup=False, emoji=False).render_lines(grid, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)
