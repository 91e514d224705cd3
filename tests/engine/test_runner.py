"""What a step costs the host, which is all that can be counted without a GPU."""

import io
import itertools

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from mtplxd import cpu
from mtplxd.controller import Allocator
from mtplxd.engine.messages import Request, Sampling
from mtplxd.engine.runner import Runner
from mtplxd.models.one_layer import QUEUE_ROWS
from tests.support.engines import WatchedTrunk, engine_for, together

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
        sampling = Sampling(1.0, 0.9, 20, presence_penalty=0.1, logit_bias={5: 1e3}, seed=1)
        for depth in (0, 2):
            engine.run(request(20, depth, sampling=sampling, top_logprobs=2), count)
        monkeypatch.undo()
    assert {each for each in per_round if each[0]} == {("none", 1), ("head", 1), ("context", 1)}


def test_without_margins_a_batch_under_the_controller_has_one_sync_too(checkpoints, monkeypatch):
    """As on a GPU."""
    monkeypatch.setattr(cpu, "active", lambda: False)
    trunk, syncs, evaluate = WatchedTrunk(), [], mx.eval
    requests = [request(20, prompt=PROMPT[start:]) for start in range(3)]
    with engine_for(checkpoints["dense"], trunk.install, prefix_cache_bytes=0) as engine:
        monkeypatch.setattr(
            mx, "eval", lambda *trees: (syncs.append(len(trunk.read)), evaluate(*trees))
        )
        rounds = [round for each in together(engine, requests) for round in each.wait().rounds]
    assert any(round.source == "head" for round in rounds)
    assert 3 in trunk.sequences
    assert len(syncs) <= len(trunk.read) + len(requests)  # and one for each state that is left


def test_each_plain_step_starts_before_the_last_is_read(checkpoints, monkeypatch):
    trunk, passes, charged = WatchedTrunk(), [], []
    with engine_for(checkpoints["dense"], trunk.install) as engine:
        trunk.read.clear()
        monkeypatch.setattr(Allocator, "observe", lambda *call, **_: charged.append(call[3]))
        engine.run(request(6, depth=0), lambda *_: passes.append(len(trunk.read)))
    assert passes == [1, 3, 4, 5, 6, 6]
    assert [seconds is not None for seconds in charged] == [False, True, True, True, False]


@pytest.mark.parametrize("head", [True, False])
def test_a_long_prompt_is_read_once_and_only_its_last_row_projected(checkpoints, head):
    trunk, changes = WatchedTrunk(), {} if head else {"head": "none"}
    with engine_for(checkpoints["dense"], trunk.install, **changes) as engine:
        trunk.read.clear()
        trunk.projected.clear()
        engine.run(request(1, prompt=[token % 251 for token in range(8000)]))
    assert (sum(trunk.read), trunk.projected) == (8000, [1])
    assert max(trunk.read) <= 2048


def after_each_step(monkeypatch, watch):
    """Call `watch(state)` whenever a sequence's step has been settled."""
    keep = Runner.keep

    def watched_keep(self, sequence, *rest):
        keep(self, sequence, *rest)
        watch(self.states[sequence])

    monkeypatch.setattr(Runner, "keep", watched_keep)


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
                mx.get_active_memory() - state.cache.nbytes - state.drafter.nbytes
            )

    looping = Sampling(logit_bias={5: 1e3})  # copied in long blocks, which keeps the test quick
    after_each_step(monkeypatch, watch)
    with engine_for(checkpoints["hybrid"], prefix_cache_bytes=0) as engine:
        assert len(engine.run(request(20_000, sampling=looping)).tokens) == 20_000
        for index in range(200):
            engine.run(request(3, depth=index % 2, prompt=PROMPT[: 2 + index % 5]))
    early = slice(len(nodes) // 4)
    assert max(nodes) <= max(nodes[early]) + 50
    assert max(outside_caches) < max(outside_caches[early]) + 2**20


@pytest.mark.parametrize("kind", ["dense", "hybrid", "window"])
def test_no_round_pins_the_trunks_cache(checkpoints, kind, monkeypatch):
    """An output of one evaluation cannot be written in place by the next, while both run."""
    outputs, pinned = [], []
    async_eval, start = mx.async_eval, Runner.start

    def watched_eval(*trees):
        outputs.extend(array for _, array in tree_flatten(trees))
        async_eval(*trees)

    def watched_start(self, step):
        start(self, step)
        held = self.states[step.segments[0].sequence].cache.arrays()
        pinned.append(step.segments[0].picks and sum(a is b for a in held for b in outputs))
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
