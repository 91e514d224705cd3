"""docs/api.md is true: its examples run, and its names, routes and limits exist."""

import importlib
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from mtplxd.api import limits
from tests.support.models import tiny_model

MANUAL = (Path(__file__).parents[2] / "docs/api.md").read_text()
DIALECTS = (Path(__file__).parents[2] / "docs/dialects.md").read_text()
EXAMPLES = re.findall(r"^```(\w+)\n(.*?)^```", MANUAL, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(("language", "code"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_runs(daemon, language, code, monkeypatch, tmp_path, capsys):
    code = code.replace("http://127.0.0.1:8000", daemon.url)
    monkeypatch.setenv("MTPLX_SOCKET", str(daemon.socket))
    monkeypatch.setenv("no_proxy", "localhost,127.0.0.1")
    if "generate(" in code:
        monkeypatch.setenv("MTPLX_MODEL", str(tiny_model(tmp_path).folder))
    capsys.readouterr()
    if language == "python":
        exec(code, {})
        output = capsys.readouterr().out
    elif shutil.which("curl"):
        command = code.replace("curl ", "curl --fail ")
        output = subprocess.check_output(["sh", "-c", command], text=True)
    else:
        pytest.skip("curl is not installed")
    assert output.strip()
    assert '"error"' not in output
    assert bool(daemon.client.stats().totals.requests) == ("completion" in code)


@pytest.mark.parametrize("code", re.findall(r"(?s)```python\n(.*?)```", DIALECTS), ids=["1", "2"])
def test_an_example_of_the_other_dialects_runs(daemon, model, code, monkeypatch, capsys):
    monkeypatch.setenv("no_proxy", "localhost,127.0.0.1")
    exec(code.replace("http://127.0.0.1:8000", daemon.url), {})
    assert model.reply in capsys.readouterr().out
    assert f"{limits.STORE_BYTES >> 20} MiB" in DIALECTS


def test_the_public_names_exist():
    rows = re.findall(r"^\| `(mtplxd[\w.]*)` \| (.*)", MANUAL, re.MULTILINE)
    assert len(rows) > 5
    for module, names in rows:
        for name in re.findall(r"`(\w+)`", names):
            assert hasattr(importlib.import_module(module), name), f"{module}.{name}"


def test_every_route_and_limit_is_stated(daemon):
    for path in daemon.fetch("GET", "/openapi.json").json["paths"]:
        assert f"{path}`" in MANUAL
    for figure in (
        f"over {limits.BODY_BYTES >> 20} MiB",
        f"over {limits.JSON_MARKS:,} commas",
        f"over {limits.NESTING} levels",
        f"{limits.OPEN_COMPLETIONS} completions or {limits.EVENT_STREAMS} event streams",
        f"over {limits.CLIENT_SECONDS:.0f} s",
        f"up to {limits.LOAD_SECONDS:.0f} s",
        f"after {limits.KEEP_ALIVE_SECONDS:.0f} s of silence",
    ):
        assert figure in MANUAL
