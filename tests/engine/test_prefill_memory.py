"""A prefill's measured peak against the plan, on MLX's operations, which hold all scores."""

from dataclasses import replace

import mlx.core as mx
import pytest

from mtplxd import cpu
from mtplxd.engine.kv import memory
from mtplxd.engine.request import Request
from mtplxd.loader.loading import load_model
from mtplxd.models.backend import METAL, Backend, current_backend
from mtplxd.models.protocols import Footprint, ForwardBatch, Span
from tests.support.engines import WatchedTarget, engine_for
from tests.support.models import golden, tiny_model

pytestmark = pytest.mark.skipif(mx.default_device() == mx.gpu, reason="see doctor --self-test")

MANY_HEADS = {"num_attention_heads": 16, "head_dim": 16, "num_hidden_layers": 4}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "v_head_dim": 64}


@pytest.fixture(autouse=True)
def stock_kernels(monkeypatch):
    monkeypatch.setattr(cpu, "active", lambda: False)


def peak_of(work):
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    work()
    mx.synchronize()
    return mx.get_peak_memory() - before


def test_a_long_prefill_with_heads_of_256_stays_under_the_plan(tmp_path, monkeypatch):
    monkeypatch.setattr(Backend, "capacity", lambda self: 80 * 2**20)
    tiny, target, loaded = tiny_model(tmp_path, head_dim=256, head=True), WatchedTarget(), []

    def with_long_chunks(model):
        backend = replace(model.backend, least_chunk=METAL.most_chunk, most_chunk=METAL.most_chunk)
        loaded.append(target.install(replace(model, backend=backend)))
        return loaded[0]

    request = Request("long", [token % 251 for token in range(1500)], max_tokens=1)
    with engine_for(tiny.settings(), with_long_chunks, prefix_cache_bytes=0) as engine:
        engine.run(replace(request, id="short", prompt=[1]))
        target.read.clear()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        engine.run(request)
        peak = mx.get_peak_memory() - before
    plan = memory.plan_memory(loaded[0], memory.usable(current_backend().capacity()))
    assert peak <= loaded[0].cache_bytes(1501) + plan.pass_bytes
    assert sum(target.read) == 1500
    assert target.read == sorted(target.read, reverse=True)
    assert target.read[0] > target.read[-2]


@pytest.mark.parametrize(
    ("kind", "kv_bits"),
    [
        (MANY_HEADS, None),
        ({"head_dim": 128}, 8),
        ({"intermediate_size": 2048, "num_hidden_layers": 4}, None),
        (LATENT | {"model_type": "deepseek_v3", "num_hidden_layers": 1}, None),
        (MANY_HEADS | {"model_type": "gemma2"}, None),
        ("qwen3_5_moe", None),
    ],
    ids=["scores", "widened", "activations", "latent", "fallback", "delta and experts"],
)
def test_the_footprint_bounds_a_chunk(tmp_path, kind, kv_bits):
    settings = golden(kind) if isinstance(kind, str) else tiny_model(tmp_path, **kind).settings()
    model = load_model(settings.model_copy(update={"head": "none", "kv_bits": kv_bits}))
    target, context = model.target, 2000
    one, cache = target.new_cache(), target.new_cache()
    mx.eval(target.forward(ForwardBatch.appending([Span(one, 1)], mx.arange(1))))
    cache.reserve(context + 48)
    cache.restore_rows([mx.repeat(each, context, 0) for each in one.export_rows(0, 1)])
    cache.restore_rest(one.export_rest(), context)
    for rows in (16, 32):
        bound = model.footprint.bytes_at(rows, cache.offset)
        logits = target.logits(
            target.forward(ForwardBatch.appending([Span(cache, rows)], mx.arange(rows)))[-1:]
        )
        assert bound / 20 < peak_of(lambda: mx.eval(logits)) <= bound  # noqa: B023


def test_a_context_whose_least_chunk_needs_more_takes_it_from_the_caches(tmp_path, monkeypatch):
    monkeypatch.setattr(Backend, "capacity", lambda self: 10 * 2**20)
    model, total = (
        load_model(tiny_model(tmp_path).settings()),
        memory.usable(current_backend().capacity()),
    )
    free = memory.plan_memory(replace(model, footprint=Footprint()), total)
    plan = memory.plan_memory(replace(model, footprint=Footprint(per_few_score=50)), total)
    assert plan.most_tokens < free.most_tokens
    assert plan.pass_bytes >= 16 * 50 * plan.most_tokens
    assert plan.weight_bytes + plan.most_cache_bytes + plan.pass_bytes < 10 * 2**20
    assert model.cache_bytes(plan.most_tokens) <= plan.most_cache_bytes
