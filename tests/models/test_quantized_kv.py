"""Keys and values of 8 bits: what they change, what they save, and what they must not change."""

import random

import mlx.core as mx
import pytest
from structlog.testing import capture_logs

from mtplxd import cpu
from mtplxd.loader.inspection import CACHE_TOKENS, inspect
from mtplxd.loader.loading import load_model
from mtplxd.models.caches.quantized import Affine
from mtplxd.models.operations import AttentionOptions, Operations
from tests.engine.test_batching import random_requests, run_alone, run_crowded
from tests.models.test_caches import WINDOW
from tests.support.driver import Driver, assert_close, forward
from tests.support.engines import engine_for
from tests.support.models import golden_copy, tiny_model

TEXT = random.Random(0).choices(range(256), k=60)
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "v_head_dim": 16}
KINDS = {
    "plain": {"head": True, "head_dim": 48},
    "window": WINDOW | {"head": True},
    "latent": LATENT | {"model_type": "deepseek_v3", "num_hidden_layers": 1},
    "shared window": "gemma4_centroid",
}


@pytest.fixture(params=["native", "stock"])
def kernels(request):
    if request.param == "stock":
        request.getfixturevalue("stock_kernels")
    elif not cpu.active():
        pytest.skip("the native CPU kernels are not in use")


def with_and_without(settings):
    return load_model(settings), load_model(settings.model_copy(update={"kv_bits": 8}))


@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_drafts_move_a_little_in_any_kind_of_pass(tmp_path, kernels, kind):
    if isinstance(KINDS[kind], str):
        settings = golden_copy(KINDS[kind], tmp_path, dtype=mx.float32)
    else:
        settings = tiny_model(tmp_path, **KINDS[kind]).settings()
    found = []
    for model in with_and_without(settings):
        sequence = Driver(model, TEXT[:40])
        logits = [sequence.logits]
        for part in (TEXT[40:41], TEXT[41:45], TEXT[45:46]):
            sequence.prefill(part)
            logits.append(sequence.logits)
        sequence.tokens = [9]
        drafts = [sequence.draft(1)[1]] if model.drafter else []
        found.append(mx.softmax(mx.concatenate(logits + drafts), axis=-1))
    assert 0 < mx.abs(found[0] - found[1]).sum(axis=-1).max() < 0.1


@pytest.mark.parametrize(("rows", "window"), [(1, None), (1, 9), (5, None), (5, 9), (20, 9)])
@pytest.mark.parametrize("size", [40, 128])
def test_attention_in_mlx_s_format_is_that_on_the_widened_keys(rows, window, size):
    mx.random.seed(0)
    queries, operations = mx.random.normal((1, 6, rows, size)), Operations()
    keys, values = (Affine(Affine.encode(mx.random.normal((1, 2, 30, size)))) for _ in range(2))
    wide = [each.dequantize()[..., :size] for each in (keys, values)]
    found = keys.attention(operations, queries, values, AttentionOptions(0.1, window))[..., :size]
    assert_close(found, operations.attention(queries, *wide, AttentionOptions(0.1, window)))


def test_the_fused_stack_and_the_adapter_round_alike(tmp_path, monkeypatch):
    if not cpu.active():
        pytest.skip("the native CPU kernels are not in use")
    settings = tiny_model(tmp_path, head_dim=48, num_hidden_layers=1).settings(kv_bits=8)
    fused = load_model(settings)
    monkeypatch.setattr(cpu, "fuse", lambda *_: None)
    found = [forward(m, TEXT * 2, m.target.new_cache()) for m in (fused, load_model(settings))]
    assert_close(*found, 1e-5)


def test_caches_take_at_most_0_55_of_16_bits_and_the_plan_knows(tmp_path, kernels):
    tiny = tiny_model(tmp_path, head_dim=64, dtype=mx.bfloat16)
    models = with_and_without(tiny.settings(quantize="8"))
    wide, narrow = (Driver(model, TEXT).cache.nbytes for model in models)
    assert narrow <= 0.55 * wide
    assert narrow <= models[1].cache_bytes(len(TEXT))
    assert models[1].cache_bytes(5000) / models[0].cache_bytes(5000) == narrow / wide
    told = inspect(str(tiny.folder), tiny.settings(kv_bits=8)).cache_bytes
    assert told == CACHE_TOKENS * Driver(models[1], TEXT * 4).cache.nbytes // 256
    assert models[0].info.fingerprint != models[1].info.fingerprint


@pytest.mark.parametrize("kind", ["plain", "window"])
def test_one_seed_gives_one_text_at_every_depth_and_load(tmp_path, kernels, kind):
    settings, chance = tiny_model(tmp_path, **KINDS[kind]).settings(kv_bits=8), random.Random(kind)
    requests = random_requests(chance, TEXT[:20], 5, 30)
    with engine_for(settings, prefix_cache_bytes=0) as engine:
        expected = {request.id: run_alone(engine, request) for request in requests}
        engine.update(engine.settings.model_copy(update={"prefix_cache_bytes": None}))
        sent, outcomes = run_crowded(engine, requests, chance)
    for name, tokens in sent.items():
        alone = expected[name]
        alone = alone[: len(tokens)] if outcomes[name].finish_reason == "cancelled" else alone
        assert [token.id for token in tokens] == [token.id for token in alone]
        assert tokens == alone or not cpu.active()  # log probabilities and all
    assert any(each.usage.rejected_draft_tokens for each in outcomes.values())


def test_a_fallback_model_says_so_and_keeps_its_cache(tmp_path):
    settings = tiny_model(tmp_path, model_type="gemma2").settings()
    with capture_logs() as logs:
        wide, narrow = with_and_without(settings)
    assert sum("kv_bits does not apply" in each["event"] for each in logs) == 1
    assert narrow.cache_bytes(1000) == wide.cache_bytes(1000)
