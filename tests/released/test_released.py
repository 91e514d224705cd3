"""Every commit is held to what version 0.1.0 offered and wrote."""

import json
import shutil
import tomllib

import pytest

from mtplx_tui.recording import Recording
from mtplx_tui.replay import ReplayDashboard
from mtplxd.host.hardware import detect
from mtplxd.models.loading import load_model
from mtplxd.settings import Settings, load_settings
from mtplxd.tuning.store import Store
from tests.released import surface
from tests.released.surface import FILES, HERE
from tests.support.daemon import running_daemon
from tests.support.dashboard import screen_text, until

MODEL = {"model": str(FILES / "trunk"), "head": str(FILES / "head"), "quantize": "none"}


def stored(name):
    return json.loads((FILES / name).read_text())


def missing(part, *arguments):
    released = (HERE / "lists" / f"{part.__name__}.txt").read_text().splitlines()
    assert released
    return sorted(set(released) - set(part(*arguments)))


@pytest.fixture(scope="module")
def running():
    with running_daemon(**MODEL) as running:
        yield running


@pytest.fixture
def store():
    info = load_model(Settings(**MODEL)).info
    store = Store(info, detect(info.backend))
    for path in (store.profile_path, store.learned_path):
        path.parent.mkdir()
    return store


@pytest.mark.parametrize("part", surface.ALONE)
def test_every_name_is_still_there(part):
    assert missing(part) == []


@pytest.mark.parametrize("part", surface.OF_A_DAEMON)
def test_the_daemon_still_has_every_name(part, running):
    assert missing(part, running) == []


def test_the_config_takes_effect(home):
    shutil.copy(FILES / "config.toml", home)
    settings = load_settings()
    names = set(tomllib.loads((FILES / "config.toml").read_text())) - {"format_version"}
    assert {settings.source(name) for name in names} == {"file"}
    assert {name: getattr(settings, name) for name in names} == {
        "quantize": "none",
        "draft_top_p": 0.9,
        "context_drafts": False,
        "temperature": 0.5,
        "thinking": False,
        "prefix_cache_bytes": 64 * 2**20,
        "idle_unload_seconds": 3600,
        "adaptive_policy": "expected_value",
        "adaptive_ev_exploration_interval": 32,
    }


def test_the_trained_head_drafts_as_it_did(running):
    seen = stored("seen.json")
    reply = running.client.completion("Hi", max_tokens=60, temperature=0, draft_block_size=1)
    assert reply["choices"][0]["text"] == seen["text"]
    accepted = seen["usage"]["accepted_draft_tokens"]
    assert reply["usage"]["accepted_draft_tokens"] >= accepted / 2 > 0


def test_the_tuned_profile_takes_effect(store):
    shutil.copy(FILES / "profile.json", store.profile_path)
    profile = stored("profile.json")
    assert store.profile().model_dump(include=set(profile)) == profile
    with running_daemon(**MODEL) as running:
        stats = running.client.stats()
    assert (stats.draft_control.default, stats.draft_control.source) == (profile["depth"], "tuned")
    tuned = [profile["plain_seconds"] * cost for cost in profile["round_cost"]]
    assert [cost.round_seconds for cost in stats.costs[: len(tuned)]] == pytest.approx(tuned, 0.05)


def test_the_learned_state_takes_effect(store):
    shutil.copy(FILES / "profile.json", store.profile_path)
    shutil.copy(FILES / "learned.json", store.learned_path)
    with running_daemon(**MODEL) as running:
        costs = running.client.stats().costs
    assert all(cost.measured for cost in costs)
    resumed = stored("seen.json")["round_seconds"]
    assert [cost.round_seconds for cost in costs] == pytest.approx(resumed, 0.05)


async def test_the_recording_plays_whole():
    lines = [json.loads(line) for line in (FILES / "recording.jsonl").read_text().splitlines()[1:]]
    with Recording(FILES / "recording.jsonl") as recording:
        events = [event.model_dump(mode="json") for event in recording.events()]
        assert set(leaves(lines)) <= set(leaves(events))
        app = ReplayDashboard(recording)
        async with app.run_test(size=(120, 40)):
            await app.action_skip()
            await until(app, "ended")
            assert "trunk" in screen_text(app)


def leaves(value, place=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*place, key))
    else:
        yield place, value
