"""The dashboard, whatever its events come from."""

import asyncio
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import ClassVar

from textual.app import App, ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.content import Content
from textual.notifications import SeverityLevel
from textual.screen import Screen
from textual.widgets import Footer, Static

from mtplx_tui.chrome import DARK, LIGHT, Help, TopBar
from mtplx_tui.layout import PAGES, Page, Row, arrange
from mtplx_tui.panels.base import Panel
from mtplx_tui.text import Line
from mtplx_tui.view import View
from mtplxd.errors import printable

# A subclass lists these after its own, which puts them last in the footer and the help.
SHARED_BINDINGS: list[BindingType] = [
    Binding("t", "totals", "totals", tooltip="Show acceptance in total, or lately"),
    Binding("tab,right", "page_by(1)", show=False, key_display="tab →", tooltip="Next page"),
    Binding("shift+tab,left", "page_by(-1)", show=False, key_display="←", tooltip="Previous page"),
    Binding("d", "toggle_theme", show=False, tooltip="Switch between dark and light"),
    Binding("question_mark", "help", "help", key_display="?", tooltip="Show the keys and terms"),
    Binding("q", "quit", "quit", tooltip="Quit"),
    Binding("ctrl+c", "quit", show=False),
]
# The command palette has an entry for each page and each depth instead.
_LISTED_ONE_BY_ONE = ("page_by(1)", "page_by(-1)", "depth(1)")


class Body(Screen[None], inherit_bindings=False):
    """The main screen. It lacks Screen's bindings, so tab changes the page and not the focus."""

    def on_resize(self) -> None:
        assert isinstance(self.app, Dashboard)
        self.app.call_later(self.app.redraw)


class Dashboard(App[None]):
    """The pages of panels. A subclass supplies the events."""

    CSS_PATH = Path(__file__).with_name("dashboard.tcss")
    TITLE = "mtplx-tui"
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = []

    def __init__(self, *, light: bool = False) -> None:
        super().__init__()
        self.view = View()
        self.page: Page = "Overview"
        # A heading and its advice, in place of the panels while there is nothing true to show.
        self.notice: tuple[str, ...] = ("",)
        self._top_bar = TopBar()
        self._notice_box = Static(id="notice")
        self._body = VerticalScroll(id="body")
        self._shown: tuple[View, tuple[str, ...], list[Row]] | None = None
        self._panels: list[Panel] = []
        self._drawing = asyncio.Lock()
        self.register_theme(DARK)
        self.register_theme(LIGHT)
        self.theme = (LIGHT if light else DARK).name

    async def follow(self) -> None:
        """Add events to `view` and redraw, for as long as the app runs."""
        raise NotImplementedError

    def status(self) -> Line:
        """The right end of the top bar."""
        raise NotImplementedError

    def get_default_screen(self) -> Screen[None]:
        return Body()

    def compose(self) -> ComposeResult:
        yield from (self._top_bar, self._notice_box, self._body, Footer())

    def on_mount(self) -> None:
        self.run_worker(self.follow(), group="events", exclusive=True)

    async def redraw(self) -> None:
        await asyncio.shield(self._redraw())  # A chart cannot be removed while it is half mounted.

    async def _redraw(self) -> None:
        async with self._drawing:
            if not self._body.is_attached:
                return
            self._top_bar.show(self.page, self.status())
            width, height = self.size
            depth, models = self.view.max_depth, len(self.view.stats.models)
            rows = [] if self.notice else arrange(self.page, width, height - 2, depth, models)
            if self._shown != (self.view, self.notice, rows):
                self._shown = (self.view, self.notice, rows)
                await self._lay_out(rows)
            for panel in self._panels:
                panel.redraw()

    def tell(self, message: str, severity: SeverityLevel = "information") -> None:
        self.clear_notifications()
        seconds = 3 if severity == "information" else 8
        self.notify(printable(message), severity=severity, timeout=seconds, markup=False)

    def get_system_commands(self, screen: Screen[object]) -> Iterable[SystemCommand]:
        for page in PAGES:
            yield SystemCommand(f"Page: {page}", "", partial(self.action_open, page))
        for key, binding in self._described_keys().items():
            if binding.action not in _LISTED_ONE_BY_ONE:
                run = partial(self.run_action, binding.action)
                yield SystemCommand(binding.tooltip, f"Key: {key}", run)
        for command in super().get_system_commands(screen):
            if command.title in ("Theme", "Screenshot"):
                yield command

    async def action_totals(self) -> None:
        self.view.show_totals = not self.view.show_totals
        await self.redraw()

    async def action_page_by(self, step: int) -> None:
        await self.action_open(PAGES[(PAGES.index(self.page) + step) % len(PAGES)])

    def action_toggle_theme(self) -> None:
        self.theme = (LIGHT if self.current_theme.dark else DARK).name

    def action_help(self) -> None:
        keys = {key: binding.tooltip for key, binding in self._described_keys().items()}
        self.push_screen(Help({**keys, "ctrl+p": "Open the command palette"}))

    def _described_keys(self) -> dict[str, Binding]:
        """The bindings that have a tooltip, by their first key."""
        firsts = (next(iter(Binding.make_bindings([binding]))) for binding in self.BINDINGS)
        return {self.get_key_display(binding): binding for binding in firsts if binding.tooltip}

    async def action_open(self, page: Page) -> None:
        self.page = page
        await self.redraw()

    async def _lay_out(self, rows: list[Row]) -> None:
        self._panels = []
        boxes = []
        for row in rows:
            panels = [kind(self.view) for kind in row.shares]
            for panel, share in zip(panels, row.shares.values(), strict=True):
                panel.styles.width = f"{share}fr"
            box = Horizontal(*panels)
            box.styles.min_height = row.height
            box.styles.height = f"{row.height}fr" if row.grows else row.height
            self._panels += panels
            boxes.append(box)
        with self.batch_update():
            self._notice_box.display, self._body.display = bool(self.notice), not self.notice
            if self.notice:
                heading, *advice = map(printable, self.notice)
                parts = (f"\n\n{part}" for part in advice)
                self._notice_box.update(Content.assemble((heading, "bold"), *parts))
            await self._body.remove_children()
            await self._body.mount_all(boxes)
