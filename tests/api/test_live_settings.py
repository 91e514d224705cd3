from concurrent.futures import ThreadPoolExecutor

import pytest

from mtplxd.settings import save_settings
from tests.support.daemon import HELLO, Gate, running_daemon
from tests.support.scripted import ScriptedModel


@pytest.mark.parametrize("method", ["PATCH", "POST"])
@pytest.mark.parametrize("path", ["/v1/mtplx/settings", "/settings"])
def test_a_change_is_echoed_with_the_controls_and_totals(daemon, model, method, path):
    model.head = "adversarial"
    usage = daemon.client.chat_completion(HELLO, draft_block_size=3)["usage"]
    reply = daemon.fetch(method, path, {"draft_block_size": 2, "draft_top_p": 0.9}).json
    assert (reply["draft_block_size"], reply["draft_top_p"]) == (2, 0.9)
    assert reply["draft_control"]["value"] == 2
    assert reply["accepted_draft_tokens"] == usage["accepted_draft_tokens"] > 0
    assert reply["rejected_draft_tokens"] == usage["rejected_draft_tokens"] > 0
    assert daemon.fetch("GET", path).json == reply


def test_a_change_applies_whole_or_not_at_all(daemon):
    before = daemon.client.settings()
    for name, value in [("draft_top_p", 2), ("draft_top_q", 1), ("port", 1), ("top_k", [1])]:
        reply = daemon.fetch("PATCH", "/settings", {"draft_block_size": 1, name: value})
        assert (reply.status, reply.json["error"]["param"]) == (400, name)
    assert daemon.client.settings() == before


def test_depth_is_clamped_and_null_brings_back_what_stood_before(model):
    with running_daemon(model.load, draft_block_size=3) as daemon:

        def change(value):
            reply = daemon.client.update_settings(draft_block_size=value)
            source = reply.sources["draft_block_size"]
            return reply.draft_block_size, reply.draft_control.value, source

        assert change(99) == (4, 4, "live")
        assert change(0) == (0, 0, "live")
        assert change("auto") == ("auto", None, "live")
        assert change(None) == (3, 3, "flag")


def test_a_running_reply_follows_a_change_from_its_next_round(daemon, model):
    model.reply, model.before_pass = "x" * 40, (gate := Gate(allowed=3))
    daemon.client.update_settings(draft_block_size=1)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(daemon.client.completion, "a")
        gate.wait_until_held()
        daemon.client.update_settings(draft_block_size=4)
        gate.open()
        assert reply.result()["choices"][0]["text"] == model.reply
    assert [len(rows) - 1 for rows in gate.passes[1:6]] == [1, 1, 1, 4, 4]


def test_saved_settings_reach_the_engine_and_name_their_source(model, monkeypatch):
    save_settings({"draft_block_size": 1, "draft_top_p": 0.5, "context_drafts": False})
    monkeypatch.setenv("MTPLX_DRAFT_TOP_P", "0.7")
    with running_daemon(model.load, top_k=5) as daemon:
        applied = daemon.client.settings()
        drafted = daemon.client.chat_completion(HELLO)["usage"]["drafted_by_depth"]
    assert sum(count > 0 for count in drafted) == 1
    assert applied.draft_top_p == 0.7
    names = ("draft_block_size", "draft_top_p", "top_k", "min_p")
    assert [applied.sources[name] for name in names] == ["file", "variable", "flag", "default"]


def test_model_controls_give_the_range_the_start_and_its_source(daemon):
    daemon.client.update_settings(adaptive_ev_base_depth=3)
    assert daemon.fetch("GET", "/v1/model-controls").json == {
        "draft_control": {
            "minimum": 1,
            "maximum": 4,
            "default": 3,
            "value": None,
            "source": "setting",
            "value_labels": ["D1", "D2", "D3", "D4"],
        }
    }


def test_a_model_without_a_drafter_offers_no_depths():
    with running_daemon(ScriptedModel(head=None).load) as daemon:
        assert daemon.client.update_settings(draft_block_size=2).draft_block_size == 2
        daemon.client.chat_completion(HELLO)
        control, stats = daemon.client.model_controls().draft_control, daemon.client.stats()
    assert (control.maximum, control.default, control.value_labels) == (0, 0, [])
    assert (stats.depth, stats.acceptance.total, stats.head_probably_mismatched) == (2, [], False)
