import codecs
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from structlog.testing import capture_logs

from mtplxd.errors import UsageError
from mtplxd.settings import Settings, load_settings, save_settings


def refusal(**flags) -> str:
    with pytest.raises(UsageError) as raised:
        load_settings(**flags)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def test_a_flag_beats_a_variable_which_beats_the_file(home, monkeypatch):
    (home / "config.toml").write_text("top_k = 1\ndraft_block_size = 1\ntemperature = 0.1\n")
    monkeypatch.setenv("MTPLX_TOP_K", "2")
    monkeypatch.setenv("MTPLX_DRAFT_BLOCK_SIZE", "2")
    with capture_logs() as log:
        settings = load_settings(top_k="3", temperature=None)

    names = ("top_k", "draft_block_size", "temperature", "min_p")
    assert [getattr(settings, name) for name in names] == [3, 2, 0.1, None]
    assert [settings.source(name) for name in names] == ["flag", "variable", "file", "default"]
    assert [line["event"] for line in log] == ["--top-k overrides MTPLX_TOP_K"]


def test_auto_overrides_a_number_from_a_weaker_source(monkeypatch):
    monkeypatch.setenv("MTPLX_DRAFT_BLOCK_SIZE", "2")
    settings = load_settings(draft_block_size="auto")
    assert (settings.draft_block_size, settings.source("draft_block_size")) == (None, "flag")


def test_giving_each_default_changes_nothing():
    assert dict(Settings(**dict(Settings()))) == dict(Settings())


def test_the_constructor_reads_only_its_arguments(monkeypatch):
    monkeypatch.setenv("MTPLX_TOP_K", "2")
    assert Settings().top_k is None


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("draft_block_size", "AUTO", None),
        ("draft_block_size", " 3 ", 3),
        ("draft_block_size", "off", 0),
        ("draft_block_size", "", None),
        ("draft_top_p", "  ", 1.0),
        ("context_drafts", "0", False),
        ("context_drafts", "Off", False),
        ("context_drafts", "TRUE", True),
        ("thinking", "auto", None),
        ("quantize", "8", "8"),
        ("quantize", "off", "none"),
        ("head", "NONE", "none"),
        ("head", "auto", None),
        ("head", "Org/Head", "Org/Head"),
        ("model", "~/m", str(Path.home() / "m")),
        ("adaptive_policy", "Expected-Value", "expected_value"),
        ("adaptive_policy", "off", "none"),
        ("long_context_mtp_depth_policy", "0", "off"),
        ("prefix_cache_bytes", "2GiB", 2**31),
        ("prefix_cache_bytes", "500 MB", 500_000_000),
        ("prefix_cache_bytes", "off", 0),
        ("idle_unload_seconds", "off", None),
        ("idle_unload_seconds", "0", None),
        ("idle_unload_seconds", "0.5", 0.5),
        ("socket", "a.sock", Path.cwd() / "a.sock"),
    ],
)
def test_variables_as_people_spell_them(monkeypatch, name, text, value):
    monkeypatch.setenv(f"MTPLX_{name.upper()}", text)
    assert getattr(load_settings(), name) == value


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("draft_block_size", "-1"),
        ("draft_block_size", "2.5"),
        ("draft_block_size", "on"),
        ("draft_top_p", "0"),
        ("draft_top_p", "0,9"),
        ("temperature", "nan"),
        ("quantize", "3"),
        ("context_drafts", "maybe"),
        ("prefix_cache_bytes", "lots"),
        ("prefix_cache_bytes", "1,500MB"),
        ("prefix_cache_bytes", "1e9"),
        ("port", "70000"),
    ],
)
def test_a_wrong_value_is_named_as_the_user_wrote_it(home, monkeypatch, name, text):
    assert refusal(**{name: text}).startswith(f"--{name.replace('_', '-')} must be")
    monkeypatch.setenv(f"MTPLX_{name.upper()}", text)
    assert refusal().startswith(f"MTPLX_{name.upper()} must be")
    (home / "config.toml").write_text(f'{name} = "{text}"')
    assert refusal().startswith(f"{home}/config.toml: {name} must be")
    assert repr(text) in refusal()


def test_another_products_variables_do_no_harm(monkeypatch):
    monkeypatch.setenv("MTPLX_DEPTH", "3")
    monkeypatch.setenv("MTPLX_QUANTIZE", "mixed")
    assert load_settings(quantize="4").shown() == Settings(quantize="4").shown()


