from collections import Counter

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtplxd import cpu
from mtplxd.engine.messages import Sampling
from mtplxd.engine.penalties import Penalties
from mtplxd.engine.sampling import Sampler, gumbel_noise, sample

FILTERS = [(0, 1.0, 0.0), (5, 1.0, 0.0), (0, 0.8, 0.0), (0, 1.0, 0.2), (8, 0.7, 0.1), (0, 0.0, 0.0)]


@pytest.fixture(autouse=True)
def compiled_only_on_a_gpu():
    """As when a model has been loaded: on a CPU, each compiled kernel is a run of g++."""
    if mx.default_device().type == mx.DeviceType.cpu:
        mx.disable_compile()


def distribution(logits, temperature, top_k, top_p, min_p):
    """What the filters mean, written the slow way."""
    weights = np.exp((logits - logits.max()).astype(np.float64) / temperature)
    if top_k:
        weights[weights < np.sort(weights)[-top_k]] = 0
    ordered = np.sort(weights)[::-1]
    last = min(np.searchsorted(np.cumsum(ordered) / ordered.sum(), top_p), len(ordered) - 1)
    weights[(weights < ordered[last]) | (weights < min_p * weights.max())] = 0
    return weights / weights.sum()


@pytest.mark.parametrize("filters", FILTERS)
def test_picks_follow_the_filtered_distribution(filters):
    rows, rng = 20_000, np.random.default_rng(0)
    logits = np.round(rng.normal(size=16), 1).astype(np.float32)  # rounding makes ties
    keys = mx.array(rng.integers(2**32, size=rows, dtype=np.uint32))
    picks = sample(mx.array(np.tile(logits, (rows, 1))), keys, 0.8, *filters)
    shares = np.bincount(np.array(picks), minlength=16) / rows
    expected = distribution(logits, 0.8, *filters)
    assert ((shares > 0) == (expected > 0)).all()
    assert np.abs(shares - expected).max() < 0.015


@pytest.mark.skipif(not cpu.active(), reason="needs the native kernels")
@pytest.mark.parametrize("temperature", [0.0, 0.3, 1.0, 100.0])
@pytest.mark.parametrize("filters", [*FILTERS, (2**40, 1.0, 1.0)])
def test_the_native_sampler_agrees_with_the_reference(temperature, filters):
    rng = np.random.default_rng(1)
    logits = (3 * rng.normal(size=(60, 1003))).astype(np.float32)
    logits[:20] = np.round(logits[:20])
    logits[10:30, ::2] = -np.inf
    top_k, top_p, min_p = filters
    sampler = Sampler(Sampling(temperature, top_p, top_k, min_p, seed=3), [])
    pending = mx.zeros((59,), mx.int32)
    native = sampler.pick(mx.array(logits), pending).tolist()
    sampler._sample = sample
    assert native == sampler.pick(mx.array(logits), pending).tolist()


def test_noise_is_finite_and_gumbel():
    keys = mx.array([[0], [1], [2**32 - 1]], mx.uint32)
    noise = np.array(gumbel_noise(mx.arange(100_000, dtype=mx.uint32), keys))
    assert np.isfinite(noise).all()
    assert noise.mean() == pytest.approx(np.euler_gamma, abs=0.01)
    assert abs(np.corrcoef(noise)[0, 1]) < 0.01


def test_neighbouring_seeds_are_not_shifted_copies_of_each_other():
    flat, pending = mx.zeros((200, 1000)), mx.zeros((199,), mx.int32)
    one, two = (Sampler(Sampling(1.0, seed=s), []).pick(flat, pending).tolist() for s in (1, 2))
    for shift in (0, 1):
        assert sum(a == b for a, b in zip(one[shift:], two, strict=False)) < 5
        assert sum(a == b for a, b in zip(one, two[shift:], strict=False)) < 5


def test_a_drafter_with_the_trunks_logits_picks_what_the_trunk_picks():
    logits = mx.array(np.random.default_rng(2).normal(size=(6, 20)).astype(np.float32))
    sampler = Sampler(Sampling(temperature=1.0, top_k=10, frequency_penalty=1.0, seed=-5), [3])
    sampler.commit(7)
    pick = sampler.drafter(1.0)
    drafts = mx.concatenate([pick(index, logits[index : index + 1]) for index in range(5)])
    assert sampler.pick(logits, drafts).tolist()[:5] == drafts.tolist()


def test_a_tiny_temperature_is_greedy():
    logits = mx.array([[30.0, 31.0, -5.0]])
    assert Sampler(Sampling(temperature=1e-40), []).pick(logits).tolist() == [1]


def test_no_penalties_are_applied_unless_asked_for():
    assert Penalties.asked_for(Sampling(temperature=1.0), [1, 2]) is None


tokens = st.lists(st.integers(0, 5), max_size=6)


@settings(max_examples=60)
@given(tokens, tokens, tokens, st.sampled_from([1.0, 1.5]), st.sampled_from([0.0, -0.7, 2.0]))
def test_each_row_is_penalised_for_all_before_it(prompt, reply, drafts, repetition, presence):
    logits = np.random.default_rng(3).normal(size=(len(drafts) + 1, 8)).astype(np.float32)
    penalties = Penalties(
        Sampling(
            repetition_penalty=repetition,
            presence_penalty=presence,
            frequency_penalty=0.25,
            logit_bias={2: 0.5, 7: -3.0},
        ),
        prompt,
    )
    for token in reply:
        penalties.count(token)
    actual = penalties.apply(mx.array(logits), mx.array(drafts, mx.int32) if drafts else None)

    logits[:, [2, 7]] += [0.5, -3.0]
    for row, values in enumerate(logits):
        counts = Counter(reply + drafts[:row])
        for token in {*prompt, *counts}:
            values[token] *= repetition if values[token] < 0 else 1 / repetition
            values[token] -= 0.25 * counts[token] + presence * (counts[token] > 0)
    np.testing.assert_allclose(np.array(actual), logits, atol=1e-5)
