"""Shows a reply as it comes. Final lines scroll as any output does; only the last are redrawn."""

import sys
import termios
import threading
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue

from rich.console import Console
from rich.live import Live
from rich.segment import SegmentLines
from rich.spinner import Spinner
from rich.text import Text

from mtplxd.cli.chat.markdown import GrowingMarkdown, GrowingText, Lines
from mtplxd.client import MTPLXClient
from mtplxd.errors import MtplxError, printable
from mtplxd.schema.stats import Stats

_FRAME_SECONDS, _POLL_SECONDS = 0.08, 0.4
_MARK_PASTES, _UNMARK_PASTES = "\x1b[?2004h", "\x1b[?2004l"


class LiveReply:
    """A reply on the screen. Another thread draws, so Ctrl-C never finds it half drawn."""

    def __init__(self, client: MTPLXClient, model: str | None) -> None:
        self.request_id: str | None = None  # from the first chunk, which comes before prefill
        self._console = console = Console()
        self._client, self._model = client, model
        self._status = ""  # what the daemon is doing, until the reply's text begins
        self._live = Live(console=console, auto_refresh=False, transient=True)
        self._spinner = Spinner("dots")
        self._arrived = SimpleQueue[tuple[type[GrowingText], str]]()
        self._text: GrowingText | None = None
        self._ended = threading.Event()

    def reasoning(self, text: str) -> None:
        if text:
            self._arrived.put((GrowingText, text))

    def content(self, text: str) -> None:
        if text:
            self._arrived.put((GrowingMarkdown, text))

    @contextmanager
    def shown(self) -> Iterator[None]:
        drawing = threading.Thread(target=self._draw_until_ended, daemon=True)
        with _keys_held(self._console), self._live:
            drawing.start()
            threading.Thread(target=self._poll_status, daemon=True).start()
            try:
                yield
            finally:
                self._ended.set()
                drawing.join()

    def _poll_status(self) -> None:
        while not self._ended.wait(_POLL_SECONDS) and self._text is None:
            with suppress(MtplxError):  # The reply's own stream will report the trouble.
                stats = self._client.stats(self._model)
                self._status = _describe_wait(stats, self._model, self.request_id)

    def _draw_until_ended(self) -> None:
        while not self._ended.wait(_FRAME_SECONDS):
            if not self._arrived.empty():
                self._draw()
            elif self._text is None and self._status:
                self._spinner.update(text=Text(printable(self._status), "dim"))
                self._live.update(self._spinner, refresh=True)
        self._draw(is_last=True)

    def _draw(self, *, is_last: bool = False) -> None:
        final: Lines = []
        while not self._arrived.empty():
            kind, text = self._arrived.get()
            if self._text is None or type(self._text) is not kind:
                final += [*self._text.rest(), []] if self._text else []
                self._text = kind(self._console)
            self._text.add(text)
        rest: Lines = []
        if self._text:
            height = max(self._console.height - 2, 1)
            final += self._text.take_final(height)
            rest = self._text.rest()
            final, rest = (final + rest, []) if is_last else (final, rest[-height:])
        with self._console:  # in one write, so that nothing flickers
            self._live.update(SegmentLines(rest, new_lines=True), refresh=True)
            self._console.print(SegmentLines(final, new_lines=True), end="")


def _describe_wait(stats: Stats, model: str | None, request_id: str | None) -> str:
    named = [each for each in stats.models if each.id == model]
    for each in named or [each for each in stats.models if each.default]:
        if each.status == "waiting":
            return f"Waiting for other models to free memory for {each.id}"
        if each.status in ("loading", "unloaded"):
            return f"Loading {each.id}"
    request = next((each for each in stats.running_requests if each.id == request_id), None)
    if request and request.phase == "prefill":
        done, total = request.prefilled_tokens, request.prompt_tokens
        return f"Reading the conversation: {done:,} of {total:,} tokens ({done / total:.0%})"
    is_queued = request and request.phase == "queued" and stats.active_requests
    return "Waiting behind other requests" if is_queued else "Waiting for the reply"


@contextmanager
def _keys_held(console: Console) -> Iterator[None]:
    """Keeps what is typed or pasted meanwhile out of the reply, to wait for the prompt."""
    before = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin, termios.TCSANOW)
        print(_MARK_PASTES, end="", file=console.file, flush=True)
        yield
    finally:
        print(_UNMARK_PASTES, end="", file=console.file, flush=True)
        termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