CONFIG = '# café\ndraft_block_size = 2\nquantize = 8\ncontext_drafts = false\nhead = "none"\n'


@pytest.mark.parametrize(
    "content",
    [
        CONFIG.encode(),
        codecs.BOM_UTF8 + CONFIG.encode(),
        CONFIG.encode("utf-16"),
        CONFIG.replace("\n", "\r\n").encode(),
        CONFIG.replace("\n", "\r").encode(),
        CONFIG.replace("_", "-").encode(),
        CONFIG.replace("draft_block_size", "DRAFT_BLOCK_SIZE").encode(),
        b"format_version = 1\n" + CONFIG.encode(),
    ],
)
def test_a_file_as_editors_save_it(home, content):
    (home / "config.toml").write_bytes(content)
    expected = Settings(draft_block_size=2, quantize="8", context_drafts=False, head="none")
    assert load_settings().shown() == expected.shown()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"draft_blok_size = 2", "Did you mean draft_block_size?"),
        (b"depth = 2", "Did you mean draft_block_size?"),
        (b"MTPLX_PORT = 2", "Did you mean port?"),
        (b"top_k = 1\ndraft_block_size = auto", "line 2, is not valid TOML"),
        (b"top_k = 1\ntop_k = 2", "top_k"),
        (b"top_k = 1\ntop-k = 2", "set twice"),
        (b"[server]\nport = 1", "Remove the heading [server]"),
        (b"draft_block_size = true", "not True"),
        (b"format_version = 2\nfuture = 1", "Upgrade mtplxd"),
        (b"top_k = 1\n# caf\xe9", "line 2, is not UTF-8"),
        ("top_k = 1".encode("utf-16-le"), "UTF-16"),
    ],
)
def test_a_wrong_file_names_itself_and_the_cause(home, content, cause):
    (home / "config.toml").write_bytes(content)
    assert str(home / "config.toml") in refusal()
    assert cause in refusal()


@pytest.mark.parametrize(
    "line", ["api_key = hunter2", 'api_key = "hunter2 x"', 'api_key = "hunter2']
)
def test_no_error_repeats_the_api_key(home, line):
    (home / "config.toml").write_text(line)
    assert "hunter2" not in refusal()


def test_the_key_may_come_from_a_file_and_is_never_shown(home, monkeypatch):
    (home / "key").write_bytes(codecs.BOM_UTF8 + b"from-file\r\n")
    monkeypatch.setenv("MTPLX_API_KEY", "from-variable")
    settings = load_settings(api_key_file=home / "key")
    assert settings.api_key.get_secret_value() == "from-file"
    assert "from-file" not in f"{settings!r} {settings.shown()}"

    (home / "config.toml").write_text('api_key_file = "/missing"')
    assert load_settings().api_key.get_secret_value() == "from-variable"
    del os.environ["MTPLX_API_KEY"]
    assert "Cannot read /missing" in refusal()


def test_listening_beyond_loopback_needs_a_key_and_a_port():
    for host in ("127.0.0.1", "localhost", "::1"):
        Settings(host=host, port=1).check_listening()
    Settings(host="0.0.0.0", port=1, api_key="k").check_listening()
    with pytest.raises(UsageError, match="requires api_key"):
        Settings(host="0.0.0.0", port=1).check_listening()
    with pytest.raises(UsageError, match="without a port"):
        Settings(host="0.0.0.0", api_key="k").check_listening()


ANY_JSON = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text() | st.just(10**400),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)


@given(st.sampled_from(list(Settings.model_fields)), ANY_JSON)
def test_any_value_is_taken_or_refused_in_one_line(name, value):
    try:
        assert load_settings(**{name: value}).source(name) == "flag"
    except UsageError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize(
    ("given", "names"),
    [
        ("org/a, ~/b c ,org/a,", ("org/a", "~/b c")),
        (["org/a@v1", "/with,comma"], ("org/a@v1", "/with,comma")),
        *((nothing, None) for nothing in ("off", "None", [], False)),
    ],
)
def test_models_are_kept_as_they_were_written(given, names, monkeypatch):
    save_settings({"models": given})
    assert load_settings().models == load_settings(models=given).models == names
    monkeypatch.setenv("MTPLX_MODELS", "x,y")
    assert load_settings().models == ("x", "y")


@pytest.mark.parametrize("given", [3, True, ["a", 1], "a\nb"])
def test_models_must_be_names(given):
    with pytest.raises(UsageError, match="--models must be"):
        load_settings(models=given)
