"""What happens around a daemon over weeks: leaked connections, deleted files, tight limits."""

import gzip
import json
import resource
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest
from structlog.testing import capture_logs

from mtplxd.api import limits, server
from mtplxd.client import APIError
from mtplxd.host.descriptors import descriptor_limit
from mtplxd.host.socket import claim_socket, is_listening
from mtplxd.schema.routes import CHAT
from tests.support.daemon import HELLO, Gate, running_daemon, wait_until
from tests.support.models import tiny_model

TEXT = "Hello from the script."
HALF_A_BODY = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{{".encode()


@pytest.fixture(autouse=True)
def attentive(monkeypatch):
    monkeypatch.setattr(server, "WATCH_SECONDS", 0.02)


@pytest.fixture
def connect():
    def connect(daemon, count, first_bytes=b""):
        peers = [held.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(count)]
        for peer in peers:
            wait_until(lambda peer=peer: not peer.connect_ex(str(daemon.socket)))
            with suppress(ConnectionError):
                peer.sendall(first_bytes)
            peer.setblocking(False)
        return peers

    with ExitStack() as held:
        yield connect


def still_open(peers):
    def is_open(peer):
        try:
            return bool(peer.recv(1000))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    return sum(map(is_open, peers))


def answer(daemon):
    return daemon.client.chat_completion(HELLO)["choices"][0]["message"]["content"]


def test_silent_connections_give_way_and_a_running_reply_does_not(daemon, model, connect):
    if descriptor_limit() < 4096:
        pytest.skip("The test itself needs more open files.")
    model.before_pass = gate = Gate()
    running = daemon.send("POST", CHAT, {"messages": HELLO})
    gate.wait_until_held()
    silent = connect(daemon, 2100)
    assert daemon.client.health().status == "ready"
    assert still_open(silent) < limits.CONNECTIONS
    assert (still_open(silent[:100]), still_open(silent[-100:])) == (0, 100)
    gate.open()
    assert TEXT.encode() in running.getresponse().read()


@pytest.mark.parametrize("first_bytes", [b"", b"GET /health HTTP/1.1\r\nHo"])
def test_idle_connections_are_closed(daemon, connect, monkeypatch, first_bytes):
    monkeypatch.setattr(limits, "IDLE_SECONDS", 0.05)
    peers = connect(daemon, 3, first_bytes)
    wait_until(lambda: not still_open(peers))


def test_bodies_that_never_end_cannot_hold_every_place(daemon, connect, monkeypatch):
    monkeypatch.setattr(limits, "SLOW_BODY_SECONDS", 0.05)
    peers = connect(daemon, limits.OPEN_COMPLETIONS, HALF_A_BODY)
    wait_until(lambda: still_open(peers) == limits.SLOW_BODIES)
    assert answer(daemon) == TEXT


def test_the_rest_of_a_packed_body_is_not_unpacked(daemon):
    packed = gzip.compress(bytes(5 * limits.BODY_BYTES), 1)
    head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(packed)}"
    with socket.socket(socket.AF_UNIX) as peer:
        peer.connect(str(daemon.socket))
        with suppress(ConnectionError):
            peer.sendall(f"{head}\r\nContent-Encoding: gzip\r\n\r\n".encode() + packed)
        assert b" 413 " in peer.recv(1000)
        peer.setblocking(False)
        wait_until(lambda: not still_open([peer]), seconds=5)
    small = gzip.compress(json.dumps({"messages": HELLO}).encode())
    assert TEXT in daemon.fetch("POST", CHAT, small, {"Content-Encoding": "gzip"}).text


def test_accepting_goes_on_after_the_descriptors_have_run_out(daemon):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    with capture_logs() as logs, socket.socket(socket.AF_UNIX) as early:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, before[1]))
            early.connect(str(daemon.socket))
            wait_until(lambda: "Too many open files" in str(logs))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, before)
        assert daemon.fetch("GET", "/health").status == 200
        if sys.platform == "linux":  # macOS drops a connection that it had no descriptor for.
            early.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            assert b" 200 " in early.recv(100)


@pytest.mark.parametrize("folder_too", [False, True])
def test_a_deleted_socket_comes_back(model, home, folder_too):
    with running_daemon(model.load, socket=home / "run/d.sock") as daemon:
        if folder_too:
            daemon.socket.parent.rename(home / "gone")
        else:
            daemon.socket.unlink()
        wait_until(lambda: is_listening(daemon.socket))
        assert answer(daemon) == TEXT
    assert not daemon.socket.exists()


def test_a_socket_that_another_has_taken_is_reported_once_and_awaited(model, home):
    for name in ("ours", "theirs"):
        (home / name).mkdir()
        (home / f"to-{name}").symlink_to(name)
    with running_daemon(model.load, socket=home / "to-ours/d.sock") as daemon:
        with capture_logs() as logs, claim_socket(home / "theirs/d.sock") as rival:
            (home / "to-theirs").replace(home / "to-ours")
            wait_until(lambda: logs)
            assert not rival.renew()
            assert ["already running" in line["reason"] for line in logs] == [True]
        wait_until(lambda: is_listening(daemon.socket))
        assert answer(daemon) == TEXT


def test_the_settings_show_the_port_that_was_bound(daemon):
    assert daemon.url.endswith(f":{daemon.client.settings().values()['port']}")


def test_a_folder_that_is_away_for_one_request_fails_that_request(tmp_path):
    tiny = tiny_model(tmp_path)
    with running_daemon(model=tiny.folder, idle_unload_seconds=0.01) as daemon:
        wait_until(lambda: daemon.client.health().status == "unloaded")
        shutil.move(tiny.folder, tmp_path / "away")
        with pytest.raises(APIError, match="There is no folder"):
            daemon.client.completion("Hi", max_tokens=2)
        shutil.move(tmp_path / "away", tiny.folder)
        reply = daemon.client.completion("Hi", max_tokens=2, ignore_eos=True)
        assert (reply["usage"]["completion_tokens"], daemon.error) == (2, None)


def test_a_low_limit_on_open_files_is_enough(tmp_path):
    command = [sys.executable, "-m", "mtplxd", "generate", "Hi", "--max-tokens", "2", "--model"]
    limited = [
        "sh",
        "-c",
        'ulimit -n 1024 && exec "$@"',
        "sh",
        *command,
        tiny_model(tmp_path).folder,
    ]
    done = subprocess.run(limited, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr
