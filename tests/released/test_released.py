"""Every commit is held to what the releases offered and stored."""

import json
import os
import shutil
import tomllib
from pathlib import Path

import pytest

from mtplx_tui.recording import Recording
from mtplx_tui.replay import ReplayDashboard
from mtplxd import cpu
from mtplxd.cli.chat.editor import _History
from mtplxd.controller.store import Store
from mtplxd.host.hardware import detect
from mtplxd.loader import weight_cache
from mtplxd.loader.loading import load_model
from mtplxd.settings import Settings, load_settings
from mtplxd.training import gathering
from mtplxd.training.config import TrainingConfig
from mtplxd.training.run import train_head
from tests.released import surface
from tests.released.surface import HERE, HISTORY, PROMPT, TARGET, TRAINING
from tests.support.daemon import running_daemon
from tests.support.dashboard import screen_text, until

LATEST = HERE / "b924d13"


def model_of(release):
    return {"model": str(TARGET), "head": str(release / "head"), "quantize": "none"}


def stored(path):
    return json.loads(path.read_text())


def missing(part, *arguments):
    released = (HERE / "lists" / f"{part.__name__}.txt").read_text().splitlines()
    assert released
    return sorted(set(released) - set(part(*arguments)))


@pytest.fixture(params=["acfdf3a", LATEST.name])
def release(request):
    return HERE / request.param


@pytest.fixture(scope="module")
def running():
    with running_daemon(**model_of(LATEST)) as running:
        yield running


@pytest.fixture
def store(release):
    info = load_model(Settings(**model_of(release))).info
    store = Store(info, detect(info.backend))
    for path in (store.profile_path, store.learned_path):
        path.parent.mkdir()
    return store


@pytest.mark.parametrize("part", surface.ALONE)
def test_every_name_is_still_there(part):
    assert missing(part) == []


@pytest.mark.parametrize("part", surface.OF_A_DAEMON)
def test_the_daemon_still_has_every_name(part, running):
    # A default that has changed on purpose, with its upgrade step in CHANGELOG.md.
    assert missing(part, running) == (["models = null"] if part is surface.settings else [])


def test_the_config_takes_effect(release, home):
    shutil.copy(release / "config.toml", home)
    settings = load_settings()
    names = set(tomllib.loads((release / "config.toml").read_text())) - {"format_version"}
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


def test_the_trained_head_drafts_as_it_did(release):
    seen = stored(release / "seen.json")
    with running_daemon(**model_of(release)) as running:
        reply = running.client.completion("Hi", max_tokens=60, temperature=0, draft_block_size=1)
    assert reply["choices"][0]["text"] == seen["text"]
    accepted = seen["usage"]["accepted_draft_tokens"]
    assert reply["usage"]["accepted_draft_tokens"] >= accepted / 2 > 0


def test_the_tuned_profile_takes_effect(release, store):
    shutil.copy(release / "profile.json", store.profile_path)
    profile = stored(release / "profile.json")
    assert store.profile().model_dump(include=set(profile)) == profile
    with running_daemon(**model_of(release)) as running:
        stats = running.client.stats()
    assert (stats.draft_control.default, stats.draft_control.source) == (profile["depth"], "tuned")
    tuned = [profile["plain_seconds"] * cost for cost in profile["round_cost"]]
    assert [cost.round_seconds for cost in stats.costs[: len(tuned)]] == pytest.approx(tuned, 0.05)


def test_the_learned_state_takes_effect(release, store):
    shutil.copy(release / "profile.json", store.profile_path)
    shutil.copy(release / "learned.json", store.learned_path)
    with running_daemon(**model_of(release)) as running:
        costs = running.client.stats().costs
    assert all(cost.measured for cost in costs)
    resumed = stored(release / "seen.json")["round_seconds"]
    # One release's noise made depth 2 cheaper than plain decoding, which is not believed.
    rising = [n for n, each in enumerate(resumed) if not n or sorted(resumed)[n] == each]
    assert len(rising) >= 4
    assert [costs[n].round_seconds for n in rising] == pytest.approx(
        [resumed[n] for n in rising], 0.05
    )


async def test_the_recording_plays_whole(release):
    lines = [
        json.loads(line) for line in (release / "recording.jsonl").read_text().splitlines()[1:]
    ]
    with Recording(release / "recording.jsonl") as recording:
        events = [event.model_dump(mode="json") for event in recording.events()]
        assert set(leaves(lines)) <= set(leaves(events))
        app = ReplayDashboard(recording)
        async with app.run_test(size=(120, 40)):
            await app.action_skip()
            await until(app, "ended")
            assert {"acfdf3a": "trunk", "b924d13": "target"}[release.name] in screen_text(app)


def test_the_chat_history_is_recalled(home):
    history = _History(Path(shutil.copy(LATEST / "chat_history", home)))
    assert list(history.load_history_strings()) == HISTORY[::-1]


def test_unfinished_training_goes_on_from_its_text(tmp_path, monkeypatch):
    out = shutil.copytree(LATEST / "training", tmp_path / "head")
    monkeypatch.setattr(gathering, "write_rows", lambda *_, **__: pytest.fail("it wrote anew"))
    report = train_head(
        Settings(model=str(TARGET)), out, TrainingConfig(**TRAINING), None, lambda *_: None
    )
    assert report.steps == TRAINING["steps"]
    assert load_model(Settings(model=str(TARGET), head=str(out))).drafter


def test_derived_files_are_not_misread_and_give_way_to_new_ones(home, tmp_path, monkeypatch):
    old = []
    for name in ("prefixes", "weights"):
        old += shutil.copytree(LATEST / name, home / name).iterdir()
    for path in old:
        os.utime(path, (1, 1))
    monkeypatch.setattr(weight_cache, "LEAST_BYTES", 0)
    monkeypatch.setattr(weight_cache, "MOST_BYTES", 150_000)  # room for one entry
    # A download made since, so that neither file can serve it.
    target = shutil.copytree(TARGET, tmp_path / "target", copy_function=shutil.copy)
    settings = model_of(LATEST) | {
        "model": str(target),
        "quantize": "8",
        "disk_cache_bytes": 30_000,
    }
    with running_daemon(**settings) as running:
        reply = running.client.completion(PROMPT, max_tokens=20, temperature=0)
    if cpu.active() and cpu.variant() == "avx2":  # Other kernels round 8-bit weights otherwise.
        assert reply["choices"][0]["text"] == stored(LATEST / "cached_reply.json")
    assert [path.name for path in old if path.exists()] == []


def leaves(value, place=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*place, key))
    else:
        yield place, value
