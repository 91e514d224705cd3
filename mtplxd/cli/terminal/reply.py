"""Shows a reply as it comes. Final lines scroll as any output does; only the last are redrawn."""

import sys
import termios
import threading
import tty
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue

from rich.console import Console, RenderableType
from rich.live import Live
from rich.segment import SegmentLines
from rich.spinner import Spinner
from rich.text import Text

from mtplxd.cli.terminal.markdown import GrowingMarkdown, GrowingThoughts, Lines
from mtplxd.cli.terminal.progress import Progress
from mtplxd.errors import printable

_FRAME_SECONDS = 0.08
_MARK_PASTES, _UNMARK_PASTES = "\x1b[?2004h", "\x1b[?2004l"


class LiveReply:
    """Another thread draws, so that Ctrl-C never finds the screen half drawn."""

    def __init__(self, progress: Progress) -> None:
        self._console = console = Console()
        self._progress = progress
        self._live = Live(console=console, auto_refresh=False, transient=True)
        self._spinner = Spinner("dots")
        self._arrived: SimpleQueue[tuple[type[GrowingThoughts | GrowingMarkdown], str]]
        self._arrived = SimpleQueue()
        self._text: GrowingThoughts | GrowingMarkdown | None = None
        self._ended = threading.Event()

    def reasoning(self, text: str) -> None:
        if text:
            self._arrived.put((GrowingThoughts, text))

    def content(self, text: str) -> None:
        if text:
            self._arrived.put((GrowingMarkdown, text))

    @contextmanager
    def shown(self) -> Iterator[None]:
        drawing = threading.Thread(target=self._draw_until_ended, daemon=True)
        with _keys_held(self._console), self._progress.watched(), self._live:
            drawing.start()
            try:
                yield
            finally:
                self._ended.set()
                drawing.join()

    def _draw_until_ended(self) -> None:
        while not self._ended.wait(_FRAME_SECONDS):
            if not self._arrived.empty():
                self._draw()
            elif self._text is None and (status := self._progress.status):
                self._spinner.update(text=Text(printable(status), "dim"))
                self._live.update(self._spinner, refresh=True)
        self._draw(is_last=True)

    def _draw(self, *, is_last: bool = False) -> None:
        final: Lines = []
        while not self._arrived.empty():
            self._progress.stop()
            kind, text = self._arrived.get()
            if not isinstance(self._text, kind):
                final += [*self._text.rest(), []] if self._text else []
                self._text = kind(self._console)
            self._text.add(text)
        rest: Lines = []
        if self._text:
            room = max(self._console.height - 2, 1)
            final += self._text.take_final(room)
            rest = self._text.rest()
            final, rest = (final + rest, []) if is_last else (final, rest[-room:])
        with self._console:  # in one write, so that nothing flickers
            self._live.update(_block(rest), refresh=True)
            self._console.print(_block(final), end="")


def _block(lines: Lines) -> RenderableType:
    return SegmentLines(lines, new_lines=True)


@contextmanager
def _keys_held(console: Console) -> Iterator[None]:
    """What is typed or pasted meanwhile is not echoed into the reply, and waits for the prompt."""
    before = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin, termios.TCSANOW)
        print(_MARK_PASTES, end="", file=console.file, flush=True)
        yield
    finally:
        print(_UNMARK_PASTES, end="", file=console.file, flush=True)
        termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
