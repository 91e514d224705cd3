"""Rolling back and copying each kind of cache, judged by float32 logits."""

import itertools
import random
from unittest.mock import Mock

import mlx.core as mx
import pytest

from mtplxd.drafters.mtp.one_layer import QUEUE_ROWS
from mtplxd.loader.loading import load_model
from mtplxd.models import adapters
from tests.support.driver import Driver, assert_close, forward
from tests.support.models import MAMBA, golden_copy, rewrite, tiny_model

WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
STOCK_WINDOW = {"model_type": "cohere2", "sliding_window": 16, "sliding_window_pattern": 2}
GOLDEN_KINDS = {
    "delta": "qwen3_next",
    "fused delta": "qwen3_5_hf",
    "shared window": "gemma4_centroid",
}
TINY_KINDS = {
    "attention": {"head": True},
    "window": WINDOW | {"head": True},
    "mamba": MAMBA,
    "stock window": STOCK_WINDOW,
}
TEXT = random.Random(0).choices(range(256), k=400)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    new = tmp_path_factory.mktemp
    settings = {k: golden_copy(v, new("m"), dtype=mx.float32) for k, v in GOLDEN_KINDS.items()}
    settings |= {k: tiny_model(new("m"), **v).settings() for k, v in TINY_KINDS.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adapters, "adapt_layers", Mock(side_effect=adapters.UnpackableError))
        fallback = {"stock window": load_model(settings.pop("stock window"))}
    return fallback | {kind: load_model(each) for kind, each in settings.items()}


@pytest.fixture(params=[*GOLDEN_KINDS, *TINY_KINDS])
def model(request, models):
    return models[request.param]


def logits(model, tokens, cache=None, **options):
    return model.target.logits(forward(model, tokens, cache or model.target.new_cache(), **options))


def test_any_mix_of_passes_and_rollbacks_equals_one_pass(model):
    expected = logits(model, TEXT[:110])
    chance, cache = random.Random(1), model.target.new_cache()
    while (done := cache.offset) < 100:
        kept, dropped = chance.choice([0, 1, 1, 2, 4]), chance.choice([0, 0, 1, 3])
        if kept + dropped:
            found = logits(model, TEXT[done : done + kept] + [7] * dropped, cache, reversible=True)
            cache.rollback(dropped)
            assert cache.offset == done + kept
            if kept:
                assert_close(found[:kept], expected[done : done + kept])


def test_several_reversible_passes_go_back_as_one(model):
    """As a draft model's do."""
    expected, cache = logits(model, TEXT[:300]), model.target.new_cache()
    logits(model, TEXT[:250], cache)
    for kept in [0, 1, 2, 3, 4, 5] * 3:
        done = cache.offset
        tokens = TEXT[done : done + kept] + [7] * (5 - kept)
        for part in (tokens[:2], tokens[2:3], tokens[3:4], tokens[4:]):
            logits(model, part, cache, reversible=True)
        cache.rollback(5 - kept)
    assert_close(logits(model, TEXT[295:300], cache), expected[295:])


def test_a_window_of_16_decodes_as_plainly_before_and_after_it_fills(models):
    plain, drafting = Driver(models["window"], TEXT[:4]), Driver(models["window"], TEXT[:4])
    truth = [plain.tokens[0], *(plain.step() for _ in range(104))]
    expected = logits(models["window"], TEXT[:4] + truth)
    positions = itertools.cycle(range(4))
    while (done := len(drafting.tokens)) < 100:
        wrong = next(positions)
        drafts = [token ^ (i == wrong) for i, token in enumerate(truth[done : done + 3])]
        assert drafting.verify(drafts) == wrong
        assert_close(drafting.logits[0], expected[done + 3])
    assert drafting.tokens[:100] == truth[:100]


@pytest.mark.parametrize("wrong", [0, 1, 2])
def test_recurrent_and_convolution_state_match_plain_decoding(models, wrong):
    plain, drafting = Driver(models["delta"], TEXT[:9]), Driver(models["delta"], TEXT[:9])
    truth = [plain.step() for _ in range(wrong + 1)]
    assert drafting.verify([*truth[:wrong], truth[wrong] ^ 1, 5, 5][:3]) == wrong
    for ours, theirs in zip(drafting.cache.layers[:3], plain.cache.layers[:3], strict=True):
        assert_close(ours.arrays()[0], theirs.arrays()[0], 1e-4)
        assert_close(ours.state, theirs.state, 1e-4)


@pytest.mark.parametrize("kind", ["delta", "fused delta", "shared window", "window"])
def test_rollback_makes_no_second_pass(models, kind, monkeypatch):
    cache = Driver(models[kind], TEXT[:40]).cache
    logits(models[kind], TEXT[:4], cache, reversible=True)
    monkeypatch.setattr(models[kind].target, "forward", None)
    cache.rollback(2)
    assert cache.offset == 42


