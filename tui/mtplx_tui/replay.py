"""The dashboard of a recording, with the keys of a player."""

import asyncio
import time
from contextlib import suppress
from typing import ClassVar

from textual.binding import Binding, BindingType

from mtplx_tui import text
from mtplx_tui.app import SHARED_BINDINGS, Dashboard
from mtplx_tui.recording import Recording
from mtplx_tui.view import View
from mtplxd.schema.events import StatsEvent

SLOWEST, FASTEST = 0.25, 64.0
# A longer silence is a time when the daemon was down.
LONGEST_GAP_SECONDS = 2.0
SHORTEST_FRAME_SECONDS = 0.2
_SPEED = Binding.Group("speed", compact=True)


class ReplayDashboard(Dashboard):
    """A dashboard that plays a recording."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "pause", "pause", tooltip="Pause or resume"),
        Binding("minus", "speed(0.5)", "slower", group=_SPEED, tooltip="Play at half the speed"),
        Binding(
            "plus,equals_sign", "speed(2)", "faster", group=_SPEED, tooltip="Play twice as fast"
        ),
        Binding("r", "restart", "again", tooltip="Play from the start"),
        Binding("e", "skip", "end", tooltip="Skip to the end"),
        *SHARED_BINDINGS,
    ]

    def __init__(self, recording: Recording, *, light: bool = False) -> None:
        super().__init__(light=light)
        self._recording = recording
        self.speed = 1.0
        self.position = 0.0  # seconds of the recording that have been played
        self.paused = self.ended = self._skipping = False
        self._key_pressed = asyncio.Event()

    async def follow(self) -> None:
        previous, drawn = None, 0.0
        for event in self._recording.events():
            if isinstance(event, StatsEvent):
                gap = 0.0 if previous is None else event.time - previous
                await self._wait(min(max(0.0, gap), LONGEST_GAP_SECONDS))
                previous, self.notice = event.time, ()
            self.view.add(event)
            if isinstance(event, StatsEvent) and time.monotonic() - drawn >= SHORTEST_FRAME_SECONDS:
                await self.redraw()
                drawn = time.monotonic()
        self.ended = True
        if previous is None:
            self.notice = ("Nothing to play", "The recording ends before the daemon's first stats.")
        if damaged := self._recording.damaged_lines:
            self.tell(f"Skipped damaged lines, from line {damaged[0]} on.", "warning")
        await self.redraw()

    def status(self) -> text.Line:
        minutes, seconds = divmod(int(self.position), 60)
        state = "■ ended" if self.ended else "‖ paused" if self.paused else f"▶ {self.speed:g}×"
        progress = "" if self.ended else f" {text.percent(self._recording.progress)}"
        return [(f"replay {minutes}:{seconds:02}{progress} ", "muted"), (state, "warn")]

    async def redraw(self) -> None:
        self.view.frozen = self.paused or self.ended
        await super().redraw()

    async def action_pause(self) -> None:
        self.paused = not self.paused
        await self._changed()

    async def action_speed(self, factor: float) -> None:
        self.speed = min(max(self.speed * factor, SLOWEST), FASTEST)
        await self._changed()

    async def action_skip(self) -> None:
        self._skipping = True
        await self._changed()

    def action_restart(self) -> None:
        self.view, self.position = View(), 0.0
        self.paused = self.ended = self._skipping = False
        self.run_worker(self.follow(), group="events", exclusive=True)

    async def _changed(self) -> None:
        self._key_pressed.set()
        await self.redraw()

    async def _wait(self, seconds: float) -> None:
        """Let this much of the recording pass, at whatever speeds are chosen meanwhile."""
        await asyncio.sleep(0)  # Keys are read during a skip too.
        left = seconds
        while left > 0 and not self._skipping:
            speed, started = 0.0 if self.paused else self.speed, time.monotonic()
            self._key_pressed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(left / speed if speed else None):
                    await self._key_pressed.wait()
            left -= (time.monotonic() - started) * speed
        self.position += seconds
