"""How measurements look in a terminal. Progress and notes go to standard error."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from mtplxd.errors import printable
from mtplxd.tuning.verdict import Row, depth_label


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[str, int, int], None]]:
    """It is drawn between replies only, since a thread that drew it would disturb their timing."""
    console = Console(stderr=True)
    label = TextColumn("{task.description:<24}", markup=False)
    columns = label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    hidden = not console.is_terminal
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=hidden
    ) as bar:
        task = bar.add_task(title, total=None)

        def advance(name: str, done: int, total: int) -> None:
            bar.update(
                task, description=f"{title} {name}", completed=done, total=total, refresh=True
            )
            if hidden and not done:
                note(f"{title}: timing {total} replies")

        yield advance


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def plus_minus(share: float | None) -> str:
    return "-" if share is None else f"±{share:.1%}"


def table(rows: Sequence[Sequence[str]], *, ragged_end: bool = False) -> str:
    """Plain text that survives pipes and pasting. The first column is aligned left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    left = {0, len(widths) - 1} if ragged_end else {0}
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index in left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def depth_table(rows: Sequence[Row]) -> str:
    header = ["depth", "t/s", "spread", "vs AR", "accepted", "break-even", "quality"]
    body = [
        [
            depth_label(row.depth),
            f"{row.speed:.1f}",
            plus_minus(row.spread),
            f"{row.speedup:.2f}×",
            percent(row.acceptance),
            percent(row.break_even),
            row.quality if row.depth else "reference",
        ]
        for row in rows
    ]
    return table([header, *body], ragged_end=True)
