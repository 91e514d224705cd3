"""No client learns, changes or destroys what is another's."""

import tracemalloc
from itertools import permutations

import pytest

from mtplxd.api import limits
from mtplxd.schema.routes import COMPLETIONS, RESPONSES, SETTINGS, STATS
from mtplxd.settings import LIVE_SETTINGS
from tests.support.clock import UNREPEATED
from tests.support.daemon import running_daemon
from tests.support.scripted import ScriptedModel

ANN = {"Authorization": "Bearer ann"}
# Each differs from another in one thing: its transport, its key or its salt.
CLIENTS = [(False, {}, ""), (True, {}, ""), (True, ANN, ""), (False, ANN, ""), (True, ANN, "salt")]


def call(daemon, client, method, path, **body):
    tcp, headers, salt = client
    if method != "POST":
        return daemon.fetch(method, f"{path}?cache_salt={salt}", None, headers, tcp)
    return daemon.fetch(method, path, body | {"cache_salt": salt}, headers, tcp)


def test_a_stored_response_is_there_only_for_its_client(daemon):
    for owner, other in permutations(CLIENTS, 2):
        made = call(daemon, owner, "POST", RESPONSES, input="Hi", instructions="secret").json
        seen = call(daemon, other, "GET", STATS).json["recent_requests"][-1]["id"]
        assert made["id"].startswith(seen)
        # Another user may send the same key, so what the stats show opens nothing.
        assert call(daemon, owner, "GET", f"{RESPONSES}/{seen}").status == 404
        path, item = f"{RESPONSES}/{made['id']}", {"id": made["output"][0]["id"]}
        refusals = [call(daemon, other, method, path).status for method in ("GET", "DELETE")]
        for fields in ({"previous_response_id": made["id"], "input": "Again"}, {"input": [item]}):
            refusals.append(call(daemon, other, "POST", RESPONSES, **fields).status)
            assert call(daemon, owner, "POST", RESPONSES, **fields).status == 200
        assert refusals == [404, 404, 400, 400]
        assert call(daemon, owner, "GET", path).json == made
        assert [call(daemon, owner, "DELETE", path).status for _ in range(2)] == [200, 404]


def test_the_right_guess_at_anothers_prompt_shows_in_no_count():
    def counts(client):
        usage = call(daemon, client, "POST", COMPLETIONS, prompt="The code is 41729035").json[
            "usage"
        ]
        return usage["prompt_tokens_details"]["cached_tokens"], usage["context_drafts"]["drafted"]

    model = ScriptedModel(UNREPEATED, head=None)
    model.delay = 0.001
    with running_daemon(model.load, port=0) as daemon:
        assert [counts(client) for client in CLIENTS] == [(0, 0)] * len(CLIENTS)
        assert all(min(counts(client)) > 0 for client in CLIENTS)
        assert min(counts((True, {"x-api-key": "ann"}, ""))) > 0


def test_a_caller_with_no_key_changes_only_the_drafting_settings(daemon):
    def statuses(daemon, headers=(), tcp=True):
        return {
            name: daemon.fetch("PATCH", SETTINGS, {name.upper(): None}, headers, tcp).status
            for name in LIVE_SETTINGS
        }

    assert {name for name, status in statuses(daemon, ANN).items() if status != 403} == {
        *("draft_block_size", "draft_top_p", "context_drafts", "adaptive_policy"),
        *("adaptive_ev_base_depth", "adaptive_ev_exploration_interval"),
        "adaptive_verify_cost_feedback",
    }
    before = daemon.client.settings()
    refusal = daemon.fetch(
        "POST", "/settings", {"draft_top_p": 0.5, "max_reply_tokens": 1}, tcp=True
    )
    assert (refusal.status, refusal.json["error"]["param"]) == (403, "max_reply_tokens")
    assert daemon.client.settings() == before
    assert set(statuses(daemon, tcp=False).values()) == {200}
    keyed = {"port": 0, "api_key": "ann", "socket": daemon.socket.with_name("keyed.sock")}
    with running_daemon(ScriptedModel().load, **keyed) as other:
        assert set(statuses(other, ANN).values()) == {200}


@pytest.mark.parametrize("chained", [True, False], ids=["by id", "resent"])
def test_a_long_conversation_is_stored_in_proportion_to_its_text(daemon, chained, monkeypatch):
    monkeypatch.setattr(limits, "STORE_BYTES", 300_000)  # Each turn in full would take 900,000.
    ids, history = [], []
    for turn in range(60):
        history.append({"role": "user", "content": f"{turn:500}"})
        fields = {"input": history}
        if chained and ids:
            fields = {"input": history[-1:], "previous_response_id": ids[-1]}
        ids.append(daemon.fetch("POST", RESPONSES, fields | {"max_output_tokens": 1}).json["id"])
    assert daemon.fetch("DELETE", f"{RESPONSES}/{ids[0]}").status == 200
    assert {daemon.fetch("GET", f"{RESPONSES}/{each}").status for each in ids[1:]} == {200}


def test_a_client_that_fills_the_store_evicts_only_its_own(daemon, monkeypatch):
    def store(client, text):
        made = call(daemon, client, "POST", RESPONSES, input="Hi", metadata={"text": text}).json
        return lambda: call(daemon, client, "GET", f"{RESPONSES}/{made['id']}").status

    monkeypatch.setattr(limits, "STORE_BYTES", 1_000_000)
    modest = store(CLIENTS[0], "little")
    tracemalloc.start()
    try:
        greedy = [store(CLIENTS[1], f"{number:100000}") for number in range(50)]
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/store.py")])
    finally:
        tracemalloc.stop()
    assert 800_000 < sum(trace.size for trace in held.traces) < 1_000_000
    assert (modest(), greedy[0](), greedy[-1]()) == (200, 404, 200)


def test_clients_that_have_gone_make_room_for_a_larger_one(daemon, monkeypatch):
    monkeypatch.setattr(limits, "STORE_BYTES", 100_000)
    for salt in range(30):
        call(daemon, (False, {}, str(salt)), "POST", RESPONSES, input="Hi")
    made = call(daemon, CLIENTS[0], "POST", RESPONSES, input="x" * 10_000).json
    assert call(daemon, CLIENTS[0], "GET", f"{RESPONSES}/{made['id']}").status == 200
