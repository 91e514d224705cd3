"""The fan tool and sudo are stand-ins on a PATH of their own."""

import signal
import subprocess
import sys

import pytest

from mtplxd.host.power import max_fans


@pytest.fixture
def calls(tmp_path, monkeypatch):
    for name in ("sudo", "thermalforge"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho "$*" >> {tmp_path}/calls\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    return lambda: (tmp_path / "calls").read_text().splitlines()


def test_the_fans_are_released_after_an_error(calls):
    with pytest.raises(KeyError), max_fans(pytest.fail):
        assert calls() == ["-n thermalforge max"]
        raise KeyError
    assert calls() == ["-n thermalforge max", "-n thermalforge auto"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_the_fans_are_released_after_a_signal(calls, number):
    script = (
        "import signal\nfrom mtplxd.host.power import max_fans\n"
        f"signal.signal({number}, signal.SIG_DFL)\n"
        f"with max_fans(print): signal.raise_signal({number})"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 128 + number
    assert calls()[-1] == "-n thermalforge auto"


@pytest.mark.parametrize("words", ["not installed", "a password is required"])
def test_without_the_tool_or_the_right_to_run_it_the_work_goes_on(calls, tmp_path, words):
    (tmp_path / "sudo").write_text("#!/bin/sh\necho a password is required >&2\nexit 1\n")
    if words == "not installed":
        (tmp_path / "thermalforge").unlink()
    said = []
    with max_fans(said.append):
        said.append("working")
    assert words in said[0]
    assert said[1:] == ["working"]
