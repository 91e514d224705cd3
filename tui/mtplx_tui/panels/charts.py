"""Speed, depth and acceptance over the latest seconds of decoding."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from math import ceil, floor, log10
from typing import TYPE_CHECKING, NamedTuple

from mtplx_tui.panels.base import Panel
from mtplx_tui.text import Line, Role
from mtplx_tui.view import SAMPLE_SECONDS, Sample, View

if TYPE_CHECKING:
    from textual_plot import PlotWidget

# A plot costs as much to draw as all the text on the screen, so it waits for a few samples.
SAMPLES_PER_DRAWING = 3


class Series(NamedTuple):
    """One line of a chart."""

    value: Callable[[Sample], float | None]
    role: Role
    dotted: bool = False


class Chart(Panel):
    """A panel that plots the view's samples."""

    SERIES: Sequence[Series] = ()

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._plot: PlotWidget | None = None
        self._drawn: Sample | None = None  # the newest sample on the plot

    def ticks(self, highest: float) -> list[float]:
        """The marks of the vertical axis, from 0 to its top."""
        raise NotImplementedError

    def lines(self, width: int, height: int) -> list[Line]:
        if self._plot:
            return []
        return [*[[]] * (height // 2), [("Waiting for decoding.".center(width), "muted")]]

    def redraw(self) -> None:
        samples = list(self.view.samples)
        if self._plot is None and len(samples) > 1:
            self._mount_plot()
        elif self._plot and self._plot.is_mounted:
            more_to_come = self.view.stats.active_requests and not self.view.frozen
            lag = SAMPLES_PER_DRAWING if more_to_come else 1
            if not any(sample is self._drawn for sample in samples[-lag:]):
                self._draw()
        super().redraw()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        if self._drawn:
            self.call_later(self._draw)

    def _mount_plot(self) -> None:
        # With NumPy, this import would hold up the first screen.
        from textual_plot import PlotWidget

        self._plot = PlotWidget(allow_pan_and_zoom=False)
        self._plot.can_focus = False
        for margin, cells in (("top", 0), ("bottom", 1), ("left", 5)):
            self._plot.set_reactive(getattr(PlotWidget, f"margin_{margin}"), cells)
        self.call_next(self.mount(self._plot))
        self.call_next(self._draw)

    def _draw(self) -> None:
        from textual_plot import HiResMode

        plot, samples = self._plot, list(self.view.samples)
        if plot is None or not plot.is_attached or not samples:
            return
        self._drawn = samples[-1]
        runs = [(series, run) for series in self.SERIES for run in _runs(series, samples)]
        ticks = self.ticks(max((y for _, run in runs for _, y in run), default=1.0))
        span = SAMPLE_SECONDS * 10 * ceil(len(samples) / 10)
        plot.clear()
        plot.set_xlimits(-span, 0)
        plot.set_xticks([-span, -span / 2, 0])
        plot.set_ylimits(-0.02 * ticks[-1], ticks[-1])  # Else the frame hides a line at 0.
        plot.set_yticks(ticks)
        for series, run in runs:
            x, y = [x for x, _ in run], [min(max(y, 0), ticks[-1]) for _, y in run]
            style = str(self.get_component_rich_style(series.role))
            if series.dotted or len(run) == 1:
                plot.scatter(x, y, marker_style=style, hires_mode=HiResMode.BRAILLE)
            else:
                plot.plot(x, y, line_style=style, hires_mode=HiResMode.BRAILLE)


class SpeedChart(Chart):
    """Decode speed beside that of plain decoding."""

    TITLE = "Speed, t/s"
    CAPTION = "··· plain   seconds of decoding"
    SERIES = (
        Series(lambda sample: sample.plain_speed, "plain", dotted=True),
        Series(lambda sample: sample.tokens / sample.seconds, "accent"),
    )

    def ticks(self, highest: float) -> list[float]:
        unit = 10.0 ** floor(log10(max(highest, 2.0) / 2))
        step = unit * ceil(max(highest, 2.0) / 2 / unit)
        return [0, step, 2 * step]


class DepthChart(Chart):
    """The mean depth of the drafter's rounds."""

    TITLE = "Mean depth"
    SERIES = (
        Series(lambda sample: sample.drafted / sample.rounds if sample.rounds else None, "warn"),
    )

    def ticks(self, highest: float) -> list[float]:
        half = ceil(max(highest, self.view.max_depth, 1) / 2)
        return [0, half, 2 * half]


class AcceptanceChart(Chart):
    """The share of the drafter's drafts that was accepted, beside break-even."""

    TITLE = "Head's drafts accepted, %"
    CAPTION = "··· break-even"
    SERIES = (
        Series(lambda sample: _of_drafted(sample.needed, sample), "plain", dotted=True),
        Series(lambda sample: _of_drafted(sample.accepted, sample), "good"),
    )

    def ticks(self, highest: float) -> list[float]:
        return [0, 50, 100]


def _of_drafted(drafts: float, sample: Sample) -> float | None:
    return 100 * drafts / sample.drafted if sample.drafted else None


def _runs(series: Series, samples: Sequence[Sample]) -> Iterator[list[tuple[float, float]]]:
    """Stretches of points. A sample with no value leaves a gap, not a zero."""
    values = enumerate(map(series.value, samples), 1 - len(samples))
    for _, run in groupby(values, key=lambda point: point[1] is None):
        if points := [(x * SAMPLE_SECONDS, y) for x, y in run if y is not None]:
            yield points
