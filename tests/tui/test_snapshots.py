"""Pictures of a real run's recording. capture.py makes it; --snapshot-update accepts a change."""

import gzip
import re
from pathlib import Path

import pytest

from mtplx_tui.recording import Recording
from mtplx_tui.replay import ReplayDashboard
from tests.support.dashboard import until

AXIS = " 0 ┫"
PICTURES = {
    "small": ((80, 24), [], "Acceptance by depth"),
    "small-light-totals": ((80, 24), ["d", "t"], "totals since the start"),
    "small-charts": ((80, 24), ["tab"], AXIS),
    "small-costs": ((80, 24), ["tab", "tab"], "Rounds"),
    "small-log": ((80, 24), ["left"], "Decisions"),
    "large": ((160, 48), [], AXIS),
}


class Photographed(ReplayDashboard):
    def export_screenshot(self, **options):
        """Without Rich's links to web fonts, which change with its releases."""
        return re.sub(r"@font-face \{.*?\}", "", super().export_screenshot(**options), flags=re.S)


@pytest.mark.parametrize("name", PICTURES)
def test_picture(snap_compare, tmp_path, name):
    size, keys, awaited = PICTURES[name]
    path = tmp_path / "run.jsonl"
    path.write_bytes(gzip.decompress(Path(__file__).with_name("run.jsonl.gz").read_bytes()))

    async def play(pilot):
        await pilot.press("e")
        await until(pilot.app, "■ ended")
        await pilot.press(*keys)
        await until(pilot.app, awaited)
        await pilot.pause()

    with Recording(path) as recording:
        assert snap_compare(Photographed(recording), terminal_size=size, run_before=play)
        assert not recording.damaged_lines
