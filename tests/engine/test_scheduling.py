"""Who runs when, and how much of a prompt a step reads."""

from dataclasses import replace

import pytest

from mtplxd import cpu
from mtplxd.controller import DepthController
from mtplxd.controller.defaults import Start
from mtplxd.drafters.ngram import NgramDrafter
from mtplxd.engine import queues, scheduler
from mtplxd.engine.request import BlockingCollector, Request, SamplingParams
from mtplxd.loader.engines import create_engine
from mtplxd.schema.stats import Stats
from mtplxd.settings import Settings
from mtplxd.telemetry import Telemetry
from tests.support.clock import UNREPEATED, clocked_model
from tests.support.engines import WatchedTarget, engine_for, together
from tests.support.scripted import ScriptedModel, fresh_controller, running


def request(name, length=3, tokens=10, **fields):
    return Request(name, [ord(name[0])] * length, tokens, **fields)


def finish(collectors):
    return [collector.result() for collector in collectors]


def test_running_requests_share_each_pass_at_their_own_depths():
    model = ScriptedModel(UNREPEATED)
    requests = [
        request(name, tokens=21, draft_block_size=depth) for depth, name in enumerate("abc")
    ]
    with running(model) as engine:
        finish(together(engine, requests))
    assert model.batches[1:4] == [[3, 3, 3], [1, 2, 3], [1, 2, 3]]
    assert len(model.batches) == 1 + 21


def test_max_running_requests_bounds_the_batch_and_priority_orders_the_queue():
    model = ScriptedModel(UNREPEATED)
    priorities = {"a": 0, "b": 5, "c": -1, "d": 0, "e": -7}
    with running(model, max_running_requests=2) as engine:
        finish(together(engine, [request(name, priority=n) for name, n in priorities.items()]))
    assert max(map(len, model.batches)) == 2
    assert "".join(prompt[0] for prompt in model.prompts[1:]) == "ecadb"


def test_a_request_that_has_waited_long_goes_before_more_urgent_ones(monkeypatch):
    model = ScriptedModel(UNREPEATED)
    monkeypatch.setattr(queues, "_PATIENCE_SECONDS", 0.0)
    with running(model, max_running_requests=1) as engine:
        finish(
            together(engine, [request("a", priority=9), request("b"), request("c", priority=-9)])
        )
    assert model.prompts[1:] == ["aaa", "bbb", "ccc"]


def test_a_long_prompt_is_read_though_short_ones_never_stop_coming():
    model, done = ScriptedModel(UNREPEATED), []
    with running(model, prefix_cache_bytes=0) as engine:

        def send_another(*_):
            if not done:
                engine.submit(request("s", 200, tokens=1), BlockingCollector(send_another))

        (long,) = together(engine, [request("l", 2000, tokens=1, priority=1)])
        send_another()
        send_another()
        done.append(long.result())
    assert done[0].tokens == UNREPEATED[:1]


@pytest.mark.parametrize(("row_seconds", "alone"), [(0.0001, 240), (0.002, 120), (0.1, 24)])
def test_chunks_are_sized_by_their_measured_time(monkeypatch, row_seconds, alone):
    model, clock = ScriptedModel(UNREPEATED), [0.0]
    monkeypatch.setattr(scheduler, "perf_counter", lambda: clock[0])
    model.before_pass = lambda tokens: clock.__setitem__(0, clock[0] + row_seconds * len(tokens))

    def load(settings):
        loaded = model.load()
        return replace(loaded, backend=replace(loaded.backend, least_chunk=24, most_chunk=240))

    with create_engine(
        Settings(draft_block_size=0), make_controller=fresh_controller, load=load
    ) as engine:
        engine.run(request("a", 1000, tokens=20))
        assert model.batches[:3] == [[24], [alone], [alone]]
        model.batches.clear()
        finish(together(engine, [request("b", 500), request("c", tokens=100)]))
    # The short prompt goes first, and then chunks ride beside its rounds, and are small.
    assert model.batches[1:4] == [[3], [1, 24], [1, 24]]


