"""What surrounds the panels: the colours, the top bar and the help."""

from collections.abc import Mapping
from typing import ClassVar

from rich.table import Table
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.events import Click
from textual.screen import ModalScreen
from textual.theme import Theme
from textual.widgets import Static

from mtplx_tui.layout import PAGES, Page
from mtplx_tui.panels.base import Lines
from mtplx_tui.text import Line, length, spread, tabs

_NAME = "mtplx  "
_TERMS = {
    "accepted": "The share of drafts accepted in a round of this depth.",
    "break-even": "The share at which the depth is as fast as plain decoding. "
    "Past the ┃ mark it pays; □ is what it lacks; » means over 100%.",
    "too few": "There are too few timings to say whether the depth pays.",
    "position": "How often that one draft is accepted when all before it were.",
    "samples": "Drafts made at that position.",
    "copy": "N-gram drafts from the context, counted apart from the drafter's.",
    "≈": "A guess, from too few timings.",
}


DARK = Theme(
    name="mtplx-dark",
    dark=True,
    background="#11141b",
    surface="#181c26",
    panel="#202634",
    foreground="#d3d9e6",
    primary="#6cb2ff",
    secondary="#b99cff",
    accent="#6cb2ff",
    success="#62d196",
    warning="#e8bd68",
    error="#f2707c",
)

LIGHT = Theme(
    name="mtplx-light",
    dark=False,
    background="#fbfaf7",
    surface="#f1efe9",
    panel="#e7e5de",
    foreground="#20252e",
    primary="#1663c7",
    secondary="#7443c9",
    accent="#1663c7",
    success="#12804a",
    warning="#9c6200",
    error="#c62a3a",
)


class TopBar(Lines):
    """The line that shows the pages, and the state of the daemon or the replay."""

    def show(self, page: Page, status: Line) -> None:
        left: Line = [(_NAME, "strong"), *tabs(PAGES, page), ("  ← →", "muted")]
        width = self.app.size.width - self.styles.gutter.width
        if length(left) + length(status) >= width:
            left.pop()
        self.set_lines([spread(left, status, width)])

    async def on_click(self, event: Click) -> None:
        x = event.x - self.styles.gutter.left - len(_NAME)
        for page in PAGES:
            if 0 <= x < len(page) + 2:
                await self.app.run_action(f"open({page!r})")
            x -= len(page) + 2


class Help(ModalScreen[None]):
    """The box that explains the keys and the terms."""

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
