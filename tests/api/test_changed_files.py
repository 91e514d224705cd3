"""A served folder whose files change."""

import shutil

import pytest

from mtplxd.client import APIError
from tests.support.daemon import HELLO, running_daemon, wait_until
from tests.support.models import CHAT_TEMPLATE, edit_json, tiny_model


def reply(daemon):
    fields = {"max_tokens": 12, "temperature": 1, "seed": 0, "ignore_eos": True}
    found = daemon.client.chat_completion(HELLO, **fields)
    return found["choices"][0]["message"]["content"], found["usage"]["prompt_tokens"]


def replace_weights(folder):
    other = tiny_model(folder.parent / "other", seed=7).folder
    shutil.rmtree(folder)
    other.rename(folder)


def edit_template(folder):
    edit_json(folder / "tokenizer_config.json", chat_template="Be brief." + CHAT_TEMPLATE)


def unload(daemon):
    daemon.client.update_settings(idle_unload_seconds=0.01)
    wait_until(lambda: daemon.daemon.engine.status == "unloaded")
    daemon.client.update_settings(idle_unload_seconds=3600)


@pytest.mark.parametrize("change", [replace_weights, edit_template])
@pytest.mark.parametrize("by_use", [True, False], ids=["use", "idle unload"])
def test_the_next_load_reads_the_new_files(tmp_path, change, by_use):
    folder = tiny_model(tmp_path).folder
    with running_daemon(model=str(folder)) as daemon:
        before = reply(daemon)
        change(folder)
        assert reply(daemon) == before
        daemon.client.use(str(folder)) if by_use else unload(daemon)
        after = reply(daemon)
        assert [model.status for model in daemon.client.stats().models] == ["ready"]
    with running_daemon(model=str(folder)) as daemon:
        assert after == reply(daemon) != before


def test_files_that_do_not_load_change_nothing_until_they_are_mended(tmp_path):
    folder = tiny_model(tmp_path).folder
    with running_daemon(model=str(folder)) as daemon:
        before, engine = reply(daemon), daemon.daemon.engine
        daemon.client.use(str(folder))
        assert daemon.daemon.engine is engine
        (folder / "model.safetensors").rename(aside := tmp_path / "aside")
        with pytest.raises(APIError, match="safetensors"):
            daemon.client.use(str(folder))
        assert reply(daemon) == before
        unload(daemon)
        with pytest.raises(APIError, match="safetensors"):
            reply(daemon)
        aside.rename(folder / "model.safetensors")
        assert reply(daemon) == before
