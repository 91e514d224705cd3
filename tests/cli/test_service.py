"""The service's verbs, against stand-ins for the managers."""

import json
import sys

import pytest

from mtplxd import paths
from mtplxd.cli import main
from mtplxd.cli.daemon import service
from mtplxd.host.service import service_manager
from mtplxd.host.service.launch import key_file
from tests.support.services import Machine


@pytest.fixture(params=["systemd", "launchd"])
def machine(request, home, monkeypatch):
    machine = Machine(home, request.param, monkeypatch)
    monkeypatch.setattr(service, "is_listening", lambda _: machine.active and not machine.crashed)
    return machine


def verb(*words: str) -> int:
    return main(["service", *words])


def test_from_install_to_uninstall(machine, capsys):
    file = service_manager().file
    assert verb("install", "--api-key", "hunter2", "--depth", "2") == 0
    assert "--draft-block-size=2" in capsys.readouterr().out
    assert machine.active
    assert any(call.startswith("enable") for call in machine.calls())
    assert file.stat().st_mode & 0o777 == 0o644
    assert (key_file().read_text(), key_file().stat().st_mode & 0o777) == ("hunter2\n", 0o600)

    assert verb("install", "--depth", "1") == 0
    assert service_manager().installed().flags == ["--draft-block-size=1"]
    for word, active in [("stop", 0), ("stop", 0), ("start", 1), ("start", 1), ("restart", 1)]:
        assert (verb(word), machine.active) == (0, active), word

    assert verb("uninstall") == 0
    assert not (machine.active or file.exists() or key_file().exists())
    assert verb("uninstall") == 0


def test_each_verb_says_how_to_install(machine, capsys):
    for word in ("start", "stop", "restart", "status"):
        assert verb(word) == 1
        assert "mtplxd service install" in "".join(capsys.readouterr())


def test_status_tells_an_active_service_from_an_answering_daemon(machine, capsys):
    verb("install")
    capsys.readouterr()
    assert verb("status", "--json") == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["installed"], report["active"], report["daemon"]) == (True, True, None)


def test_restart_with_a_wrong_config_leaves_the_daemon_running(machine, monkeypatch, capsys):
    verb("install")
    paths.write_atomically(paths.config_file(), "port = -1")
    monkeypatch.delenv("MTPLX_HOME")  # It is the service's config that counts, not this shell's.
    before = len(machine.calls())
    assert verb("restart") == 2
    assert "port must be" in capsys.readouterr().err
    assert set(machine.calls()[before:]) <= {"show-environment", "print", "kill"}


def test_a_service_that_keeps_crashing_is_not_active(machine, capsys):
    verb("install")
    machine.crash()
    assert verb("status") == 1
    assert "not active" in capsys.readouterr().out
    assert verb("start") == 0
    assert service_manager().is_active()
    machine.crash()
    assert verb("uninstall") == 0
    assert not machine.active


def test_a_daemon_started_by_hand_is_left_alone(machine, monkeypatch, capsys):
    monkeypatch.setattr(service, "is_listening", lambda _: True)
    assert verb("install") == 1
    assert "started by hand" in capsys.readouterr().err
    assert not service_manager().file.exists()


def test_with_no_manager_nothing_is_written(machine, capsys):
    machine.fail("show-environment")
    machine.fail("print")
    assert verb("install") == 1
    assert "mtplxd serve" in capsys.readouterr().err
    assert not service_manager().file.exists()


def test_a_managers_refusal_is_passed_on(machine, capsys):
    machine.fail("enable")
    assert verb("install") == 1
    assert "failed: Job failed" in capsys.readouterr().err


def test_a_service_that_never_listens_is_a_failure(machine, monkeypatch, capsys):
    monkeypatch.setattr(service, "is_listening", lambda _: False)
    monkeypatch.setattr(service, "_START_SECONDS", 0)
    assert verb("install") == 1
    assert "mtplxd service logs" in capsys.readouterr().err


def test_a_removed_python_or_a_damaged_file_is_named(machine, monkeypatch, capsys):
    monkeypatch.setattr(sys, "executable", "/gone/python")
    verb("install")
    assert verb("restart") == 1
    assert "/gone/python, which is gone" in capsys.readouterr().err
    service_manager().file.write_text("<?xml")
    assert verb("restart") == 1
    assert "is damaged" in capsys.readouterr().err


def test_logs_shows_the_services_last_lines(machine, monkeypatch, capfd):
    verb("install")
    journalctl = machine.bin / "journalctl"
    journalctl.write_text('#!/bin/sh\necho "$@"\n')
    journalctl.chmod(0o700)
    paths.write_atomically(paths.log_dir() / "mtplxd.log", "one\ntwo\nthree\n")
    monkeypatch.delenv("MTPLX_HOME")
    assert verb("logs", "-n", "2") == 0
    expected = {"launchd": "two\nthree\n", "systemd": "--lines=2\n"}[machine.manager]
    assert capfd.readouterr().out.endswith(expected)
