import pytest

from mtplxd.errors import RequestError, UsageError
from mtplxd.settings import load_settings, save_settings


def test_null_brings_back_the_value_from_before_any_live_change():
    started = load_settings(draft_block_size=1)
    changed = started.with_changes({"draft_block_size": 2, "draft_top_p": "0.9"})
    changed = changed.with_changes({"draft-block-size": "auto"})
    assert (changed.draft_block_size, changed.source("draft_block_size")) == (None, "live")

    undone = changed.with_changes({"draft_block_size": None, "top_k": None})
    assert (undone.draft_block_size, undone.source("draft_block_size")) == (1, "flag")
    assert (undone.draft_top_p, undone.source("draft_top_p")) == (0.9, "live")
    assert started.source("draft_top_p") == "default"


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("draft_top_p", 2, "above 0, up to 1"),
        ("top_k", True, "whole number"),
        ("draft_topp", 1, "Did you mean draft_top_p"),
        ("model", "/some/folder", "restart"),
        ("api_key_file", "/some/file", "restart"),
        ("trust_remote_code", True, "restart"),
    ],
)
def test_one_wrong_change_refuses_them_all(key, value, cause):
    settings = load_settings()
    with pytest.raises(RequestError, match=cause) as raised:
        settings.with_changes({"draft_block_size": 2, key: value})
    assert raised.value.param == key
    assert settings == load_settings()


def test_saving_keeps_comments_order_and_spelling(home):
    file = home / "config.toml"
    file.write_text("# Mine.\ndraft-block-size = 1  # slow disk\n\ntop_k = 5\nmin_p = 0.1\n")
    save_settings({"draft_block_size": "3", "top_k": None, "context_drafts": "off"})
    assert file.read_text() == (
        "# Mine.\ndraft-block-size = 3  # slow disk\n\nmin_p = 0.1\n"
        "format_version = 1\ncontext_drafts = false\n"
    )


def test_saved_values_load_again(home):
    changes = {
        "draft_block_size": "AUTO",
        "idle_unload_seconds": "off",
        "prefix_cache_bytes": "1GiB",
        "quantize": 4,
        "socket": "/tmp/a b.sock",
        "api_key": 'k"\\',
    }
    save_settings(changes)
    saved = load_settings()
    assert dict(saved) == dict(load_settings(**changes))
    assert {saved.source(name) for name in changes} == {"file"}
    assert (home / "config.toml").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("content", "changes"),
    [
        ("top_k = 1\n", {"min_p": 0.1, "top_k": -1}),
        ("top_k = \n", {"min_p": 0.1}),
        ("format_version = 2\n", {"min_p": 0.1}),
    ],
)
def test_a_refused_save_leaves_the_file_as_it_was(home, content, changes):
    (home / "config.toml").write_text(content)
    with pytest.raises(UsageError):
        save_settings(changes)
    assert (home / "config.toml").read_text() == content


def test_saving_can_repair_a_wrong_value(home):
    (home / "config.toml").write_text("top_k = -1\n")
    save_settings({"top_k": 4})
    assert load_settings().top_k == 4
