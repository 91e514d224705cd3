"""The base classes of the panels."""

from itertools import zip_longest
from typing import ClassVar, get_args

from rich.segment import Segment
from textual.content import Content
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from mtplx_tui.text import Line, Role, clip
from mtplx_tui.view import View
from mtplxd.errors import printable


class Lines(Widget):
    """A widget that draws lines of text, and repaints only those that have changed."""

    COMPONENT_CLASSES: ClassVar[set[str]] = set(get_args(Role))
    ALLOW_SELECT = False

    def __init__(self) -> None:
        super().__init__()
        self._lines: list[Line] = []

    def set_lines(self, lines: list[Line]) -> None:
        old, self._lines = self._lines, lines
        width = self.size.width
        changed = [y for y, (a, b) in enumerate(zip_longest(old, lines)) if a != b]
        if changed:
            self.refresh(*(Region(0, y, width, 1) for y in changed))

    def render_line(self, y: int) -> Strip:
        line = self._lines[y] if y < len(self._lines) else []
        width = self.size.width
        style_of = self.get_component_rich_style
        segments = [Segment(text, style_of(role)) for text, role in clip(line, width) if text]
        return Strip(segments).adjust_cell_length(width, style_of("plain"))


class Panel(Lines):
    """A titled box. A subclass says what its lines are."""

    TITLE = CAPTION = ""

    def __init__(self, view: View) -> None:
        super().__init__()
        self.view = view
        self.border_title = self.TITLE
        self._caption = ""

    def lines(self, width: int, height: int) -> list[Line]:
        raise NotImplementedError

    def caption(self) -> str:
        """A note for the lower border."""
        return self.CAPTION

    def redraw(self) -> None:
        if self.size.area:
            self.set_lines(self.lines(*self.size))
        if (caption := self.caption()) != self._caption:
            self._caption = caption
            self.border_subtitle = Content(printable(caption)) if caption else None

    def on_resize(self) -> None:
        self.redraw()
