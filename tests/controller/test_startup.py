import json
import re

import pytest
from structlog.testing import capture_logs

from mtplxd.controller import startup
from mtplxd.controller.startup import make_controller
from mtplxd.controller.store import Profile, Store
from mtplxd.engine.request import Request
from mtplxd.host.hardware import Hardware, detect
from mtplxd.loader.engines import create_engine
from mtplxd.schema.model import DepthRange
from mtplxd.settings import Settings
from tests.support.clock import clocked_model
from tests.support.daemon import HELLO, running_daemon
from tests.support.scripted import ScriptedModel

GIB = 2**30
INFO = ScriptedModel().info
NEVER_PAYS = (1, 2.5, 4, 5.5, 7)


def store():
    return Store(INFO, detect(INFO.backend))


def profile(**changes):
    names = dict.fromkeys(["created", "model", "head", "quantization", "hardware"], "x")
    figures = {"plain_seconds": 0.01, "round_cost": [1, 1.3, 1.5], "acceptance": [0.8, 0.6]}
    return Profile(**{**names, **figures, "depth": 1, "ruled_out": [], **changes})


def started(info=INFO, **settings):
    with capture_logs() as logs:
        controller = make_controller(info, Settings(**settings))
    (line,) = [each["event"] for each in logs if "draft_block_size" in each["event"]]
    size, source = re.search(r"draft_block_size=(\d+) source=(\w+)", line).groups()
    warnings = [each["reason"] for each in logs if each["log_level"] == "warning"]
    return controller, (int(size), source), warnings


@pytest.mark.parametrize(
    ("hardware", "start"),
    [
        (Hardware("metal", "Apple M1 Max", 64 * GIB), (3, "hardware")),
        (Hardware("metal", "Apple M12 Ultra", 512 * GIB), (2, "hardware")),
        (Hardware("metal", "Apple M2", 8 * GIB), (1, "hardware")),
        (Hardware("metal", "Apple M4", 32 * GIB), (2, "model")),
        (Hardware("cuda", "NVIDIA H100", 80 * GIB), (3, "hardware")),
    ],
)
def test_the_hardware_table_then_the_models_default(monkeypatch, hardware, start):
    monkeypatch.setattr(startup, "detect", lambda backend: hardware)
    assert started()[1] == start
    assert started(long_context_mtp_depth_policy="off")[1] == (2, "model")
    shallow = INFO.model_copy(update={"depths": DepthRange(minimum=1, default=1, maximum=1)})
    assert started(shallow)[1][0] == 1


def test_free_memory_caps_the_depth_more_as_the_context_grows(monkeypatch):
    monkeypatch.setattr(startup, "free_memory", lambda *_: 64 * 2**20)
    controller = started()[0]
    assert [controller.depths(context)[-1] for context in (100, 16_000, 32_768)] == [
        4,
        2,
        0,
    ]
    assert started(long_context_mtp_depth_policy="off")[0].depths(32_768)[-1] == 4
    monkeypatch.setattr(startup, "free_memory", lambda *_: 0)
    assert started()[1][0] == 0
    assert started(draft_block_size=3)[1] == (3, "setting")


def test_a_profile_gives_the_start_and_settings_beat_it():
    store().save_profile(profile(ruled_out=[2]))
    controller, start, _ = started()
    assert start == (1, "tuned")
    assert controller.depths(0) == [0, 1, 3, 4]
    assert controller.estimates()[1].tokens_per_second == pytest.approx(1.8 / 0.013)
    assert started(adaptive_ev_base_depth=3)[1] == (3, "setting")
    assert started(draft_block_size=9)[1] == (4, "setting")
    assert started(INFO.model_copy(update={"fingerprint": "other"}))[1][1] == "hardware"
    assert started(INFO.model_copy(update={"backend": "cpu-stock"}))[1][1] == "hardware"


@pytest.mark.parametrize(
    "damage",
    [
        "",
        "{",
        "[]",
        "\0",
        {"format_version": 3},
        {"plain_seconds": 2e-30, "round_cost": [2e-30, 2e-30]},
        {"round_cost": [1, 0]},
        {"plain_seconds": float("nan")},
        {"ruled_out": [0]},
    ],
)
def test_damaged_files_are_reported_and_ignored(damage):
    text = damage if isinstance(damage, str) else json.dumps(profile().model_dump() | damage)
    for path in (store().profile_path, store().learned_path):
        path.parent.mkdir()
        path.write_text(text)
    controller, start, warnings = started()
    assert start[1] == "hardware"
    assert not any(each.measured for each in controller.estimates())
    assert str(store().profile_path) in warnings[0]
    assert str(store().learned_path) in warnings[1]


def test_what_is_learned_survives_a_restart_but_not_a_tune(monkeypatch):
    model = clocked_model(monkeypatch, NEVER_PAYS)
    with create_engine(Settings(), load=model.load) as engine:
        engine.run(Request("first", [5, 6]))
    controller = started(adaptive_ev_warmup_full_depth_cycles=0)[0]
    assert controller.start_request().choose(2) == 0
    store().save_profile(profile())
    assert started()[0].learned().costs == []


def test_files_from_before_a_higher_limit_to_the_depth_still_count():
    before, after = (
        INFO.model_copy(update={"depths": DepthRange(minimum=1, default=2, maximum=most)})
        for most in (3, 6)
    )
    tuned = profile(depth=3, round_cost=[1, 1.3, 1.5, 1.6], acceptance=[0.8, 0.7, 0.6])
    store().save_profile(tuned)
    store().save_learned(tuned, started(before)[0].learned())
    controller, start, warnings = started(after)
    assert (start, warnings) == ((3, "tuned"), [])
    assert controller.depths(0)[-1] == 6
    assert controller.learned().head_acceptance == pytest.approx([0.8, 0.7, 0.6, 0.6, 0.6, 0.6])


def test_a_state_folder_that_cannot_be_written_stops_nothing():
    store().learned_path.parent.write_text("in the way")
    controller = started()[0]
    controller.start_request().observe(depth=1, accepted=1, seconds=0.01, context_tokens=5)
    with capture_logs() as logs:
        controller.save()
    assert "Cannot write" in logs[0]["reason"]


def test_the_daemon_says_why_it_decodes_plainly(monkeypatch):
    with running_daemon(clocked_model(monkeypatch, NEVER_PAYS).load) as running:
        running.client.chat_completion(HELLO)
        reply = running.client.chat_completion(HELLO)
        stats = running.client.stats()
    assert reply["timings"]["decode_tokens_per_second"] > 95
    assert stats.depth == 0
    assert "→ D0" in stats.decisions[-1].reason
    assert "break-even" in stats.decisions[-1].reason
