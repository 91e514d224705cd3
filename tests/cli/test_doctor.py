import json
import sys

import pytest

from mtplxd import cpu, paths
from mtplxd.cli import main
from mtplxd.host.service import service_manager
from mtplxd.host.service.launch import Launch
from mtplxd.host.socket import claim_socket
from mtplxd.models.backend import current_backend
from mtplxd.settings import Settings
from mtplxd.tuning.selftest import SelfTest
from tests.support.daemon import running_daemon
from tests.support.models import tiny_model
from tests.support.services import Machine


@pytest.fixture(autouse=True)
def machine(home, monkeypatch):
    return Machine(home, service_manager().name, monkeypatch)


@pytest.fixture
def examine(capsys):
    def examine(*flags):
        capsys.readouterr()
        status = main(["doctor", "--json", *flags])
        report = json.loads(capsys.readouterr().out)
        assert status == (0 if report["ok"] else 1)
        return report | {c["name"]: f"{c['status']}: {c['detail']}" for c in report["checks"]}

    return examine


def test_a_fresh_machine_passes_and_nothing_is_written(examine, machine):
    report = examine("--depth", "2")
    assert report["ok"]
    assert report["backend"].startswith(f"ok: {current_backend().name}")
    assert "draft_block_size=2 (flag)" in report["config"]
    assert "mtplxd serve" in report["daemon"]
    assert list(machine.home.iterdir()) == []


def test_a_wrong_config_fails_and_the_other_checks_still_run(examine):
    paths.write_atomically(paths.config_file(), "top_kk = 1")
    report = examine("--self-test")
    assert [c["name"] for c in report["checks"] if c["status"] == "failed"] == ["config"]
    assert "Did you mean top_k" in report["config"]
    assert (report["ok"], report["daemon"][:2], report["self_test"]) == (False, "ok", None)


def test_a_readable_key_is_a_warning_and_is_not_shown(examine):
    paths.write_atomically(paths.config_file(), 'api_key = "hunter2"', mode=0o644)
    assert examine()["config"].startswith("warning: Other users can read")
    paths.config_file().chmod(0o600)
    assert examine()["config"].startswith("ok")
    assert "hunter2" not in str(examine())


def test_a_file_where_the_state_folder_should_be(examine):
    paths.state_dir().touch()
    assert "is not a folder you can write" in examine()["paths"]


def test_missing_kernels_are_a_warning_with_the_fix(examine, monkeypatch):
    if current_backend().on_gpu:
        pytest.skip("A GPU needs no native kernels.")
    monkeypatch.setattr(cpu, "unavailable_reason", lambda: "Install a compiler.")
    report = examine()
    assert (report["ok"], report["kernels"]) == (True, "warning: Install a compiler.")


@pytest.mark.parametrize(
    ("python", "finding"), [(sys.executable, "warning: Installed but"), ("/gone", "failed: The")]
)
def test_a_stopped_or_orphaned_service(examine, python, finding):
    manager = service_manager()
    launch = Launch(python, [], {"MTPLX_HOME": str(paths.state_dir())})
    paths.write_atomically(manager.file, manager.render(launch))
    assert examine()["service"].startswith(finding)


def test_a_daemon_without_its_socket_is_a_failure(examine):
    with claim_socket(paths.socket_path(Settings())) as claim:
        claim.path.unlink()
        assert examine()["daemon"].startswith("failed: A daemon runs, but not on")


def test_a_daemon_of_another_version_needs_a_restart(examine, home, monkeypatch):
    with running_daemon(model=tiny_model(home).folder):
        assert "ready" in examine()["daemon"]
        monkeypatch.setattr("mtplxd.__version__", "99.0")
        assert "service restart" in examine()["daemon"]


def test_the_model_is_the_running_daemons_unless_a_flag_names_another(examine, home):
    folder = tiny_model(home).folder
    with running_daemon(model=folder):
        assert f": {folder}: " in examine()["model"]
        assert "org/other will be downloaded" in examine("--model", "org/other")["model"]


def test_the_self_test_is_reported_and_decides_the_status(examine, home, monkeypatch, capsys):
    flags = ["--self-test", "--model", str(tiny_model(home).folder)]
    report = examine(*flags)
    assert (report["ok"], report["self_test"]["model"]["backend"]) == (True, current_backend().name)

    monkeypatch.setattr(SelfTest, "passed", False)
    assert main(["doctor", *flags]) == 1
    assert "self-test: FAILED" in capsys.readouterr().out


@pytest.mark.skipif(not current_backend().native, reason="needs the native CPU kernels")
def test_a_models_slow_parts_are_named(tmp_path, capsys):
    main(["doctor", "--model", str(tiny_model(tmp_path, model_type="gemma2").folder)])
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.split()[1] == "model")
    assert line.startswith("warning") and "attention layers run on MLX's slow" in line


def test_a_listed_model_that_is_not_here_is_a_warning(tmp_path, capsys):
    def finding(models):
        main(["doctor", "--json", "--model", here, "--models", models])
        checks = json.loads(capsys.readouterr().out)["checks"]
        return next((c["status"], c["detail"]) for c in checks if c["name"] == "models")

    here = str(tiny_model(tmp_path).folder)
    assert finding(here) == ("ok", here)
    status, detail = finding(f"{here},org/absent")
    assert (status, "mtplxd models pull org/absent" in detail) == ("warning", True)
