"""The daemon as a process: signals, exit statuses and what systemd hears."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from mtplxd.cli import main
from mtplxd.client import APIError, MTPLXClient, NotRunningError
from mtplxd.schema.routes import COMPLETIONS
from tests.support.daemon import HELLO, wait_until
from tests.support.models import tiny_model

HANGING_DAEMON = """
import sys, time
from mtplxd.api import server
from mtplxd.cli import main
from mtplxd.loader import engines
from tests.support.scripted import ScriptedModel

model, create = ScriptedModel(), engines.create_engine
model.before_pass = lambda tokens: time.sleep(600)
options = {"load": model.load, "stuck_seconds": float(sys.argv[1])}
engines.create_engine = lambda *args, load: create(*args, **options)
server.EXIT_DEADLINE_SECONDS, server.WATCH_SECONDS = 0.7, 0.05
sys.exit(main(["serve"]))
"""

# Its limits are a second or two, so that a pause of three is a long one.
IMPATIENT_DAEMON = """
import sys
from mtplxd.api import limits, server
from mtplxd.chat.grammar import sandbox
from mtplxd.cli import main
from mtplxd.host import stopwatch
from mtplxd.loader import engines
from tests.support.scripted import ScriptedModel

model, create = ScriptedModel('{"a": "%s"}' % ("x" * 200)), engines.create_engine
model.delay, fork = 0.005, sandbox.Zygote.fork
engines.create_engine = lambda *args, load: create(*args, load=model.load, stuck_seconds=2)
sandbox.Zygote.fork = lambda self: (fork(self), setattr(sandbox, "STALLED_SECONDS", 2))[0]
stopwatch._LONGEST_GAP_SECONDS, server.WATCH_SECONDS = 0.1, 0.05
limits.IDLE_SECONDS = limits.CLIENT_SECONDS = 2
sys.exit(main(["serve"]))
"""


@contextmanager
def started(*arguments, **variables):
    def ready():
        assert process.poll() is None, process.stderr.read()
        with suppress(NotRunningError):
            return MTPLXClient().health().status == "ready"

    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            wait_until(ready, seconds=120)
            yield process
        finally:
            process.kill()


def test_serve_replaces_a_stale_socket_keeps_a_live_one_and_stops_cleanly(home, tmp_path, capsys):
    tiny = tiny_model(tmp_path, head=True)
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(home / "mtplxd.sock"))
    command = ["server", "start", "--model", str(tiny.folder), "--head", str(tiny.head)]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(home / "notify"))
        systemd.settimeout(30)
        variables = {"NOTIFY_SOCKET": str(home / "notify"), "WATCHDOG_USEC": "600000000"}
        with started("-m", "mtplxd", *command, **variables) as process:
            assert main(command) == 1
            assert "already running" in capsys.readouterr().err

            events = MTPLXClient().events()
            chunks = MTPLXClient().stream_chat_completion(HELLO, ignore_eos=True)
            next(events), next(chunks), next(chunks)
            assert (main(["stop"]), capsys.readouterr().out) == (0, "Stopped the daemon.\n")
            with pytest.raises(APIError, match="shutting down"):
                list(chunks)
            assert list(events)[-1].stats.status == "stopped"
            output, log = process.communicate(timeout=30)
        heard = list(iter(lambda: systemd.recv(1000).decode(), "STOPPING=1"))

    assert (process.returncode, output) == (0, "")
    assert not (home / "mtplxd.sock").exists()
    assert heard[0] == "READY=1"
    assert {"WATCHDOG=1", f"STATUS=Serving {tiny.folder}"} <= set(heard)
    assert "draft_block_size=" in log
    assert [json.loads(line)["event"] for line in log.splitlines()][-1] == "stopped"


@pytest.mark.parametrize("ending", ["sigterm", "stuck"])
def test_an_engine_that_hangs_cannot_keep_the_process_alive(home, ending):
    with started("-c", HANGING_DAEMON, "600" if ending == "sigterm" else "0.1") as process:
        chunks = MTPLXClient().stream_chat_completion(HELLO)
        next(chunks)
        if ending == "sigterm":
            wait_until(lambda: MTPLXClient().stats().active_requests)
            process.send_signal(signal.SIGTERM)
        with pytest.raises(APIError, match="shutting down"):
            list(chunks)
        log = process.communicate(timeout=30)[1]
    assert process.returncode == (0 if ending == "sigterm" else 1)
    assert ("stuck" in log) == (ending == "stuck")
    assert not (home / "mtplxd.sock").exists()


def test_a_missing_model_is_one_line_and_a_failure(home, capsys):
    assert main(["serve", "--model", str(home / "absent")]) != 0
    errors = capsys.readouterr().err
    assert errors.splitlines()[-1].startswith("mtplxd: ")
    assert "absent" in errors
    assert "Traceback" not in errors
    assert not (home / "mtplxd.sock").exists()


def test_a_pause_counts_against_no_step_sandbox_or_connection(home):
    body = json.dumps({"prompt": "a", "max_tokens": 1})
    request = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    with started("-c", IMPATIENT_DAEMON) as process, ExitStack() as held:
        schema = {"type": "json_object"}
        chunks = MTPLXClient().stream_chat_completion(HELLO, response_format=schema)
        deltas = (choice["delta"].get("content") for each in chunks for choice in each["choices"])
        texts = filter(None, deltas)
        first, daemon = next(texts), psutil.Process(process.pid)
        # Clients are paused too: before a request, in its headers, and in its body.
        peers = {sent: held.enter_context(socket.socket(socket.AF_UNIX)) for sent in (0, 9, -9)}
        for sent, peer in peers.items():
            peer.connect(str(home / "mtplxd.sock"))
            peer.sendall(request[:sent].encode())
        # The daemon is paused in a step, as it waits for its sandbox, and is the first to wake.
        for each, seconds in ((sandbox := daemon.children(recursive=True)[-1], 0.3), (daemon, 3)):
            each.suspend()
            time.sleep(seconds)
        for each in (daemon, sandbox):
            each.resume()
            time.sleep(0.3)
        for sent, peer in peers.items():
            peer.sendall(request[sent:].encode())
        assert [peer.recv(15) for peer in peers.values()] == [b"HTTP/1.1 200 OK"] * 3
        assert json.loads(first + "".join(texts)) == {"a": "x" * 200}
        assert MTPLXClient().health().status == "ready"
