"""Choosing a model by its name: any download, in any letter case, and never another model."""

import shutil

import pytest

from mtplxd.chat.processor import ChatProcessor
from mtplxd.chat.prompt.capabilities import offered_by_source
from mtplxd.checkpoints import hub
from mtplxd.cli import main
from mtplxd.client import APIError
from mtplxd.settings import Settings
from tests.support.chat import FAMILIES
from tests.support.daemon import running_daemon, wait_until
from tests.support.hub import local_hub
from tests.support.models import CHAT_TEMPLATE, edit_json, tiny_model
from tests.support.templates import TEMPLATES, quirk_model

THINKER = '{% if tools %}<tool_call>{"name": {{ tools }}{% endif %}{# </think> #}' + CHAT_TEMPLATE


@pytest.fixture
def server(tmp_path):
    """A hub with three models, of which org/One and org/two have been downloaded."""
    with local_hub(tmp_path / "cache") as server:
        for seed, name in enumerate(("org/One", "org/two", "other/two")):
            server.repositories[name] = tiny_model(tmp_path / name, seed=seed).folder
        edit_json(tmp_path / "org/two/model/tokenizer_config.json", chat_template=THINKER)
        hub.locate("org/One")
        hub.locate("org/two")
        server.requests = 0
        yield server


def answer(daemon, name):
    reply = daemon.client.completion("Hi", model=name, max_tokens=8, temperature=0)
    return reply["model"], reply["choices"][0]["text"]


def refusal(daemon, name):
    with pytest.raises(APIError) as caught:
        answer(daemon, name)
    assert (caught.value.status, caught.value.code) == (404, "model_not_found")
    return str(caught.value)


def offered(daemon):
    return {card["id"]: card["capabilities"] for card in daemon.client.models()["data"]}


def in_stats(daemon):
    return [model.id for model in daemon.client.stats().models]


def test_any_download_answers_to_its_name_with_no_list_and_no_restart(server):
    assert Settings().models == "auto"
    with running_daemon(model="org/two") as daemon:
        two = answer(daemon, None)
    with running_daemon(model="org/One", models="auto") as daemon:
        cards = {"org/One": ["chat"], "org/two": ["chat", "tools", "thinking"]}
        assert (offered(daemon), in_stats(daemon)) == (cards, ["org/One"])
        one = answer(daemon, None)
        assert (one[0], one[1] != two[1]) == ("org/One", True)
        for name in ("org/two", "ORG/Two", "org/two@main", "TWO"):
            assert answer(daemon, name) == two
        for name in ("org/one", "org/One@main", "one", "gpt-4o", "llama3:8b"):
            assert answer(daemon, name) == one
        assert (offered(daemon), in_stats(daemon)) == (cards, ["org/One", "org/two"])

        assert "mtplxd models pull other/two" in refusal(daemon, "other/two")
        assert "mtplxd models pull org/two@v2" in refusal(daemon, "org/two@v2")
        assert daemon.fetch("GET", "/v1/models/other/two").status == 404
        assert "in the setting `models`" in refusal(daemon, str(server.repositories["org/two"]))
        assert server.requests == 0
        assert main(["models", "pull", "other/two"]) == 0
        assert answer(daemon, "other/two")[0] == list(offered(daemon))[-1] == "other/two"
        assert "org/two or other/two" in refusal(daemon, "two")


@pytest.mark.parametrize("models", ["off", "other/two"])
def test_a_download_that_is_not_allowed_is_refused(server, models):
    with running_daemon(model="org/One", models=models) as daemon:
        for name in ("org/two", "Org/Two", *["two"] * (models == "off")):
            assert "Add it to the setting `models`" in refusal(daemon, name)
        assert (list(offered(daemon)), answer(daemon, "gpt-4o")[0]) == (["org/One"], "org/One")


def test_auto_goes_with_folders_of_ones_own(server):
    folder = str(server.repositories["other/two"])
    with running_daemon(model="org/One", models=f"Auto,{folder}") as daemon:
        assert list(offered(daemon)) == ["org/One", folder, "org/two"]
        assert [answer(daemon, name)[0] for name in (folder, "org/two")] == [folder, "org/two"]


def test_a_relative_folder_is_no_download(server, tmp_path, monkeypatch):
    shutil.copytree(server.repositories["other/two"], tmp_path / "work/here/mine")
    monkeypatch.chdir(tmp_path / "work")
    with running_daemon(model="org/One", models="auto") as daemon:
        assert "not been downloaded" in refusal(daemon, "here/mine")


def test_the_default_before_a_use_unloads_and_still_answers_to_its_name(server):
    with running_daemon(model="org/One", models="auto") as daemon:
        one, old = answer(daemon, "org/One"), daemon.daemon.engine
        offered(daemon)
        daemon.client.use("org/two")
        wait_until(lambda: old.status == "stopped")
        assert main(["models", "remove", "org/One", "--yes"]) == 0
        assert list(offered(daemon)) == ["org/two"]
        refusal(daemon, "org/One")
        hub.locate("org/One")
        assert answer(daemon, "org/One") == one


@pytest.mark.parametrize("name", [*FAMILIES, *TEMPLATES])
def test_a_templates_text_says_what_its_probe_will(name):
    model = (FAMILIES[name].model() if name in FAMILIES else quirk_model(name)).load()
    template = ChatProcessor(model).template
    assert offered_by_source(model.tokenizer.chat_template) == template.capabilities.offered()
