import json
import re
import subprocess
import tomllib

import pytest

from mtplxd.cli import main
from tests.support.daemon import running_daemon
from tests.support.scripted import ScriptedModel

NAME = "my model's $(name)"


def exported(script):
    output = subprocess.check_output(["sh", "-c", f"{script}\nenv"], env={"MTPLX_API_KEY": "k3y"})
    return dict(line.split("=", 1) for line in output.decode().splitlines())


@pytest.mark.parametrize("key", [None, "k3y"])
def test_each_set_up_has_the_real_address_and_context_and_never_the_key(capsys, key):
    model = ScriptedModel(context_length=20_000)
    model.info = model.info.model_copy(update={"id": NAME})
    printed = {}
    with running_daemon(model.load, port=0, api_key=key) as daemon:
        for client in ("claude", "codex", "opencode", "aider"):
            capsys.readouterr()
            assert main(["connect", client]) == 0
            printed[client] = capsys.readouterr()
    assert "k3y" not in str(printed)
    claude, aider = exported(printed["claude"].out), exported(printed["aider"].out)
    assert (claude["ANTHROPIC_BASE_URL"], claude["ANTHROPIC_MODEL"]) == (daemon.url, NAME)
    assert claude["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "20000"
    assert claude["CLAUDE_CODE_AUTO_COMPACT_WINDOW"] == "20000"
    codex = tomllib.loads(printed["codex"].out + "mine = 1\n[model_providers.other]\n")
    assert (codex["mine"], codex["web_search"]) == (1, "disabled")
    provider = codex["model_providers"][codex["model_provider"]]
    opencode = json.loads(printed["opencode"].out)["provider"]["mtplxd"]
    urls = {provider["base_url"], opencode["options"]["baseURL"], aider["OPENAI_API_BASE"]}
    assert urls == {f"{daemon.url}/v1"}
    assert (
        codex["model_context_window"] == opencode["models"]["local"]["limit"]["context"] == 20_000
    )
    keys = [claude["ANTHROPIC_AUTH_TOKEN"], aider["OPENAI_API_KEY"], opencode["options"]["apiKey"]]
    if key:
        assert [*keys, provider["env_key"]] == [key, key, "{env:MTPLX_API_KEY}", "MTPLX_API_KEY"]
    else:
        keys.append(provider["http_headers"]["Authorization"].removeprefix("Bearer "))
        assert len({each for each in keys if re.fullmatch("mtplxd-[0-9a-f]{32}", each)}) == 4
    assert [name for name in printed if "too many" in printed[name].err] == ["claude"]


def test_the_key_stays_the_same_and_only_its_owner_can_work_it_out(capsys, home):
    def key():
        with running_daemon(ScriptedModel().load, port=0):
            capsys.readouterr()
            assert main(["connect", "aider"]) == 0
            return re.search("mtplxd-[0-9a-f]+", capsys.readouterr().out)[0]

    first = key()
    assert key() == first
    assert (home / "connect-secret").stat().st_mode & 0o077 == 0
    (home / "connect-secret").unlink()
    assert key() != first


def test_it_says_how_to_get_a_daemon_and_a_port(capsys):
    assert main(["connect", "codex"]) == 1
    assert "mtplxd serve" in capsys.readouterr().err
    with running_daemon(ScriptedModel().load):
        assert main(["connect", "codex"]) == 1
    assert "--port 8000" in capsys.readouterr().err
