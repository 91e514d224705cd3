"""Reading a dashboard's screen, and making up the daemon's events."""

import asyncio
import json
import time

from textual.pilot import Pilot

from mtplx_tui.recording import FORMAT, FORMAT_VERSION
from mtplxd.schema.controls import DraftControl
from mtplxd.schema.events import StatsEvent
from mtplxd.schema.model import DepthRange, ModelInfo
from mtplxd.schema.stats import Acceptance, DepthAcceptance, DepthCost, Stats

HEADER = json.dumps({"format": FORMAT, "version": FORMAT_VERSION})


def screen_text(app):
    """What the terminal shows."""
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


def line_with(app, *words):
    (line,) = [line for line in screen_text(app).splitlines() if all(w in line for w in words)]
    return line


def toast(app):
    return " ".join(notification.message for notification in app._notifications)


async def until(app, condition, seconds=30):
    """Wait for a condition, or for a text to be on the screen, and then for a whole picture."""
    holds = (lambda: condition in screen_text(app)) if isinstance(condition, str) else condition
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, f"never true: {condition}\n{screen_text(app)}"
        await asyncio.sleep(0.02)
    # Panels are mounted and painted one by one, so one can be ready before the others.
    await app.redraw()
    for _ in range(2):
        await Pilot(app).pause(0.02)
    await app.redraw()


def stats_event(time=0.0, *, acceptance=(0.8, 0.3, None), name="some/model", **fields):
    """A ready daemon whose depths have these shares accepted, and break even at 40%."""
    depths = len(acceptance)
    rows = [
        DepthAcceptance(depth=depth, drafted=0 if share is None else 50, acceptance=share)
        for depth, share in enumerate(acceptance, 1)
    ]
    model = ModelInfo(
        id=name,
        family="llama",
        backend="cpu-native",
        quantization="8-bit",
        head="a head" if depths else None,
        fingerprint="",
        depths=DepthRange(maximum=depths),
        context_length=8192,
        vocab_size=256,
        weight_bytes=1,
    )
    control = DraftControl(
        minimum=1, maximum=depths, default=2, value=None, source="tuned", value_labels=[]
    )
    costs = [
        DepthCost(
            depth=depth,
            round_seconds=0.01 * (1 + 0.4 * depth),
            measured=True,
            expected_tokens_per_second=100,
            break_even=0.4 if depth else None,
            acceptance=share,
            pays=None if share is None else share > 0.4,
        )
        for depth, share in enumerate((None, *acceptance))
    ]
    defaults = {"model": model, "draft_control": control, "costs": costs, "status": "ready"}
    stats = Stats(
        version="0",
        time=time,
        uptime_seconds=time,
        acceptance=Acceptance(recent=rows, total=rows, window_rounds=200),
        **defaults | fields,
    )
    return StatsEvent(time=time, stats=stats)


def recording_text(*events):
    return "".join(f"{line}\n" for line in (HEADER, *(e.model_dump_json() for e in events)))
