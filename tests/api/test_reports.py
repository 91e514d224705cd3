"""Stats, events, metrics and the OpenAPI description."""

import json

import jsonschema
import pytest
from prometheus_client.parser import text_string_to_metric_families

from mtplxd.errors import MtplxError
from mtplxd.models.backend import default_model
from mtplxd.schema import routes
from tests.support.daemon import HELLO


def test_stats_agree_with_the_usage_of_the_replies(daemon, model):
    model.head = "adversarial"
    daemon.client.update_settings(draft_block_size=3)
    long = [{"role": "user", "content": "Hello " * 100}]
    replies = [daemon.client.chat_completion(long) for _ in range(2)]
    usages, stats = [reply["usage"] for reply in replies], daemon.client.stats()

    for row in stats.acceptance.total[:3]:
        assert row.drafted == sum(usage["drafted_by_depth"][row.depth - 1] for usage in usages)
        assert row.accepted == sum(usage["accepted_by_depth"][row.depth - 1] for usage in usages)
    assert stats.acceptance.total[3].acceptance is None
    assert stats.totals.cached_tokens == usages[1]["prompt_tokens_details"]["cached_tokens"] > 0
    assert stats.memory.prefix_cache_bytes > 0
    assert [request.id for request in stats.recent_requests] == [r["id"] for r in replies]
    assert (stats.policy, stats.depth, stats.active_requests) == ("fixed", 3, 0)
    assert [cost.depth for cost in stats.costs] == [0, 1, 2, 3, 4]
    assert stats.speed.plain_is_estimate


def test_a_useless_drafter_is_dropped_with_a_reason_that_events_carry(daemon, model):
    model.head, model.reply = "bad", "secret text " * 10
    events = daemon.client.events()
    assert next(events).stats.status == "ready"
    reply = daemon.client.chat_completion([{"role": "user", "content": "secret question"}])
    seen = []
    while not seen or seen[-1].type != "request_finished":
        seen.append(next(events))
    events.close()

    assert next(e for e in seen if e.type != "stats").type == "request_started"
    assert seen[-1].id == reply["id"]
    rounds = [round for event in seen if event.type == "rounds" for round in event.rounds]
    assert sum(round.depth for round in rounds) == reply["usage"]["rejected_draft_tokens"]
    assert len(rounds) == len(model.reply)
    last = [event for event in seen if event.type == "decision"][-1]
    stats = daemon.client.stats()
    assert "break-even" in last.reason
    assert (stats.decisions[-1].reason, stats.depth) == (last.reason, last.depth)
    assert "secret" not in "".join(event.model_dump_json() for event in seen)


def test_metrics_parse_and_agree_with_the_reply(daemon, model):
    model.head = "adversarial"
    usage = daemon.client.chat_completion(HELLO, draft_block_size=2)["usage"]
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(daemon.fetch("GET", "/metrics").text)
        for sample in family.samples
    }
    assert samples["mtplxd_ready",] == 1
    assert samples["mtplxd_requests_total", "stop"] == 1
    for name in ("completion_tokens", "accepted_draft_tokens", "rejected_draft_tokens"):
        assert samples[f"mtplxd_{name}_total",] == usage[name]
    assert samples["mtplxd_depth_accepted_total", "2"] == usage["accepted_by_depth"][1]


def test_every_route_answers_as_the_openapi_description_says(daemon):
    document = daemon.fetch("GET", "/openapi.json").json
    bodies = {
        routes.CHAT: {"messages": HELLO, "logprobs": True, "top_logprobs": 1, "stop": "x"},
        routes.COMPLETIONS: {"prompt": "a", "logprobs": 1},
        routes.MESSAGES: {"messages": HELLO, "system": "Be brief.", "max_tokens": 5},
        routes.COUNT_TOKENS: {"messages": HELLO},
        routes.APPLY_TEMPLATE: {"messages": HELLO},
        routes.TOKENIZE: {"content": "é", "with_pieces": True},
        routes.DETOKENIZE: {"tokens": [1]},
        routes.RESPONSES: {"input": "Hello"},
        routes.EMBEDDINGS: {"input": "Hello"},
        routes.RERANK: {"query": "Hello", "documents": ["Hi"]},
        routes.DEFAULT_MODEL: {"model": default_model()},
    }
    stored = daemon.fetch("POST", routes.RESPONSES, {"input": "Hello"}).json["id"]

    def check(value, described):
        jsonschema.Draft202012Validator({**document, **described["schema"]}).validate(value)

    assert set(document["paths"]) > {routes.CHAT, routes.SETTINGS, routes.STATS, routes.EVENTS}
    for path, operations in document["paths"].items():
        path = path.replace("{id}", stored)
        for method, operation in operations.items():
            body = bodies.get(path, {"draft_block_size": "auto"})
            body = None if method in ("get", "delete") else body
            content = operation["responses"]["200"]["content"]
            if body:
                check(body, operation["requestBody"]["content"]["application/json"])
                refused = daemon.fetch(method.upper(), path, b"{").json
                check(refused, operation["responses"]["default"]["content"]["application/json"])
            if path in (routes.EMBEDDINGS, routes.RERANK):  # This daemon has no model for them.
                content = operation["responses"]["default"]["content"]
            if "application/json" in content:
                check(daemon.fetch(method.upper(), path, body).json, content["application/json"])
            if "text/event-stream" in content:
                connection = daemon.send(method.upper(), path, body and {**body, "stream": True})
                line = next(line for line in connection.getresponse() if line.startswith(b"data"))
                connection.close()
                check(json.loads(line.removeprefix(b"data: ")), content["text/event-stream"])


def test_stats_give_the_cause_of_a_refusal_and_none_of_its_text(daemon):
    for body in (
        {"temperature": "secret"},
        {"messages": [{"role": "user", "content": "secret" * 9000}]},
    ):
        with pytest.raises(MtplxError):
            daemon.client.chat_completion(**{"messages": HELLO} | body)
    invalid, long = daemon.client.stats().refusals
    assert (invalid.route, invalid.status) == ("/v1/chat/completions", 400)
    assert "`temperature`" in invalid.reason
    assert "tokens, and the context holds" in long.reason
    assert "secret" not in invalid.reason + long.reason