@pytest.mark.parametrize("kind", ["dense", "hybrid", "window"])
def test_requests_with_one_prompt_read_it_once(checkpoints, kind):
    target, prompt = WatchedTarget(), [token * 7 % 251 for token in range(200)]
    requests = [Request(str(n), prompt, 6, SamplingParams(1.0, seed=n), 0, True) for n in range(4)]
    with engine_for(checkpoints[kind], prefix_cache_bytes=0) as engine:
        expected = [engine.run(each).tokens for each in requests]
    with engine_for(checkpoints[kind], target.install) as engine:
        replies = finish(together(engine, requests))
    assert [reply.tokens for reply in replies] == expected
    cached = [reply.outcome.usage.prompt_tokens_details.cached_tokens for reply in replies]
    assert cached == [0, 199, 199, 199]
    assert sum(target.read) < 250


def test_the_stats_show_the_batch_and_each_requests_depth_with_its_reason():
    model, telemetry, seen = ScriptedModel(UNREPEATED), Telemetry(), []
    requests = [request("a", draft_block_size=2), request("b", tokens=2), request("c", priority=4)]
    with running(model, telemetry=telemetry) as engine:
        model.before_pass = lambda tokens: seen.append(telemetry.fill(blank_stats()))
        finish(together(engine, requests))
    stats = next(each for each in seen if each.batch.draft_rows)
    assert stats.batch.model_dump() == {
        "requests": 3,
        "rows": 5,
        "draft_rows": 2,
        "prefill_rows": 0,
    }
    shown = [(r.id, r.priority, r.depth, r.depth_reason) for r in stats.running_requests]
    assert shown == [("a", 0, 2, "fixed"), ("c", 4, 0, "too dear")]


def blank_stats():
    return Stats(version="", status="ready", time=0, uptime_seconds=0)


@pytest.mark.skipif(not cpu.active(), reason="margins come from the native sampler")
def test_a_round_stops_at_a_doubtful_draft(monkeypatch):
    monkeypatch.setattr("tests.support.clock.PLAIN_SECONDS", 0.1)
    model = clocked_model(monkeypatch, (1, 1.2, 1.4, 1.6, 1.8))

    def doubtful_when_wrong(self, state, cache, index, last_token):
        position = cache.offset + 1 + index
        logits = model.certain([cache.scripted(position)])
        return logits if position % 7 not in (0, 3) else logits + 1.002 * model.certain([0])

    monkeypatch.setattr("tests.support.scripted._Head.guess", doubtful_when_wrong)
    with running(model, context_drafts=False) as engine:
        *_, (tokens, rounds, outcome) = (engine.run(request("a", tokens=None)) for _ in range(3))
    assert tokens == UNREPEATED
    assert outcome.usage.accepted_draft_tokens > 0.5 * len(tokens)
    # At any fixed depth over 2, half of the rounds or more would draft past it. Probes still do.
    assert sum(round.accepted + 1 < round.depth for round in rounds) < 0.25 * len(rounds)
    assert max(round.depth for round in rounds) > 2


@pytest.mark.parametrize("part", ["choose", "observe"])
def test_a_fault_in_the_controller_fails_no_request(monkeypatch, part):
    monkeypatch.setattr(DepthController, part, lambda *_, **__: 1 / 0)
    with running(ScriptedModel(UNREPEATED)) as engine:
        assert engine.run(request("a", tokens=4)).tokens == UNREPEATED[:4]


def test_plain_steps_are_queued_ahead_while_a_full_batch_keeps_others_waiting():
    model, passes = ScriptedModel(UNREPEATED), []

    def on_tokens(tokens, round):
        passes.append(len(model.batches))
        if round is None:
            engine.submit(request("b"), BlockingCollector())

    with running(model, max_running_requests=1, draft_block_size=0) as engine:
        engine.run(request("a", tokens=6), on_tokens)
    assert passes == [1, 3, 4, 5, 6, 6]


def test_a_batch_whose_rows_are_too_dear_looks_for_no_matches(monkeypatch):
    model, looked = clocked_model(monkeypatch, (1,), head=None), []
    monkeypatch.setattr(NgramDrafter, "match", lambda *call: looked.append(call))
    dear = DepthController(0, start=Start(round_cost=(1, 3)))
    with create_engine(Settings(), make_controller=lambda *_: dear, load=model.load) as engine:
        replies = together(engine, [request(name, tokens=60) for name in "abcdefgh"])
        assert [reply.result().tokens for reply in replies] == [UNREPEATED[:60]] * 8
    assert len(looked) < 20
