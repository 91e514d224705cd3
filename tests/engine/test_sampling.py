from collections import Counter
from unittest.mock import patch

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtplxd import cpu
from mtplxd.engine.request import Request, SamplingParams
from mtplxd.engine.runner import sampling as sampling_module
from mtplxd.engine.runner.sampling import Penalties, Sampler
from mtplxd.models.backend import current_backend
from mtplxd.models.operations import Operations
from mtplxd.models.protocols import SamplingRow
from mtplxd.models.sampler import gumbel_noise, top_indices

FILTERS = [(0, 1.0, 0.0), (5, 1.0, 0.0), (0, 0.8, 0.0), (0, 1.0, 0.2), (8, 0.7, 0.1), (0, 0.0, 0.0)]


def pick(logits, sampling, operations=None):
    """One token for each row, at the positions from 0 on."""
    sampler = Sampler(Request("test", [], sampling=sampling))
    draws = [sampler.row(position) for position in range(len(logits))]
    return (operations or current_backend().operations).sample(logits, draws)[0].tolist()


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
    draws = [SamplingRow(key, 0.8, *filters) for key in rng.integers(2**32, size=rows).tolist()]
    picks, _ = Operations().sample(mx.array(np.tile(logits, (rows, 1))), draws)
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
    sampling = SamplingParams(temperature, top_p, top_k, min_p, seed=3)
    assert pick(mx.array(logits), sampling) == pick(mx.array(logits), sampling, Operations())


@pytest.mark.skipif(not cpu.active(), reason="needs the native kernels")
@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_the_margin_is_the_lead_after_temperature_and_noise(temperature):
    logits = mx.array(np.random.default_rng(4).normal(size=(200, 5003)).astype(np.float32) ** 3)
    draws = [SamplingRow(key, temperature, 0, 1.0, 0.0) for key in range(200)]
    noise = gumbel_noise(mx.arange(5003, dtype=mx.uint32), mx.arange(200, dtype=mx.uint32)[:, None])
    scores = np.sort(np.array(logits / temperature + noise if temperature else logits))
    _, margins = current_backend().operations.sample(logits, draws)
    np.testing.assert_allclose(margins, np.minimum(scores[:, -1] - scores[:, -2], 8), atol=1e-3)


def test_rows_with_different_filters_are_picked_as_they_are_alone():
    logits = mx.array(np.random.default_rng(5).normal(size=(12, 50)).astype(np.float32))
    draws = [SamplingRow(row, row % 3 / 2, *FILTERS[row // 2]) for row in range(12)]
    for operations in Operations(), current_backend().operations:
        alone = [operations.sample(logits[i : i + 1], [draws[i]])[0].item() for i in range(12)]
        assert operations.sample(logits, draws)[0].tolist() == alone


@pytest.mark.parametrize("size", [7, 1003, 4096])
@pytest.mark.parametrize("count", [1, 3, 7, 20, 400])
def test_the_top_indices_are_those_that_a_whole_sort_finds(size, count):
    count = min(count, size)
    scores = np.random.default_rng(6).normal(size=(6, size)).astype(np.float32)
    scores[0] = np.round(scores[0])
    scores[1], scores[2] = np.sort(scores[1]), -np.sort(scores[2])  # The best are neighbours.
    scores[3, :-2] = -np.inf
    found = np.array(top_indices(mx.array(scores), count))
    assert all(len(set(row)) == count for row in found.tolist())
    best = np.sort(np.take_along_axis(scores, found, axis=-1))
    np.testing.assert_array_equal(best, np.sort(scores)[:, -count:])


def test_top_k_sorts_only_a_small_part_of_the_vocabulary(monkeypatch):
    lengths = []

    def noting(sort):
        return lambda x, *args, **kwargs: lengths.append(x.shape[-1]) or sort(x, *args, **kwargs)

    for name in ("sort", "argsort", "partition", "argpartition", "topk"):
        monkeypatch.setattr(mx, name, noting(getattr(mx, name)))
    logits = mx.round(mx.random.normal((3, 248_320), key=mx.random.key(0)) * 2)  # many ties
    sampling = SamplingParams(1.0, top_p=0.95, top_k=20, seed=1)
    assert pick(logits, sampling, Operations()) == pick(logits, sampling)
    assert 0 < max(lengths) <= 2560


def test_noise_is_finite_and_gumbel():
    keys = mx.array([[0], [1], [2**32 - 1]], mx.uint32)
    noise = np.array(gumbel_noise(mx.arange(100_000, dtype=mx.uint32), keys))
    assert np.isfinite(noise).all()
    assert noise.mean() == pytest.approx(np.euler_gamma, abs=0.01)
    assert abs(np.corrcoef(noise)[0, 1]) < 0.01


def test_neighbouring_seeds_are_not_shifted_copies_of_each_other():
    one, two = (pick(mx.zeros((200, 1000)), SamplingParams(1.0, seed=seed)) for seed in (1, 2))
    for shift in (0, 1):
        assert sum(a == b for a, b in zip(one[shift:], two, strict=False)) < 5
        assert sum(a == b for a, b in zip(one, two[shift:], strict=False)) < 5


def test_a_tiny_temperature_is_greedy():
    logits = mx.array([[30.0, 31.0, -5.0]])
    assert pick(logits, SamplingParams(temperature=1e-40)) == [1]


def test_no_penalties_are_applied_unless_asked_for():
    assert Penalties.asked_for(SamplingParams(temperature=1.0), [1, 2]) is None


tokens = st.lists(st.integers(0, 5), max_size=6)


@pytest.mark.parametrize("padded", [False, True])
@settings(max_examples=60)
@given(tokens, tokens, tokens, st.sampled_from([1.0, 1.5]), st.sampled_from([0.0, -0.7, 2.0]))
def test_each_row_is_penalised_for_all_before_it(
    padded, prompt, reply, drafts, repetition, presence
):
    logits = np.random.default_rng(3).normal(size=(len(drafts) + 1, 8)).astype(np.float32)
    penalties = Penalties(
        SamplingParams(
            repetition_penalty=repetition,
            presence_penalty=presence,
            frequency_penalty=0.25,
            logit_bias={2: 0.5, 7: -3.0},
        ),
        prompt,
        compiled=padded,
    )
    for token in reply:
        penalties.count(token)
    with patch.object(sampling_module, "_compiled_penalize", sampling_module._penalize):  # no g++
        actual = penalties.apply(mx.array(logits), mx.array(drafts, mx.int32) if drafts else None)

    logits[:, [2, 7]] += [0.5, -3.0]
    for row, values in enumerate(logits):
        counts = Counter(reply + drafts[:row])
        for token in {*prompt, *counts}:
            values[token] *= repetition if values[token] < 0 else 1 / repetition
            values[token] -= 0.25 * counts[token] + presence * (counts[token] > 0)
    np.testing.assert_allclose(np.array(actual), logits, atol=1e-5)
