"""Each way of starting the daemon, run for real: no terminal, a bare environment, `/` as folder."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from mtplxd import paths
from mtplxd.cli import main
from mtplxd.client import APIError, MTPLXClient
from mtplxd.controller.store import Profile, Store
from mtplxd.host.hardware import detect
from mtplxd.host.service import service_manager
from mtplxd.host.service.launch import key_file
from mtplxd.host.socket import is_listening
from mtplxd.loader.loading import load_model
from mtplxd.settings import Settings, save_settings
from tests.support.daemon import wait_until
from tests.support.models import tiny_model

KEY = "hunter2"


@pytest.fixture
def saved(home, monkeypatch):
    """Saved settings and a tune result, in a folder whose name needs quoting."""
    folder = home / "a b%h&$x"
    monkeypatch.setenv("MTPLX_HOME", str(folder))
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    tiny_model(folder, head=True, max_position_embeddings=100_000)
    chosen = {"head": str(folder / "head"), "quantize": "none"}
    save_settings({**chosen, "adaptive_policy": "none", "context_drafts": "off"})
    info = load_model(Settings(model=str(folder / "model"), **chosen)).info
    profile = Profile(
        **dict.fromkeys(["created", "model", "head", "quantization", "hardware"], "test"),
        depth=5,
        plain_seconds=0.01,
        round_cost=[1 + depth / 10 for depth in range(7)],
        acceptance=[0.9] * 6,
        ruled_out=[],
    )
    Store(info, detect(info.backend)).save_profile(profile)
    return folder


def command_and_variables(way, folder, monkeypatch, capsys):
    flags = ["--model", str(folder / "model"), "--port", "0"]
    variables = {"MTPLX_DRAFT_TOP_P": "0.9", "MTPLX_API_KEY": KEY}
    if way == "by hand":
        command = [sys.executable, "-m", "mtplxd", "server", "start", *flags]
        return command, {**variables, "MTPLX_HOME": str(folder)}
    with monkeypatch.context() as shell:
        for name, value in variables.items():
            shell.setenv(name, value)
        capsys.readouterr()
        assert main(["service", "install", "--dry-run", "--manager", way, *flags]) == 0
    manager = service_manager(way)
    paths.write_atomically(manager.file, capsys.readouterr().out)
    paths.write_atomically(key_file(), KEY)
    launch = manager.installed()
    return launch.command, launch.variables


@contextmanager
def started(command, variables, output):
    with output.open("ab") as file:
        process = subprocess.Popen(
            command,
            env={"PATH": "/usr/bin:/bin:/usr/sbin:/sbin", **variables},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        path = paths.socket_path(Settings())
        wait_until(lambda: is_listening(path) or process.poll() is not None)
        assert process.poll() is None, output.read_text()
        yield process
    finally:
        process.kill()
        process.wait()
        print(output.read_text(), file=sys.stderr)  # pytest shows it if the test fails.


@pytest.mark.parametrize("way", ["by hand", "systemd", "launchd"])
def test_it_serves_with_what_was_saved_and_stops_cleanly(way, saved, home, monkeypatch, capsys):
    command, variables = command_and_variables(way, saved, monkeypatch, capsys)
    output, path = home / "output", paths.socket_path(Settings())
    with started(command, variables, output):
        pass  # SIGKILL leaves a dead socket behind.
    assert path.exists()

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(home / "notify"))
        manager.settimeout(120)
        variables |= {"NOTIFY_SOCKET": str(home / "notify"), "WATCHDOG_USEC": "120000000"}
        with started(command, variables, output) as daemon:
            heard = [manager.recv(1000)]
            while not heard[-1].startswith(b"STATUS=Serving"):
                heard.append(manager.recv(1000))
            assert {b"READY=1", b"WATCHDOG=1"} <= set(heard)

            assert main(["status", "--json"]) == 0
            status = json.loads(capsys.readouterr().out)
            names = ("model", "draft_top_p", "context_drafts")
            assert [(status["settings"][name], status["sources"][name]) for name in names] == [
                (str(saved / "model"), "flag"),
                (0.9, "variable"),
                (False, "file"),
            ]
            assert status["sources"]["api_key"] == "variable"
            control = status["draft_control"]
            assert (control["default"], control["source"]) == (5, "tuned")
            client = MTPLXClient()
            usage = client.completion("a secret prompt", max_tokens=20, ignore_eos=True)["usage"]
            assert sum(drafted > 0 for drafted in usage["drafted_by_depth"]) == 5

            reply = client.stream_completion("Hi", max_tokens=90_000, ignore_eos=True)
            next(reply)
            daemon.terminate()
            with pytest.raises(APIError, match="shutting down"):
                list(reply)
            assert daemon.wait(timeout=5) == 0
    assert not path.exists()

    log = (paths.log_dir() / "mtplxd.log" if way == "launchd" else output).read_text()
    records = [json.loads(line) for line in log.splitlines()]
    assert any("draft_block_size=5 source=tuned" in record["event"] for record in records)
    assert any("request_id" in record for record in records)
    assert KEY not in log
    assert "secret prompt" not in log
