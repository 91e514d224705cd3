"""The dashboard of a running daemon, with the keys that steer it."""

import asyncio
from collections.abc import Iterable
from contextlib import aclosing
from functools import partial
from typing import ClassVar

from textual import work
from textual.app import SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import Screen

from mtplx_tui.app import SHARED_BINDINGS, Dashboard
from mtplx_tui.recording import Recorder
from mtplx_tui.text import Line, Span
from mtplxd.client import AsyncMTPLXClient, NotRunningError
from mtplxd.errors import MtplxError
from mtplxd.schema.events import Event, StatsEvent
from mtplxd.schema.stats import Status

RETRY_SECONDS = 0.5
TOP_P_STEP = 0.05
CELLS_PER_SECOND = 8500  # each stats event at 80×24, and every other one at 160×48

_TOP_P = Binding.Group("top-p", compact=True)
_STATUSES: dict[Status, Span] = {
    "loading": ("◌ loading the model", "warn"),
    "ready": ("● ready", "good"),
    "unloaded": ("○ idle, model unloaded", "muted"),
    "stuck": ("! stuck", "bad"),
    "failed": ("! failed", "bad"),
    "stopped": ("○ stopping", "warn"),
}


class LiveDashboard(Dashboard):
    """A dashboard that follows a daemon's events, and changes its live settings."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("1", "depth(1)", "depth", key_display="1-9", tooltip="Fix the depth"),
        *(Binding(str(depth), f"depth({depth})", show=False) for depth in range(2, 10)),
        Binding("a", "depth('auto')", "auto", tooltip="Let the controller choose the depth"),
        Binding("0", "depth(0)", "off", tooltip="Turn speculation off"),
        Binding("minus", "top_p(-1)", "lower", group=_TOP_P, tooltip="Lower draft_top_p"),
        Binding("plus,equals_sign", "top_p(1)", "raise", group=_TOP_P, tooltip="Raise draft_top_p"),
        Binding("m", "next_model", "model", tooltip="Show the next model"),
        *SHARED_BINDINGS,
    ]

    def __init__(
        self, client: AsyncMTPLXClient, recorder: Recorder | None = None, *, light: bool = False
    ) -> None:
        super().__init__(light=light)
        self._client = client
        self._recorder = recorder
        self._model: str | None = None  # the default, whichever that is
        self._drawn_at = 0.0
        self._changing = asyncio.Lock()
        self.notice = ("Connecting…", client.address)

    async def follow(self) -> None:
        while True:
            try:
                async with aclosing(self._client.events(self._model)) as events:
                    async for event in events:
                        await self._take(event)
            except NotRunningError as error:
                self.notice = ("Waiting for the daemon", str(error), "This connects by itself.")
            except MtplxError as error:
                self.notice = ("Cannot use this daemon", str(error), "This keeps trying.")
            except ValueError:
                self.notice = ("Cannot use this daemon", "It sent an event that cannot be read.")
            await self.redraw()
            await asyncio.sleep(RETRY_SECONDS)

    def status(self) -> Line:
        recording: Line = [("◉ recording  ", "bad")] if self._recorder else []
        if self.notice:
            return [*recording, ("○ not connected", "warn")]
        stats = self.view.stats
        # To the daemon, a model that did not load is only unloaded.
        failed = any(m.id == stats.about and m.status == "failed" for m in stats.models)
        return [*recording, ("! did not load", "bad") if failed else _STATUSES[stats.status]]

    def get_system_commands(self, screen: Screen[object]) -> Iterable[SystemCommand]:
        for depth in range(1, self.view.max_depth + 1):
            yield SystemCommand(f"Fix the depth at D{depth}", "", partial(self.action_depth, depth))
        yield from super().get_system_commands(screen)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "next_model" or len(self.view.stats.models) > 1

    def action_next_model(self) -> None:
        models = self.view.stats.models
        place = next((i for i, model in enumerate(models) if model.id == self._model), 0)
        following = models[(place + 1) % len(models)] if models else None
        self._model = None if following is None or following.default else following.id
        self._drawn_at = 0.0
        self.run_worker(self.follow(), group="events", exclusive=True)

    def action_depth(self, depth: int | str) -> None:
        self._change(depth=depth)

    def action_top_p(self, sign: int) -> None:
        self._change(top_p_step=sign * TOP_P_STEP)

    async def _take(self, event: Event) -> None:
        if self._recorder:
            try:
                self._recorder.write(event)
            except MtplxError as error:
                self._recorder = None
                self.tell(f"{error} The recording has stopped.", "error")
        models = len(self.view.stats.models)
        self.view.add(event)
        if isinstance(event, StatsEvent):
            if len(event.stats.models) != models:
                self.refresh_bindings()
            # Drawing takes time by the cell, and on a CPU the daemon needs that time.
            due = abs(event.time - self._drawn_at) >= self.size.area / CELLS_PER_SECOND
            if due or self.notice or not any(m.active_requests for m in event.stats.models):
                self.notice, self._drawn_at = (), event.time
                await asyncio.shield(self.redraw())  # A change of model cancels this.

    @work(group="settings")
    async def _change(self, depth: int | str | None = None, top_p_step: float = 0.0) -> None:
        # One at a time, so that quick presses add up and the last one wins.
        async with self._changing:
            try:
                if depth is None:
                    stepped = round((await self._client.settings()).draft_top_p + top_p_step, 4)
                    top_p = min(1.0, max(TOP_P_STEP, stepped))
                    applied = await self._client.update_settings(draft_top_p=top_p)
                    self.tell(f"Applied draft_top_p = {applied.draft_top_p:g}")
                else:
                    await self._client.update_settings(draft_block_size=depth)
                stats = await self._client.stats(self._model)
                self.view.add(StatsEvent(time=stats.time, stats=stats))
                if depth is not None:
                    value = stats.depth if stats.policy == "fixed" else depth
                    remark = ": speculation is off" if value == 0 else ""
                    remark = remark if value == depth else ", this model's maximum"
                    self.tell(f"Applied draft_block_size = {value}{remark}")
            except MtplxError as error:
                self.tell(str(error), "error")
        await self.redraw()
