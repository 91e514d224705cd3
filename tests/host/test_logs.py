import json
import logging
import os
import subprocess
import sys

import pytest
import structlog

from mtplxd.host import logs
from mtplxd.paths import LOG_FILE_VARIABLE

HOSTILE = "a\nfake line\x1b[2J\x9b\u202e\ud800 日本"


@pytest.fixture(autouse=True)
def back_to_standard_error():
    yield
    logs.configure_logging(daemon=False)


def test_a_daemon_writes_json_lines_with_request_ids(capsys):
    logs.configure_logging(daemon=True)
    logs.configure_logging(daemon=True)
    with structlog.contextvars.bound_contextvars(request_id="r1"):
        structlog.get_logger().info("done", model=HOSTILE)
    logging.getLogger("aiohttp.server").warning("slow %s", "client")
    logging.getLogger("httpx2").info("noise")

    out, err = capsys.readouterr()
    ours, theirs = map(json.loads, err.splitlines())
    assert out == ""
    assert ours.pop("timestamp")
    assert ours == {"event": "done", "level": "info", "model": HOSTILE, "request_id": "r1"}
    assert (theirs["event"], theirs["level"]) == ("slow client", "warning")


def test_a_terminal_gets_plain_lines_with_control_characters_spelt_out(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    logs.configure_logging(daemon=True)
    structlog.get_logger().warning("odd", model=HOSTILE)
    _time, line = capsys.readouterr().err.split(" ", 1)
    assert line == r"warning: odd model=a\nfake line\x1b[2J\x9b\u202e\ud800 日本" + "\n"


def test_a_command_shows_sentences_instead_of_fields(capsys):
    logs.configure_logging(daemon=False)
    structlog.get_logger().info("starting", resumed=False)
    structlog.get_logger().warning("no head", advice="Train one.")
    assert capsys.readouterr().err == "starting\nwarning: no head: Train one.\n"


@pytest.mark.parametrize("daemon", [False, True])
def test_the_api_key_is_never_logged(capsys, daemon):
    logs.configure_logging(daemon)
    key = "hunter2"
    structlog.get_logger().warning("start", api_key=key)
    try:
        raise ValueError(f"Invalid header: b'Authorization : Bearer {key}'")
    except ValueError:
        logging.getLogger("aiohttp.server").exception("Error handling request")
    err = capsys.readouterr().err
    assert "Invalid header" in err
    assert key not in err


def test_under_launchd_the_log_is_bounded(home, monkeypatch, capsys):
    monkeypatch.setenv(LOG_FILE_VARIABLE, str(home / "logs/mtplxd.log"))
    monkeypatch.setattr(logs, "MAX_LOG_BYTES", 5000)
    logs.configure_logging(daemon=True)
    for number in range(50):
        structlog.get_logger().info("line", number=number, text="x" * 100_000)

    sizes = [path.stat().st_size for path in (home / "logs").iterdir()]
    assert len(sizes) == logs.OLD_LOGS_KEPT + 1
    assert max(sizes) <= 5000
    assert json.loads((home / "logs/mtplxd.log").read_text().splitlines()[-1])["number"] == 49
    assert capsys.readouterr().err == ""


def test_under_launchd_a_restart_loop_cannot_fill_the_disk(home):
    crashes = home / "stderr.log"
    crashes.write_bytes(b"x" * (logs.MAX_LOG_BYTES + 1))
    variables = {**os.environ, LOG_FILE_VARIABLE: str(home / "mtplxd.log")}
    with crashes.open("ab") as stderr:
        command = [sys.executable, "-m", "mtplxd", "serve", "--port=x"]
        assert subprocess.run(command, stderr=stderr, env=variables).returncode == 2
    assert crashes.read_text().startswith("mtplxd: --port must be")
