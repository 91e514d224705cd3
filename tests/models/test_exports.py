"""Every kind of cache as plain arrays and back, bit for bit, also with keys of 8 bits."""

import random

import mlx.core as mx
import pytest

from mtplxd import cpu
from mtplxd.loader.loading import load_model
from tests.models.test_caches import MAMBA, STOCK_WINDOW, WINDOW
from tests.support.driver import forward
from tests.support.models import golden, tiny_model

TEXT = random.Random(0).choices(range(256), k=160)
KINDS = {
    "fused": {},
    "fused delta": "qwen3_5_hf",
    "delta": "qwen3_next",
    "shared window": "gemma4_centroid",
    "window": WINDOW,
    "stock bfloat16": WINDOW | {"dtype": mx.bfloat16},
    "fallback": {"model_type": "gemma2"},
    "traced mamba": MAMBA,
    "traced window": STOCK_WINDOW,
}
NAMES = [*KINDS, "fused kv8", "window kv8", "stock bfloat16 kv8"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def load(name):
        kind = KINDS[name.removesuffix(" kv8")]
        options = {"head": "none"} | ({"kv_bits": 8} if name.endswith("kv8") else {})
        with pytest.MonkeyPatch.context() as patch:
            if name.startswith("stock"):
                patch.setattr(cpu, "active", lambda: False)
            if isinstance(kind, str):
                return load_model(golden(kind, **options))
            return load_model(tiny_model(tmp_path_factory.mktemp("m"), **kind).settings(**options))

    return {name: load(name) for name in NAMES}


def after_a_round(model):
    """A cache of 142 tokens, whose last pass was partly rolled back."""
    cache = model.target.new_cache()
    mx.eval(forward(model, TEXT[:140], cache))
    mx.eval(forward(model, [*TEXT[140:142], 7, 7], cache, reversible=True))
    cache.rollback(2)
    return cache


def exported(cache, *ends):
    ranges = zip((0, *ends), (*ends, cache.offset), strict=True)
    return [cache.export_rows(*each) for each in ranges], cache.export_rest()


def restored(model, blocks, rest, length=142):
    cache = model.target.new_cache()
    cache.reserve(100)
    for rows in blocks:
        cache.restore_rows(rows)
    cache.restore_rest(rest, length)
    return cache


@pytest.mark.parametrize("name", NAMES)
def test_a_restored_cache_goes_on_with_the_same_bits(models, name):
    model = models[name]
    original = after_a_round(model)
    blocks, rest = exported(original, 5, 5, 70)
    assert bool(rest) != original.is_trimmable
    assert all(len(each) == 65 for each in blocks[2])
    # What has been exported stays as it is while the original goes on.
    expected = [forward(model, part, original) for part in (TEXT[142:143], TEXT[143:])]
    mx.eval(expected)
    blocks[2:3] = [each[:30] for each in blocks[2]], [each[30:] for each in blocks[2]]
    for _ in range(2):
        twin = restored(model, blocks, rest)
        assert twin.offset == 142
        for part, hidden in zip((TEXT[142:143], TEXT[143:]), expected, strict=True):
            assert mx.array_equal(forward(model, part, twin), hidden)


def test_restoring_onto_a_copy_leaves_its_original_alone(models):
    model = models["fused"]
    original, other = after_a_round(model), model.target.new_cache()
    (before,) = original.export_rows(0, 142)
    forward(model, TEXT[::-1], other)
    copy = original.copy(70)
    copy.restore_rows(other.export_rows(70, 100))
    assert mx.array_equal(original.export_rows(0, 142)[0], before)
    assert mx.array_equal(copy.export_rows(0, 70)[0], before[:70])


@pytest.mark.parametrize("name", NAMES)
def test_arrays_of_another_shape_or_length_are_refused(models, name):
    model = models[name]
    cache = after_a_round(model)
    (rows,), rest = exported(cache)
    spoilers = (
        lambda arrays: [*arrays, arrays[-1]],
        lambda arrays: [*arrays[:-1], arrays[-1][..., 1:]],
        lambda arrays: [*arrays[:-1], arrays[-1].astype(mx.int16)],
        lambda arrays: [*arrays[:-1], arrays[-1].flatten()],
    )
    cases = [([spoil(rows)], rest) for spoil in spoilers if rows]
    cases += [([rows], spoil(rest)) for spoil in (*spoilers, lambda _: []) if rest]
    cases += [([[each[1:] for each in rows]], rest)] if rows else []
    for case in cases:
        with pytest.raises(ValueError, match="exported"):
            restored(model, *case)
    with pytest.raises(ValueError, match="tokens"):
        cache.export_rows(0, 143)


def test_the_format_differs_where_the_bits_do(models):
    names = [name for name in NAMES if name.split()[0] in ("window", "stock")] + ["fallback"]
    names += [name for name in ("fused", "fused kv8") if cpu.active()]
    assert len({models[name].target.cache_format for name in names}) == len(names)
