"""What surrounds the panels: the top bar and the help."""

from collections.abc import Mapping
from typing import ClassVar

from rich.table import Table
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.events import Click
from textual.message import Message
from textual.screen import ModalScreen
from textual.widgets import Static

from mtplx_tui.layout import PAGES, Page
from mtplx_tui.panels.base import Lines
from mtplx_tui.text import Line, length, spread

_NAME = "mtplx  "
_TERMS = {
    "accepted": "The share of drafts accepted in a round of this depth.",
    "break-even": "The share at which the depth is as fast as plain decoding. "
    "Past the ┃ mark it pays; □ is what it lacks; » means over 100%.",
    "position": "How often that one draft is accepted when all before it were.",
    "samples": "Drafts made at that position.",
    "copy": "Drafts copied from the context, counted apart from the head's.",
    "≈": "An estimate, not a timing.",
}


class TopBar(Lines):
    """The pages, and the state of the daemon or the replay."""

    class Picked(Message):
        def __init__(self, page: Page) -> None:
            super().__init__()
            self.page = page

    def show(self, page: Page, status: Line) -> None:
        tabs: Line = [
            (f"[{name}]", "chosen") if name == page else (f" {name} ", "muted") for name in PAGES
        ]
        left: Line = [(_NAME, "strong"), *tabs, ("  ← →", "muted")]
        width = self.app.size.width - self.styles.gutter.width
        if length(left) + length(status) >= width:
            left.pop()
        self.set_lines([spread(left, status, width)])

    def on_click(self, event: Click) -> None:
        x = event.x - self.styles.gutter.left - len(_NAME)
        for page in PAGES:
            if 0 <= x < len(page) + 2:
                self.post_message(self.Picked(page))
            x -= len(page) + 2


class Help(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q", "dismiss")]

    def __init__(self, keys: Mapping[str, str]) -> None:
        super().__init__()
        self._keys = keys

    def compose(self) -> ComposeResult:
        table = Table.grid(padding=(0, 1))
        table.add_column(style="bold", no_wrap=True)
        for name, meaning in (*self._keys.items(), ("", ""), *_TERMS.items()):
            table.add_row(name, meaning)
        with VerticalScroll() as box:
            box.border_title, box.border_subtitle = "Help", "esc closes"
            yield Static(table)
