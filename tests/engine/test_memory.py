"""The caches stay within their budget at the true peak."""

import io
from dataclasses import replace

import mlx.core as mx
import pytest

from mtplxd import cpu
from mtplxd.engine.kv import memory
from mtplxd.engine.request import Request, SamplingParams
from mtplxd.host import hardware
from mtplxd.loader.loading import load_model
from tests.support.daemon import wait_until
from tests.support.engines import WatchedTarget, engine_for, together
from tests.support.models import tiny_model

# Narrow and deep, with wide keys, so that the caches dwarf a chunk's activations.
CACHE_HEAVY = {"num_hidden_layers": 16, "num_key_value_heads": 2, "head_dim": 128}


def request(name, length, tokens, **fields):
    prompt = [(ord(name) + token * token) % 251 for token in range(length)]
    return Request(name, prompt, tokens, SamplingParams(1.0, seed=1), ignore_eos=True, **fields)


@pytest.mark.parametrize("fused", [True, False], ids=["pages", "arrays"])
def test_growing_and_a_hit_with_no_room_for_a_copy_stay_within_the_budget(tmp_path, fused):
    if not cpu.active():
        pytest.skip("slow without the native kernels")
    settings = tiny_model(
        tmp_path, model_type="llama" if fused else "olmo2", **CACHE_HEAVY
    ).settings()
    budget = load_model(settings).cache_bytes(1100)

    def small_chunks(model):
        return replace(model, backend=replace(model.backend, most_chunk=24))

    with engine_for(settings, small_chunks, {"cache_bytes": budget}) as engine:
        weights, first = mx.get_active_memory(), request("a", 760, 20)
        mx.reset_peak_memory()
        reply = engine.run(first).tokens
        second = engine.run(replace(first, prompt=[*first.prompt, *reply, *range(240)]))
        peak = mx.get_peak_memory() - weights
    assert second.outcome.usage.prompt_tokens_details.cached_tokens >= 779
    assert 0.7 * budget < peak <= budget


@pytest.mark.parametrize("kind", ["dense", "hybrid", "window"])
def test_a_request_that_gives_way_for_memory_goes_on_later_with_its_text(
    checkpoints, kind, monkeypatch
):
    monkeypatch.setattr(memory, "_RESERVED_TOKENS", 20)
    requests = [request("a", 200, 120), request("b", 200, 120, priority=-1)]
    target, budget = WatchedTarget(), 2 * load_model(checkpoints[kind]).cache_bytes(250)
    with engine_for(
        checkpoints[kind], target.install, {"cache_bytes": budget}, prefix_cache_bytes=0
    ) as engine:
        expected = [engine.run(each).tokens for each in requests]
        starts = []
        target.before_pass = lambda _, spans: starts.extend(s for s in spans if not s.cache.offset)
        replies = [collector.result() for collector in together(engine, requests)]
    assert [reply.tokens for reply in replies] == expected
    assert max(target.sequences) == 2
    # The less urgent one read its text twice. The other kept every round.
    assert sum(span.rows > 1 for span in starts) == 3
    assert sum(round.accepted + 1 for round in replies[1].rounds) == 119


def test_a_containers_limit_counts_and_its_file_cache_does_not(tmp_path):
    cgroup = tmp_path / "sys/fs/cgroup"
    cgroup.mkdir(parents=True)
    (cgroup / "memory.max").write_text("1000\n")
    (cgroup / "memory.current").write_text("900\n")
    (cgroup / "memory.stat").write_text("anon 700\nactive_file 50\ninactive_file 150\n")
    assert hardware.available_memory(tmp_path) == 300


def test_shortage_follows_what_is_available_and_survives_unreadable_figures(monkeypatch):
    monkeypatch.setattr(memory, "total_memory", lambda: 1000)
    monkeypatch.setattr(memory, "available_memory", lambda: 10)
    assert memory.shortage() == 40
    monkeypatch.setattr(memory, "available_memory", lambda: open("/no/such/file"))  # noqa: PTH123, SIM115
    assert memory.shortage() == 0


def test_a_reload_leaves_no_graph_of_random_keys_behind(checkpoints):
    def measure(model):
        mx.export_to_dot(graph := io.StringIO(), mx.random.uniform())
        sizes.append(graph.getvalue().count("->"))
        return model

    sizes = []
    with engine_for(checkpoints["dense"], measure, idle_unload_seconds=0.01) as engine:
        for _ in range(3):
            wait_until(lambda: engine.status == "unloaded")
            engine.run(Request("test", [7], 1))
    assert sizes[3] <= sizes[1]
