import itertools

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_map
from mlx_lm.models import llama, olmo2, qwen2, qwen3, smollm3

from mtplxd import cpu
from mtplxd.cpu.library import native, threads
from mtplxd.loader.loading import load_model
from mtplxd.models.protocols import ForwardBatch, Span
from tests.support.models import golden_copy

SHAPES = {
    "model_type": "tiny",
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "intermediate_size": 160,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "vocab_size": 80,
    "max_position_embeddings": 1024,
    "rope_theta": 1e4,
    "tie_word_embeddings": True,
}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
TOKENS = mx.array([token * 7 % 80 for token in range(300)])


def build(family=llama, bits=None, **changes):
    mx.random.seed(0)
    model = family.Model(family.ModelArgs.from_dict(SHAPES | changes)).model
    model.update(tree_map(lambda x: x + 0.1 * mx.random.normal(x.shape), model.parameters()))
    if bits:
        nn.quantize(model, 32, bits)
    return model


def fuse(model, kv_bits=None):
    cpu.accelerate(model, packed=True)
    return cpu.fuse(model.layers, model.norm, kv_bits)


def read(fused, x, cache):
    return fused(ForwardBatch.appending([Span(cache, len(x))], embeddings=x))


def in_passes(fused, x, sizes):
    cache, outputs, sizes = fused.new_cache(), [], itertools.cycle(sizes)
    while cache.offset < len(x):
        outputs.append(read(fused, x[cache.offset : cache.offset + next(sizes)], cache))
    return mx.concatenate(outputs)


@pytest.mark.parametrize(
    ("family", "bits", "changes"),
    [
        (llama, None, {}),
        (llama, 8, {"rope_scaling": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
        (llama, None, {"rope_traditional": True}),
        (llama, None, {"rope_scaling": LLAMA3_ROPE | {"rope_type": "yarn"}}),
        (smollm3, None, {"no_rope_layer_interval": 2}),
        (qwen2, 4, {}),
        (qwen3, None, {"head_dim": 48}),
    ],
)
def test_fused_blocks_match_mlx_lm(kernels, family, bits, changes):
    model = build(family, bits, **changes)
    expected = model(TOKENS[None, :40])[0]
    found = in_passes(fuse(model), model.embed_tokens(TOKENS[:40]), [33, 1])
    assert mx.abs(found - expected).max() < (1e-2 if bits else 1e-4)


@pytest.mark.parametrize("size", [16, 48, 64])
def test_keys_and_values_of_8_bits_change_the_states_a_little(kernels, size):
    model = build(head_dim=size)
    expected, x = model(TOKENS[None, :80])[0], model.embed_tokens(TOKENS[:80])
    error = mx.abs(in_passes(fuse(model, 8), x, [70, 1]) - expected)
    assert 1e-4 < error.mean() < 0.02
    assert error.max() < 0.3


@pytest.mark.parametrize(("bits", "kv_bits"), [(None, None), (8, None), (8, 8)])
def test_bits_do_not_depend_on_how_rows_are_split_into_passes(kernels, bits, kv_bits):
    model = build(bits=bits, head_dim=48)
    fused, x = fuse(model, kv_bits), model.embed_tokens(TOKENS)
    whole = in_passes(fused, x, [300])
    assert mx.array_equal(in_passes(fused, x, [1]), whole)
    assert mx.array_equal(in_passes(fused, x, [2, 7, 41, 3, 4]), whole)


def test_bits_do_not_depend_on_the_number_of_threads():
    model = build(bits=8)
    fused, x = fuse(model), model.embed_tokens(TOKENS[:80])
    results = []
    for count in (1, 5, threads()):
        native().configure(cpu.variant(), count)
        results.append(in_passes(fused, x, [70, 1, 3]).tolist())
    assert results[0] == results[1] == results[2]


def test_fill_rollback_and_copy_leave_what_a_plain_pass_leaves():
    model = build(bits=8)
    fused, x = fuse(model), model.embed_tokens(TOKENS[:40])
    expected, cache = in_passes(fused, x, [40]), fused.new_cache()
    fused.fill(ForwardBatch.appending([Span(cache, 25)], embeddings=x[:25]))
    cut = cache.copy(18)
    cache.rollback(10)
    read(fused, x[30:], cache)
    cache.rollback(10)
    assert mx.array_equal(read(fused, x[15:], cache), expected[15:])
    assert mx.array_equal(read(fused, x[18:], cut), expected[18:])


def test_a_copy_shares_every_page_until_it_writes_to_one():
    model = build(bits=8)
    fused, x = fuse(model), model.embed_tokens(TOKENS)
    cache = fused.new_cache()
    mx.eval(read(fused, x[:290], cache), x)
    mx.synchronize()
    mx.clear_cache()  # Or a page could get a larger buffer that an earlier test has freed.
    before, copies = mx.get_active_memory(), [cache.copy(270) for _ in range(10)]
    assert mx.get_active_memory() == before
    for copy in copies:
        mx.eval(read(fused, x[:1], copy))
    mx.synchronize()
    assert mx.get_active_memory() - before == pytest.approx(10 * cache.nbytes / 5, rel=0.05)
    assert mx.array_equal(read(fused, x[290:], cache), in_passes(fused, x, [300])[290:])


def test_the_last_two_holders_of_a_delta_state_may_share_a_pass(kernels, tmp_path):
    target = load_model(golden_copy("qwen3_5_hf", tmp_path, head="none")).target
    assert target.path == "fused"

    def last_rows(*spans):
        tokens = mx.concatenate([TOKENS[: span.rows] for span in spans])
        return target.forward(ForwardBatch.appending(spans, tokens))[-2:].tolist()

    for _ in range(20):
        first, alone = target.new_cache(), target.new_cache()
        last_rows(Span(first, 9), Span(alone, 9))
        # One thread is busy with the prompt, so the other runs the later twin before the earlier.
        twins = last_rows(Span(target.new_cache(), 300), Span(first, 1), Span(first.copy(), 1))
        assert twins == 2 * last_rows(Span(alone, 1))


def test_a_pass_refuses_rows_that_do_not_fit_its_caches():
    models = build(), build()
    fused, other = (fuse(model) for model in models)
    x, cache = models[0].embed_tokens(TOKENS[:4]), fused.new_cache()
    for spans in [(cache, 3)], [(cache, 2), (cache, 2)], [(other.new_cache(), 4)], []:
        with pytest.raises(ValueError, match="native kernel needs"):
            fused(ForwardBatch([Span(*span) for span in spans], [0] * len(x), None, x))
    for wrong in lambda: cache.rollback(1), lambda: cache.copy(1):
        with pytest.raises(ValueError, match="native kernel needs"):
            wrong()


@pytest.mark.parametrize(("family", "bits"), [(olmo2, None), (llama, 6)])
def test_blocks_that_cannot_fuse_still_run_on_native_layers(family, bits):
    model = build(family, bits)
    expected = model(TOKENS[None, :20])
    assert fuse(model) is None
    assert mx.abs(model(TOKENS[None, :20]) - expected).max() < 1e-4
