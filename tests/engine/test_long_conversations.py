"""A conversation stays cached for as long as it fits in memory once."""

import random
from dataclasses import replace

import mlx.core as mx
import pytest

from benchmarks import qwen_4b
from mtplxd import cpu
from mtplxd.engine.kv import memory
from mtplxd.engine.request import Request
from mtplxd.errors import MtplxError
from mtplxd.loader.loading import load_model
from mtplxd.models import backend, weights
from mtplxd.models.language_model import build_share
from mtplxd.settings import Settings
from tests.support.engines import WatchedTarget, engine_for
from tests.support.models import tiny_model

TEXT = random.Random(0).choices(range(3, 250), k=9000)
THINKING = [250, 251]  # ends each prompt, and is left out of the history
# What Metal recommends on a Mac of 16 GB.
SMALL_MAC = 2**34 * 2 // 3


@pytest.fixture
def as_on_metal(monkeypatch):
    """Caches are whole arrays there, and not pages."""
    monkeypatch.setattr(cpu, "fuse", lambda *_: None)


def cached(completion):
    return completion.outcome.usage.prompt_tokens_details.cached_tokens


def turn(length, text=TEXT, step=500):
    boundaries = range(step // 2, length + 1, step // 2)
    prompt = [*text[:length], *THINKING]
    return Request("turn", prompt, 4, draft_block_size=2, ignore_eos=True, boundaries=boundaries)


def test_the_default_4b_has_room_for_a_long_conversation_on_a_small_mac(tmp_path, monkeypatch):
    for module in ("loader.loading", "models.weights"):
        monkeypatch.setattr(f"mtplxd.{module}.current_backend", lambda: backend.METAL)
    monkeypatch.setattr(backend.Backend, "capacity", lambda self: SMALL_MAC)
    # Nothing is read or computed: the plan needs only the shapes.
    monkeypatch.setattr(weights, "materialize", weights.nbytes)
    monkeypatch.setattr(mx, "eval", lambda *_: None)
    monkeypatch.setattr("mtplxd.loader.loading.build_model", build_share)
    model = load_model(Settings(**qwen_4b.write(tmp_path / "4b", wide=True)))
    plan = memory.plan_memory(model, memory.usable(SMALL_MAC))
    assert 2.3e9 < plan.weight_bytes < 3e9 and model.drafter
    assert 2.9e9 < model.cache_bytes(80_000) < plan.most_cache_bytes / 1.5
    assert 150_000 < plan.most_tokens < model.info.context_length


@pytest.mark.parametrize("kind", ["hybrid", "window", "dense"])
def test_each_turn_reads_only_what_is_new_up_to_the_advertised_context(
    checkpoints, kind, as_on_metal
):
    target, budget = WatchedTarget(), load_model(checkpoints[kind]).cache_bytes(4600)
    settings = checkpoints[kind].model_copy(update={"head": "none"} if kind == "window" else {})
    with engine_for(settings, target.install, {"cache_bytes": budget}) as engine:
        assert 4600 <= engine.info.context_length < 5000
        before = mx.get_active_memory()
        for length in range(500, 4001, 500):
            assert cached(engine.run(turn(length))) >= length - 501
            assert mx.get_active_memory() - before <= budget
    assert sum(target.read) < 4000 + 8 * 12


@pytest.mark.parametrize("kind", ["hybrid", "dense"])
def test_a_long_conversation_is_in_memory_once_and_says_the_same(checkpoints, kind, as_on_metal):
    settings, size = checkpoints[kind], load_model(checkpoints[kind]).cache_bytes(2100)
    with engine_for(settings) as engine, engine_for(settings, prefix_cache_bytes=0) as cold:
        replies = [engine.run(turn(length)).tokens for length in (1000, 1500, 2000)]
        assert engine.lifecycle.scheduler.queues.kv.prefixes.nbytes < 1.5 * size
        # A branch from its middle, and then its own next turn, both find their rows unharmed.
        later = [turn(1200, [*TEXT[:1100], *TEXT[::-1]]), turn(2100)]
        replies += [engine.run(each).tokens for each in later]
        assert replies[2:] == [cold.run(each).tokens for each in (turn(2000), *later)]


@pytest.mark.parametrize("kind", ["hybrid", "dense"])
def test_a_conversation_that_outgrows_a_set_budget_keeps_its_start(checkpoints, kind, as_on_metal):
    budget = load_model(checkpoints[kind]).cache_bytes(1100)
    with engine_for(checkpoints[kind], prefix_cache_bytes=budget) as engine:
        before = mx.get_active_memory()
        hits = [cached(engine.run(turn(length))) for length in (1000, 3000, 3500, 4000)]
        assert mx.get_active_memory() - before <= budget
    assert min(hits[1:]) >= 999


@pytest.mark.skipif(not cpu.active(), reason="only the fused blocks have pages")
def test_conversations_count_the_pages_that_they_share_once(checkpoints):
    def conversation(number, length):
        return replace(turn(4000), prompt=[*TEXT[:4000], *[number] * length], boundaries=[4000])

    budget = load_model(checkpoints["dense"]).cache_bytes(6000)
    with engine_for(checkpoints["dense"], prefix_cache_bytes=budget) as engine:
        before = mx.get_active_memory()
        for number in range(8):
            engine.run(conversation(number, 80))
        assert min(cached(engine.run(conversation(n, 100))) for n in range(8)) >= 4079
        counted = engine.lifecycle.scheduler.queues.kv.prefixes.nbytes
        assert counted == pytest.approx(mx.get_active_memory() - before, rel=0.05)


def test_a_pass_that_fails_leaves_no_entry_with_arrays_that_it_wrote_to(checkpoints, as_on_metal):
    target = WatchedTarget()
    with engine_for(checkpoints["hybrid"], target.install) as engine:
        for text in (TEXT, TEXT[::-1]):
            engine.run(turn(500, text))
        target.before_pass = lambda *_: 1 / 0
        with pytest.raises(MtplxError):
            engine.run(turn(600))
        target.before_pass = lambda *_: None
        assert [cached(engine.run(turn(600, text))) for text in (TEXT, TEXT[::-1])] == [0, 500]


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_a_models_context_does_not_depend_on_what_else_grows_as_it_loads(tmp_path, dtype):
    def beside_another(model):
        other.append(mx.ones(2**24, mx.uint8))
        mx.eval(other)
        return model

    wide = {"hidden_size": 512, "intermediate_size": 2048, "max_position_embeddings": 10**6}
    settings, other, lengths = tiny_model(tmp_path, dtype=dtype, **wide).settings(), [], set()
    for wrap in (lambda model: model, beside_another):
        with engine_for(settings, wrap, {"device_bytes": lambda: 2**26}) as engine:
            lengths.add(engine.info.context_length)
    assert len(lengths) == 1
