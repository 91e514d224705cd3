import time
from contextlib import asynccontextmanager

import pytest

from mtplx_tui.recording import Recording
from mtplx_tui.replay import ReplayDashboard
from tests.support.dashboard import recording_text, until


@pytest.fixture(autouse=True)
def same_picture_everywhere():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")
        for name in ("NO_COLOR", "COLUMNS", "LINES"):
            patch.delenv(name, raising=False)
        time.tzset()
        yield
    time.tzset()


@pytest.fixture
def playing(tmp_path):
    """A dashboard that plays these events, by default once it has reached their end."""

    @asynccontextmanager
    async def play(*events, size=(80, 24), to_end=True):
        path = tmp_path / "events.jsonl"
        path.write_text(recording_text(*events), encoding="utf-8")
        with Recording(path) as recording:
            app = ReplayDashboard(recording)
            async with app.run_test(size=size) as pilot:
                if to_end:
                    await app.action_skip()
                    await until(app, "ended")
                await pilot.pause()
                yield app, pilot

    return play
