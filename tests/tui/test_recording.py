"""The recording format, the player and the command line."""

import asyncio
import gzip
import os
import subprocess
import sys

import pytest

from mtplx_tui.cli import main
from mtplx_tui.recording import Recorder, Recording
from mtplxd.errors import UsageError
from tests.support.dashboard import HEADER, recording_text, screen_text, stats_event, until

EVENTS = [stats_event(time, name="añb 日本") for time in (1.0, 2.0, 3.0)]
TEXT = recording_text(*EVENTS)


def read(tmp_path, data):
    (tmp_path / "run.jsonl").write_bytes(data)
    with Recording(tmp_path / "run.jsonl") as recording:
        return list(recording.events()), recording.damaged_lines


def test_each_event_is_on_disk_at_once_and_no_file_is_overwritten(tmp_path):
    path = tmp_path / "run.jsonl"
    with Recorder(path) as recorder, Recording(path) as recording:
        for count, event in enumerate(EVENTS, 1):
            recorder.write(event)
            assert list(recording.events()) == EVENTS[:count]
    before = path.read_bytes()
    with pytest.raises(UsageError, match="already exists"):
        Recorder(path)
    assert path.read_bytes() == before


def test_a_cut_recording_plays_up_to_the_cut(tmp_path):
    data = TEXT.encode()
    inside_a_character = data.rindex("日".encode()) + 1
    for cut in (*range(len(HEADER) + 1, len(data) - 1, 37), inside_a_character):
        whole_lines = data[: cut + 1].count(b"\n") - 1
        assert read(tmp_path, data[:cut]) == (EVENTS[:whole_lines], [])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recording_saved_on_windows(tmp_path, encoding):
    assert read(tmp_path, f"\n{TEXT}\n".replace("\n", "\r\n").encode(encoding)) == (EVENTS, [])


@pytest.mark.parametrize("value", ["", "NaN", "null"])
def test_a_damaged_line_is_skipped_and_noted(tmp_path, value):
    damaged = TEXT.replace('"time":2.0', f'"time":{value}', 1)
    assert read(tmp_path, damaged.encode()) == ([EVENTS[0], EVENTS[2]], [3])


async def test_pause_speed_and_restart(playing):
    # Ten minutes, with a day's silence in it.
    events = [stats_event(time + 86400 * (time > 5)) for time in range(600)]
    async with playing(*events, to_end=False) as (app, pilot):
        await pilot.press("space", *"+" * 9)
        await until(app, "paused")
        position = app.position
        await asyncio.sleep(0.2)
        assert (app.position, app.speed) == (position, 64)
        await pilot.press("-", "space")
        await until(app, lambda: app.position > 12)
        assert "▶ 32×" in screen_text(app)
        await pilot.press("e")
        await until(app, "replay 10:00 ■ ended")
        await pilot.press("-", "-", "-", "-", "-", "r")
        await until(app, "replay 0:0")


async def test_a_recording_with_no_events_says_so(playing):
    async with playing() as (app, _):
        assert "Nothing to play" in screen_text(app)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "Cannot read"),
        (b"", "not a recording"),
        (b"[" * 100_000, "not a recording"),
        (gzip.compress(TEXT.encode(), mtime=0), "Unpack it"),
        (TEXT.replace('"version": 1', '"version": 2').encode(), "format version 2"),
        (TEXT.encode(), "needs a terminal"),
    ],
    ids=["missing", "empty", "nested", "compressed", "newer", "no terminal"],
)
def test_what_cannot_be_played_gets_one_line(tmp_path, capsys, content, said):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    assert main(["--replay", str(tmp_path / "file")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line


def test_it_runs_in_a_terminal_and_never_imports_mlx(tmp_path):
    screen, terminal = os.openpty()
    code = (
        "import sys; from mtplx_tui.cli import main; status = main(sys.argv[1:]); "
        "sys.exit(status or bool({'mlx', 'numpy'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", code, "--record", tmp_path / "run.jsonl"]
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        seen = b""
        while b"Waiting for the daemon" not in seen:
            seen += os.read(screen, 2**16)
        os.write(screen, b"q")
        try:
            while os.read(screen, 2**16):
                pass
        except OSError:  # Linux's way to say that the other end has closed.
            pass
    os.close(screen)
    assert process.returncode == 0
    assert read(tmp_path, (tmp_path / "run.jsonl").read_bytes()) == ([], [])
