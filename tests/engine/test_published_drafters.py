"""The published drafters in the engine."""

from dataclasses import replace

import mlx.core as mx
import pytest

from mtplxd import cpu
from mtplxd.controller.cutoff import Cutoff, margin_for
from mtplxd.engine.batch import ScheduledBatch, ScheduledRequest
from mtplxd.engine.request import Request, SamplingParams
from mtplxd.engine.runner.runner import Runner
from mtplxd.loader.loading import load_model
from tests.support.engines import engine_for, together
from tests.support.models import PUBLISHED, golden, golden_case, golden_copy, golden_tensors


@pytest.fixture(scope="module", params=PUBLISHED)
def served(request, tmp_path_factory):
    settings = golden_copy(request.param, tmp_path_factory.mktemp("case"), dtype=mx.float32)
    case = golden_case(request.param)
    with engine_for(settings, context_drafts=False) as engine:
        yield (
            engine,
            case,
            Request("test", case["input_ids"], 24, SamplingParams(), 3, ignore_eos=True),
        )


def drafts(completion):
    return [list(round.drafts) for round in completion.rounds]


def test_the_rounds_are_the_references_when_cold_and_from_the_prefix_cache(served):
    engine, case, wanted = served
    for cached in (0, len(wanted.prompt) - 1):
        completion = engine.run(wanted)
        assert completion.outcome.usage.prompt_tokens_details.cached_tokens == cached
        assert completion.tokens == case["greedy_tokens"]
        assert drafts(completion)[:8] == case["round_drafts"][:8]


def test_one_seed_gives_one_text_at_every_depth_and_in_a_batch(served):
    engine, _, wanted = served
    sampling = SamplingParams(temperature=1.5, top_k=40, presence_penalty=0.3, seed=4)
    requests = [replace(wanted, sampling=sampling, draft_block_size=n) for n in (0, 1, 99, None)]
    alone = [engine.run(each) for each in requests]
    shared = [each.result() for each in together(engine, requests)]
    assert all(each.tokens == alone[0].tokens for each in alone + shared)
    assert drafts(shared[2]) == drafts(alone[2])
    assert len(drafts(alone[2])[0]) == engine.info.depths.maximum


def test_drafts_get_the_targets_noise(served):
    """So hot a sampler picks by the noise alone, among the tokens that the drafter offers."""
    engine, case, wanted = served
    usage = engine.run(
        replace(wanted, sampling=SamplingParams(1000.0, seed=1), max_tokens=60)
    ).outcome.usage
    assert usage.accepted_draft_tokens >= {"dflash2": 1, "eagle3": 8}.get(case["drafter"], 35)


@pytest.mark.skipif(not cpu.active(), reason="only the native kernels read drafts within a round")
def test_dsparks_confidence_decides_how_many_rows_are_verified():
    name = "published/dspark_qwen3"
    case, runner = golden_case(name), Runner(load_model(golden(name)))
    margins = [margin_for(odds) for odds in golden_tensors(name)["block_confidence"].tolist()]
    runner.open(0, Request("test", case["input_ids"]))
    runner.caches.create(0)
    runner.start(ScheduledBatch([ScheduledRequest(0, 0, case["input_ids"])]))
    first = [runner.finish()[0].sampled[0].id]
    runner.commit(0, len(case["input_ids"]), first)
    terms = Cutoff([0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.9, 0.9], [0.1] * 6)
    runner.start(
        ScheduledBatch([ScheduledRequest(0, len(case["input_ids"]), first, depth=7, cutoff=terms)])
    )
    (result,) = runner.finish()
    assert result.margins == pytest.approx(margins[: len(result.margins)], abs=0.02)
    assert 1 < result.num_verified == len(result.margins) < 7
    assert terms.goes_on(result.margins[:-1]) and not terms.goes_on(result.margins)
