"""What `service install` writes."""

import json
import os
import plistlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mtplxd import paths
from mtplxd.cli import main
from mtplxd.host.service import service_manager
from mtplxd.host.service.launch import Launch
from tests.support.services import Machine

ANALYZE = shutil.which("systemd-analyze")
AWKWARD = ["plain", "a b", "100%h", "R&D <x>", "$HOME ${x}", 'o\'b "q" \\n', "日本; #"]


@pytest.fixture(params=["systemd", "launchd"])
def machine(request, home, monkeypatch):
    return Machine(home, request.param, monkeypatch)


def dry_run(capsys, *flags):
    assert main(["service", "install", "--dry-run", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.skipif(not ANALYZE, reason="needs systemd-analyze")
@pytest.mark.parametrize("name", AWKWARD)
def test_systemd_accepts_the_unit(home, name):
    python = home / name / "python"
    python.parent.mkdir()
    python.symlink_to(sys.executable)
    launch = Launch(str(python), [f"--model={python.parent}"], {"MTPLX_HOME": str(python.parent)})
    (home / "mtplxd.service").write_text(service_manager("systemd").render(launch))
    result = subprocess.run(
        [ANALYZE, "--user", "verify", "--recursive-errors=no", "./mtplxd.service"],
        cwd=home,
        env={"XDG_RUNTIME_DIR": str(home), "HOME": str(home)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "mtplxd.service" not in result.stderr


def test_the_unit_escapes_what_systemd_would_expand():
    launch = Launch("/a b/python", ['--model=/5% $x "q" \\'], {"HF_HOME": "/5% $x"})
    lines = service_manager("systemd").render(launch).splitlines()
    assert r'ExecStart="/a b/python" "-m" "mtplxd" "serve" "--model=/5%% $$x \"q\" \\"' in lines
    assert 'Environment="HF_HOME=/5%% $x"' in lines
    assert {"Type=notify", "WatchdogSec=120", "RestartPreventExitStatus=2"} <= set(lines)


def test_the_plist_has_what_launchd_needs(home):
    launch = Launch("/a & b/python", ["--port=1"], {"HF_HOME": "/<x>"})
    job = plistlib.loads(service_manager("launchd").render(launch).encode())
    assert job["ProgramArguments"] == ["/a & b/python", "-m", "mtplxd", "serve", "--port=1"]
    assert job["EnvironmentVariables"] == {
        "HF_HOME": "/<x>",
        "MTPLXD_LOG_FILE": f"{home}/logs/mtplxd.log",
    }
    assert job["Label"] == service_manager("launchd").file.stem
    assert job["StandardErrorPath"] == f"{home}/logs/stderr.log"
    assert (job["ProcessType"], job["Umask"]) == ("Interactive", 0o077)
    assert job["KeepAlive"] == {"SuccessfulExit": False}
    assert job["ThrottleInterval"] >= 10


@pytest.mark.parametrize("name", AWKWARD)
def test_an_installed_file_reads_back(machine, name):
    launch = Launch(f"/{name}/python", [f"--model=/{name}"], {"MTPLX_HOME": f"/{name}"})
    manager = service_manager()
    paths.write_atomically(manager.file, manager.render(launch))
    installed = manager.installed()
    assert installed.command == launch.command
    assert installed.variables["MTPLX_HOME"] == f"/{name}"


def test_flags_and_variables_are_kept_with_absolute_paths(machine, monkeypatch, capsys):
    (machine.home / "model").mkdir()
    monkeypatch.chdir(machine.home)
    monkeypatch.setenv("MTPLX_HOME", "state")
    monkeypatch.setenv("MTPLX_DRAFT_TOP_P", "0.9")
    monkeypatch.setenv("MTPLX_HEAD", "org/head")
    monkeypatch.setenv("MTPLX_FOREIGN", "theirs")
    report = dry_run(capsys, "--model", "model", "--depth", "auto", "--no-context-drafts")

    assert set(report["kept"]) >= {
        f"--model={Path.cwd()}/model",
        "--draft-block-size=auto",
        "--context-drafts=off",
        "MTPLX_DRAFT_TOP_P=0.9",
        "MTPLX_HEAD=org/head",
        f"MTPLX_HOME={Path.cwd()}/state",
    }
    assert "theirs" not in report["content"]
    assert "MTPLX_FOREIGN" in " ".join(report["notes"])
    assert os.listdir(machine.home) == ["model"]  # noqa: PTH208
    assert machine.calls() == []


def test_a_dry_run_prints_only_the_file(machine, capsys):
    content = dry_run(capsys, "--port=1")["content"]
    assert main(["service", "install", "--dry-run", "--port=1"]) == 0
    out, err = capsys.readouterr()
    assert out == content
    assert "--port=1" in err


def test_no_secret_is_in_the_file_or_the_report(machine, monkeypatch, capsys):
    monkeypatch.setenv("MTPLX_API_KEY", "hunter2")
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    monkeypatch.setenv("HTTPS_PROXY", "http://me:hunter2@proxy.invalid")
    for flags in ([], ["--api-key", "hunter2"]):
        report = dry_run(capsys, *flags)
        assert "hunter2" not in json.dumps(report)
        assert "service-api-key" in report["content"]


@pytest.mark.parametrize(
    ("flags", "config", "cause"),
    [
        (["--depth", "many"], "", "--draft-block-size must be"),
        (["--host", "0.0.0.0", "--port", "1"], "", "requires api_key"),
        (["--model", "./missing"], "", "neither a folder nor a hub id"),
        (["--socket", "/" + "x" * 200], "", "shorter"),
        ([], "top_kk = 1", "Did you mean top_k"),
        ([], 'model = "m"', "relative path"),
    ],
)
def test_a_wrong_setting_installs_nothing(machine, monkeypatch, capsys, flags, config, cause):
    monkeypatch.chdir(machine.home)
    paths.write_atomically(paths.config_file(), config)
    assert main(["service", "install", *flags]) == 2
    assert cause in capsys.readouterr().err
    assert not service_manager().file.exists()


def test_a_newline_cannot_add_a_directive(machine, monkeypatch, capsys):
    monkeypatch.setenv("HF_HOME", "/x\nExecStartPre=/bin/false")
    assert main(["service", "install", "--dry-run"]) == 2
    assert "HF_HOME holds a character" in capsys.readouterr().err