def test_verifying_does_not_expand_the_latent_context(tmp_path):
    latent = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "v_head_dim": 256}
    tiny = tiny_model(tmp_path, model_type="deepseek_v3", num_hidden_layers=1, **latent)
    sequence = Driver(load_model(tiny.settings()), TEXT)
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    sequence.verify([1, 2, 3])
    assert mx.get_peak_memory() - before < len(TEXT) * 256 * 4  # The values of one head.


def test_gemma_s_rounds_do_not_copy_its_windows(tmp_path, stock_kernels):
    window, head = 2048, {"head_dim": 128, "num_attention_heads": 1, "num_kv_shared_layers": 0}
    gemma = {"model_type": "gemma4_text", "layer_types": WINDOW["layer_types"]}
    sizes = {"global_head_dim": 16, "hidden_size_per_layer_input": 0, "sliding_window": window}
    model = load_model(tiny_model(tmp_path, **gemma | head | sizes).settings())
    cache = model.target.new_cache()
    cache.restore_rows([mx.zeros((3008, 1, 16))] * 2)
    cache.restore_rest([mx.zeros((window, 1, 128))] * 2, 3008)
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    for _ in range(8):
        mx.eval(logits(model, TEXT[:4], cache, reversible=True))
        mx.synchronize()
        cache.rollback(2)
    assert mx.get_peak_memory() - before < window * 128 * 4 / 2  # Half of the keys alone.


def test_a_copy_and_its_original_go_their_own_ways(model):
    original = model.target.new_cache()
    for tokens in (TEXT[:20], TEXT[20:21]):
        mx.eval(logits(model, tokens, original), original.arrays())
    copy = original.copy()
    for index in range(3):
        for cache, tail in ((original, TEXT[50:]), (copy, TEXT[90:])):
            expected = logits(model, TEXT[:21] + tail[: index + 1])[-1:]
            assert_close(logits(model, tail[index : index + 1], cache), expected)


def test_only_plain_attention_can_be_cut(models):
    assert [kind for kind, m in models.items() if m.target.new_cache().is_trimmable] == [
        "attention"
    ]
    with pytest.raises(ValueError, match="cannot trim"):
        Driver(models["delta"], TEXT[:9]).cache.copy(4)


def dequantized(tensors):
    for module in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
        packed = [tensors.pop(f"{module}.{part}") for part in ("weight", "scales", "biases")]
        tensors[f"{module}.weight"] = mx.dequantize(*packed, group_size=64, bits=8)
    return tensors


@pytest.mark.parametrize("native", [True, False])
def test_a_cut_copy_drafts_like_a_fresh_start(tmp_path, native, request):
    if not native:
        request.getfixturevalue("stock_kernels")
    tiny = tiny_model(tmp_path, head=True)
    # A GPU rounds a quantized product differently for few rows and for many.
    rewrite(tiny.head / "model.safetensors", dequantized)
    model = load_model(tiny.settings())
    long = Driver(model, TEXT[:300])
    long.prefill(TEXT[300:310])  # These wait in the head's queue.
    for length in (1, 30, 298, 299, 300, 301, 305, 310):
        cut = Driver(model, [0])
        cut.go_on_from(long, length)
        cut.tokens = [cut.prefill([TEXT[length], 9])]
        assert length > 30 or cut.cache.nbytes < long.cache.nbytes
        fresh = Driver(model, [*TEXT[: length + 1], 9])
        assert_close(cut.logits, fresh.logits)
        assert_close(cut.draft(2)[1], fresh.draft(2)[1], 1e-2)


def test_drafting_leaves_no_trace_and_a_plain_run_is_caught_up(models):
    model = models["delta"]
    running = Driver(model, TEXT[:5])
    for index in range(5, 2 * QUEUE_ROWS + 20):
        if index in (10, 11):
            running.tokens = TEXT[index : index + 1]
            running.draft(3)
        running.tokens = [running.prefill(TEXT[index : index + 1])]
    assert_close(running.draft(3)[1], Driver(model, TEXT[: index + 1]).draft(3)[1])


def test_sizes_are_those_of_the_memory_held(model):
    def settled():
        mx.synchronize()
        return mx.get_active_memory()

    Driver(model, TEXT[:2])
    before = settled()
    sequence = Driver(model, TEXT[:256])
    parts = [each.copy() for each in (sequence.cache, sequence.state) if each]
    del sequence
    mx.eval([each.arrays() for each in parts])
    held = settled() - before
    # A GPU's allocator rounds up to pages of 16 KiB, and reuses buffers that are a page larger.
    pages = sum(len(each.arrays()) for each in parts) if mx.default_device() == mx.gpu else 0
    slack = 20_000 + pages * 2**14
    # Some of Mamba's state is a view that mlx-lm keeps of the last pass.
    if model.info.family != "mamba":
        assert sum(each.nbytes for each in parts) == pytest.approx(held, rel=0.1, abs=slack)
    assert 0 < parts[0].nbytes <= model.target.cache_bytes(257)
