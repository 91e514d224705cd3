"""What a step costs the host, which is all that can be counted without a GPU."""

import io
import itertools

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from mtplxd import cpu
from mtplxd.controller.costs import Costs
from mtplxd.drafters.mtp.one_layer import QUEUE_ROWS
from mtplxd.engine.request import Request, SamplingParams
from mtplxd.engine.runner.runner import Runner
from tests.support.engines import WatchedTarget, engine_for, together

PROMPT = list(b"one two one two one two one")


def request(tokens=12, depth=None, prompt=PROMPT, **fields):
    return Request("test", prompt, tokens, draft_block_size=depth, ignore_eos=True, **fields)


@pytest.mark.parametrize("kind", ["dense", "hybrid", "window"])
def test_a_step_has_one_host_sync(checkpoints, kind, monkeypatch):
    evaluated, syncs, per_round = [], [], []

    def watch(owner, name, before):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (before(*args), original(*args))[1])

    def evaluating(*trees):
        syncs.append("eval")
        evaluated.extend(array for _, array in tree_flatten(trees))

    def reading(array):
        if not any(array is each for each in evaluated):
            syncs.append("read")

    def count(tokens, round):
        per_round.append((round and round.source, len(syncs)))
        syncs.clear()

    with engine_for(checkpoints[kind]) as engine:
        watch(mx, "eval", evaluating)
        watch(mx, "synchronize", evaluating)
        for name in ("tolist", "item", "__bool__", "__int__"):
            watch(mx.array, name, reading)
        sampling = SamplingParams(1.0, 0.9, 20, presence_penalty=0.1, logit_bias={5: 1e3}, seed=1)
        for depth in (0, 2):
            engine.run(request(20, depth, sampling=sampling, top_logprobs=2), count)
        monkeypatch.undo()
    assert {each for each in per_round if each[0]} == {("none", 1), ("head", 1), ("context", 1)}


def test_without_margins_a_batch_under_the_controller_has_one_sync_too(checkpoints, monkeypatch):
    """As on a GPU."""
    monkeypatch.setattr(cpu, "active", lambda: False)
    target, syncs, evaluate = WatchedTarget(), [], mx.eval
    requests = [request(20, prompt=PROMPT[start:]) for start in range(3)]
    with engine_for(checkpoints["dense"], target.install, prefix_cache_bytes=0) as engine:
        monkeypatch.setattr(
            mx, "eval", lambda *trees: (syncs.append(len(target.read)), evaluate(*trees))
        )
        rounds = [round for each in together(engine, requests) for round in each.result().rounds]
    assert any(round.source == "head" for round in rounds)
    assert 3 in target.sequences
    assert len(syncs) <= len(target.read) + len(requests)  # and one for each state that is left


def test_each_plain_step_starts_before_the_last_is_read(checkpoints, monkeypatch):
    target, passes, charged = WatchedTarget(), [], []
    with engine_for(checkpoints["dense"], target.install) as engine:
        target.read.clear()
        monkeypatch.setattr(Costs, "observe", lambda *call: charged.append(call))
        engine.run(request(6, depth=0), lambda *_: passes.append(len(target.read)))
    assert passes == [1, 3, 4, 5, 6, 6]
    assert len(charged) == 3  # The first of five overlaps no other, and the next is a first use.


@pytest.mark.parametrize("head", [True, False])
def test_a_long_prompt_is_read_once_and_only_its_last_row_projected(checkpoints, head):
    target, changes = WatchedTarget(), {} if head else {"head": "none"}
    with engine_for(checkpoints["dense"], target.install, **changes) as engine:
        target.read.clear()
        target.projected.clear()
        engine.run(request(1, prompt=[token % 251 for token in range(8000)]))
    assert (sum(target.read), target.projected) == (8000, [1])
    assert max(target.read) <= 2048


def after_each_step(monkeypatch, watch):
    """Call `watch(state)` whenever a sequence's step has been settled."""
    keep = Runner.commit

    def watched_keep(self, sequence, *rest):
        keep(self, sequence, *rest)
        watch(self.caches[sequence])

    monkeypatch.setattr(Runner, "commit", watched_keep)


def lazy_nodes(state):
    graph = io.StringIO()
    mx.export_to_dot(graph, *state.arrays())
    return graph.getvalue().count("shape=rectangle")


def test_memory_levels_off_over_a_long_reply_and_many_short_ones(checkpoints, monkeypatch):
    nodes, outside_caches, rounds = [], [], itertools.count()

    def watch(state):
        if next(rounds) % 10 == 0:
            nodes.append(lazy_nodes(state))
            outside_caches.append(
                mx.get_active_memory() - state.target.nbytes - state.drafter.nbytes
            )

    looping = SamplingParams(
        logit_bias={5: 1e3}
    )  # copied in long blocks, which keeps the test quick
    after_each_step(monkeypatch, watch)
    with engine_for(checkpoints["hybrid"], prefix_cache_bytes=0) as engine:
        assert len(engine.run(request(20_000, sampling=looping)).tokens) == 20_000
        for index in range(200):
            engine.run(request(3, depth=index % 2, prompt=PROMPT[: 2 + index % 5]))
    early = slice(len(nodes) // 4)
    assert max(nodes) <= max(nodes[early]) + 50
    assert max(outside_caches) < max(outside_caches[early]) + 2**20


@pytest.mark.parametrize("kind", ["dense", "hybrid", "window"])
def test_no_round_pins_the_targets_cache(checkpoints, kind, monkeypatch):
    """An output of one evaluation cannot be written in place by the next, while both run."""
    outputs, pinned = [], []
    async_eval, start = mx.async_eval, Runner.start

    def watched_eval(*trees):
        outputs.extend(array for _, array in tree_flatten(trees))
        async_eval(*trees)

    def watched_start(self, step):
        start(self, step)
        held = self.caches[step.requests[0].sequence].target.arrays()
        pinned.append(step.requests[0].samples and sum(a is b for a in held for b in outputs))
        outputs.clear()

    with engine_for(checkpoints[kind], context_drafts=False) as engine:
        monkeypatch.setattr(mx, "async_eval", watched_eval)
        monkeypatch.setattr(Runner, "start", watched_start)
        for depth in (0, 2):
            engine.run(request(6, depth))
    assert set(pinned) == {0}


@pytest.mark.parametrize("kind", ["dense", "hybrid", "window"])
def test_a_run_of_plain_steps_leaves_no_growing_graph(checkpoints, kind, monkeypatch):
    nodes = []
    after_each_step(monkeypatch, lambda state: nodes.append(lazy_nodes(state)))
    with engine_for(checkpoints[kind]) as engine:
        nodes.clear()
        engine.run(request(3 * QUEUE_ROWS, depth=0))
    assert max(nodes[-QUEUE_ROWS:]) <= max(nodes[:QUEUE_ROWS]) + 10
