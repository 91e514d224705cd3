import queue
from dataclasses import replace

import pytest

from mtplxd.engine.request import BlockingCollector, Request, SamplingParams
from mtplxd.telemetry import Telemetry
from tests.support.engines import WatchedTarget, engine_for, together
from tests.support.scripted import BYTES_PER_TOKEN, ScriptedModel, running

KINDS = ["dense", "hybrid", "window"]


def request(prompt, **fields):
    return Request("test", list(prompt), 8, draft_block_size=2, ignore_eos=True, **fields)


def cached(completion):
    return completion.outcome.usage.prompt_tokens_details.cached_tokens


def written(completion):
    """The text and the drafts: a wrong head cache shows only in the drafts."""
    return completion.tokens, [round.drafts for round in completion.rounds]


@pytest.fixture(scope="module", params=KINDS)
def engines(request, checkpoints):
    settings = checkpoints[request.param]
    with engine_for(settings) as warm, engine_for(settings, prefix_cache_bytes=0) as cold:
        yield warm, cold


def same_as_cold(engines, wanted):
    warm, cold = (engine.run(wanted) for engine in engines)
    assert written(warm) == written(cold)
    assert cached(cold) == 0
    return warm


def test_turns_reuse_the_last_prompt_though_the_template_rewrites_replies(engines):
    history, boundaries, reusable = b"<system>tools", [13], 0
    for turn in range(5):
        history += b"<user>result %d" % turn
        boundaries.append(len(history))
        reply = same_as_cold(engines, request(history + b"<model><think>", boundaries=boundaries))
        assert cached(reply) >= reusable
        reusable = len(history)
        history += b"<model>call(%d)" % turn
        boundaries.append(len(history))


def test_a_retry_reads_only_the_last_token(engines):
    wanted = request(
        b"a retry of this very prompt", sampling=SamplingParams(temperature=3.0, seed=1)
    )
    same_as_cold(engines, wanted)
    for seed in (2, 3):
        again = replace(wanted, sampling=SamplingParams(temperature=3.0, seed=seed))
        assert cached(same_as_cold(engines, again)) == len(wanted.prompt) - 1


def test_a_reply_that_is_sent_back_is_not_read_again(engines):
    prompt = list(b"go on from here")
    prompt += same_as_cold(engines, request(prompt)).tokens
    assert cached(same_as_cold(engines, request([*prompt, 1, 2]))) == len(prompt) - 1


def test_conversations_come_to_share_their_opening(engines):
    opening = b"shared opening with no boundary, "
    replies = [same_as_cold(engines, request(opening + end)) for end in (b"one", b"two", b"six")]
    assert cached(replies[2]) >= len(opening) - 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_that_ran_ahead_of_the_end_is_cached_truly(checkpoints, kind):
    class AfterFour:
        seen = 0

        def hit(self, token):
            self.seen += 1
            return self.seen == 4

    settings, prompt = checkpoints[kind], list(b"stop early")
    with engine_for(settings) as warm, engine_for(settings, prefix_cache_bytes=0) as cold:
        first = replace(request(prompt, stop_rule=AfterFour()), draft_block_size=0)
        prompt += warm.run(first).tokens
        assert cached(same_as_cold((warm, cold), request([*prompt, 1, 2]))) == len(prompt)


def test_the_least_recently_used_is_evicted_and_the_budget_is_live():
    def hit(letter):
        return cached(engine.run(request(letter * 100))) > 0

    with running(ScriptedModel(), prefix_cache_bytes=250 * BYTES_PER_TOKEN) as engine:
        assert [hit(b"a"), hit(b"b"), hit(b"a"), hit(b"c")] == [False, False, True, False]
        assert [hit(b"a"), hit(b"b")] == [True, False]
        engine.update(engine.settings.with_changes({"prefix_cache_bytes": 0}))
        assert [hit(b"b"), hit(b"b")] == [False, False]


def test_a_cut_stops_one_token_before_the_branch_which_the_heads_last_row_has_seen():
    with running(ScriptedModel()) as engine:
        engine.run(request(b"shared A"))
        assert cached(engine.run(request(b"shared B"))) == len(b"shared ") - 1


def test_a_tight_budget_keeps_the_checkpoint_that_the_next_turn_needs(monkeypatch):
    monkeypatch.setattr("tests.support.scripted._Cache.is_trimmable", False)
    history = b"x" * 100
    with running(ScriptedModel(), prefix_cache_bytes=150 * BYTES_PER_TOKEN) as engine:
        engine.run(request(history + b"<think>", boundaries=[10, 100]))
        assert cached(engine.run(request(history + b"<reply><user>", boundaries=[10, 107]))) == 100


def test_a_fully_cached_prompt_has_no_prefill_speed():
    with running(ScriptedModel()) as engine:
        first, again = (engine.run(request(b"the same")).outcome.timings for _ in range(2))
    assert first.prefill_tokens_per_second > again.prefill_tokens_per_second == 0


def test_sixteen_conversations_on_a_hybrid_each_keep_their_place(monkeypatch):
    monkeypatch.setattr("tests.support.scripted._Cache.is_trimmable", False)
    with running(ScriptedModel()) as engine:
        for turn in range(1, 4):
            boundaries = range(10, 40 * turn, 10)
            replies = [
                engine.run(request([n] * 40 * turn + [1], boundaries=boundaries))
                for n in range(65, 81)
            ]
            assert min(map(cached, replies)) >= 40 * (turn - 1)


def test_a_cancelled_prompt_leaves_an_entry_the_size_of_what_was_read(checkpoints):
    target, telemetry, collector = WatchedTarget(), Telemetry(), BlockingCollector()
    with engine_for(checkpoints["window"], target.install, {"telemetry": telemetry}) as engine:
        tickets = queue.Queue()
        target.before_pass = lambda *_: tickets.get().cancel()
        tickets.put(engine.submit(request([7] * 30_000), collector))
        collector.result()
        assert 0 < telemetry._memory[1] < target.cache_bytes(30_000) / 10


@pytest.mark.parametrize("kind", KINDS)
def test_requests_that_run_at_once_share_a_prompt_only_within_a_client(checkpoints, kind):
    clients = enumerate(["ann", "bob", "ann"])
    requests = [Request(str(number), [7] * 300, 8, client=client) for number, client in clients]
    with engine_for(checkpoints[kind]) as engine:
        replies = [collector.result() for collector in together(engine, requests)]
    assert [cached(reply) for reply in replies] == [0, 0, 299]
