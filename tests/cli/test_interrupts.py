"""Ctrl-C ends a command that could otherwise not end at all."""

import os
import signal
import subprocess
import sys
import threading

import pytest

from mtplxd.host import interrupts
from tests.support import hub
from tests.support.models import tiny_model

# The sleep stands for a pass on the main thread, during which no Python handler can run.
DEAF_COMMAND = """
import signal, sys, time
from mtplxd import cli
from mtplxd.cli.daemon import status

def run(args):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    print("deaf", flush=True)
    time.sleep(600)

status.status, sys.argv[1:] = run, ["status"]
sys.exit(cli.main())
"""


def started(*arguments, **variables):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A shell's background job passes on an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def interrupt(process):
    process.send_signal(signal.SIGINT)
    try:
        errors = process.communicate(timeout=20)[1]
    finally:
        process.kill()
    assert b"Traceback" not in errors
    return process.returncode


@pytest.mark.parametrize(("command", "status"), [(["generate", "Hi"], 130), (["serve"], 0)])
def test_during_a_download_that_never_ends(tmp_path, monkeypatch, command, status):
    downloading, over, send = threading.Event(), threading.Event(), hub._Handler._send

    def stall(handler, *reply):
        if handler.command == "GET" and handler.path.endswith(".safetensors"):
            downloading.set()
            return over.wait()
        return send(handler, *reply)

    monkeypatch.setattr(hub._Handler, "_send", stall)
    with hub.local_hub(tmp_path / "unused") as server:
        server.repositories["some/model"] = tiny_model(tmp_path).folder
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_CACHE": str(tmp_path / "hf/hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DOWNLOAD_TIMEOUT": "600",
        }
        with started("-m", "mtplxd", *command, "--model", "some/model", **variables) as process:
            try:
                assert downloading.wait(120)
                assert interrupt(process) == status
            finally:
                process.kill()
                over.set()


def test_while_the_main_thread_cannot_hear_it():
    with started("-c", DEAF_COMMAND) as process:
        assert process.stdout.readline() == b"deaf\n"
        assert interrupt(process) == 130


def test_sigterm_is_an_interrupt_only_while_there_is_something_to_save():
    with pytest.raises(interrupts.Terminated), interrupts.saving_on_interrupt(1):
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
