"""A smaller model as the drafter."""

import shutil
from dataclasses import replace

import pytest

from mtplxd import cpu
from mtplxd.engine.request import Request, SamplingParams
from mtplxd.errors import ModelError
from mtplxd.loader.inspection import inspect
from mtplxd.loader.loading import load_model
from mtplxd.settings import Settings
from tests.support.driver import Driver, assert_close
from tests.support.engines import WatchedTarget, engine_for, together
from tests.support.models import GOLDEN, edit_json, golden, rewrite, tiny_model

PROMPT = [token * 7 % 251 for token in range(90)]
HYBRID = {
    "model_type": "qwen3_next",
    "full_attention_interval": 2,
    "linear_num_value_heads": 2,
    "linear_num_key_heads": 1,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "num_experts": 0,
    "num_experts_per_tok": 0,
    "decoder_sparse_step": 1,
    "shared_expert_intermediate_size": 0,
    "mlp_only_layers": [],
    "moe_intermediate_size": 0,
    "partial_rotary_factor": 0.25,
}
KINDS = {
    "fused": {},
    "window": {"model_type": "gemma3_text", "sliding_window": 8, "sliding_window_pattern": 2},
    "hybrid": HYBRID,
    "packed": {"model_type": "olmo2"},
    "fallback": {"model_type": "gemma2"},
}


def pair(folder, **config):
    """A target of three layers, and as its draft model the first two: right about half the time."""
    target = tiny_model(folder, num_hidden_layers=3, **config)
    small = shutil.copytree(target.folder, folder / "small")
    edit_json(small / "config.json", num_hidden_layers=2)
    rewrite(
        small / "model.safetensors",
        lambda stored: {k: v for k, v in stored.items() if ".2." not in k},
    )
    return target.settings(head=str(small))


def request(name="test", depth=None, prompt=PROMPT, temperature=0.7, tokens=40):
    return Request(
        name, prompt, tokens, SamplingParams(temperature, seed=1), depth, True, top_logprobs=1
    )


@pytest.mark.parametrize("native", [True, False], ids=["native", "mlx"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_text_is_the_targets_at_any_depth_and_load(tmp_path, monkeypatch, kind, native):
    if not native:
        monkeypatch.setattr(cpu, "active", lambda: False)
    asked = [
        request(str(n), depth, PROMPT[: 90 - 20 * n], temperature=n % 2 * 0.7, tokens=25)
        for n, depth in enumerate((None, 8, 3, 1))
    ]
    with engine_for(pair(tmp_path, **KINDS[kind]), context_drafts=False) as engine:
        expected = [engine.run(replace(each, draft_block_size=0)).tokens for each in asked]
        replies = [collector.result() for collector in together(engine, asked)]
        replies += [engine.run(each) for each in asked[:2]]
    assert [reply.tokens for reply in replies] == expected + expected[:2]
    usage = replies[2].outcome.usage
    assert usage.accepted_draft_tokens and usage.rejected_draft_tokens


@pytest.mark.parametrize("kind", KINDS)
def test_its_drafts_are_its_own_text_after_any_rejection(tmp_path, kind):
    settings = pair(tmp_path, **KINDS[kind])
    sequence = Driver(load_model(settings), PROMPT[:12])
    small = load_model(Settings(model=settings.head, quantize="none"))
    for _ in range(10):
        drafts, logits = sequence.draft(3)
        alone = Driver(small, PROMPT[:12] + sequence.tokens + drafts[:2])
        assert_close(logits[2:], alone.logits)
        sequence.verify(drafts)


def test_it_reads_the_prompt_only_after_the_first_token_and_only_once(tmp_path):
    small, reads = WatchedTarget(), []

    def watch_the_drafter(model):
        watched = small.install(replace(model, target=model.drafter.language_model)).target
        return replace(model, drafter=replace(model.drafter, language_model=watched))

    with engine_for(pair(tmp_path), watch_the_drafter, context_drafts=False) as engine:
        small.read.clear()
        reply = engine.run(request(depth=1, tokens=9), lambda *_: reads.append(sum(small.read)))
        assert reads[0] == 0 and reads[1] >= len(PROMPT)
        small.read.clear()
        engine.run(request(depth=1, prompt=[*PROMPT, *reply.tokens, 1, 2], tokens=3))
        assert 0 < sum(small.read) < 10  # Its cache was in the prefix cache too.
        small.read.clear()
        engine.run(request(depth=0, prompt=PROMPT[::-1]))
        assert small.read == []


def test_the_controller_does_not_catch_it_up_for_a_reply_too_short_to_pay(tmp_path):
    with engine_for(pair(tmp_path), context_drafts=False) as engine:
        planner = engine.lifecycle.scheduler._planner
        planner._catch_ups.extend([10.0] * 3)
        assert {round.source for round in engine.run(request(tokens=9)).rounds} == {"none"}
        planner._catch_ups.append(0.0)  # So stalls do not make it look dear.
        assert "head" in {round.source for round in engine.run(request(tokens=9)).rounds}


def test_its_cache_and_weights_are_counted(tmp_path):
    settings = pair(tmp_path)
    with_it, without = (
        load_model(settings.model_copy(update={"head": h})) for h in (settings.head, "none")
    )
    assert with_it.cache_bytes(1000) / without.cache_bytes(1000) == pytest.approx(5 / 3)
    assert with_it.info.weight_bytes > 1.5 * without.info.weight_bytes
    report = inspect(settings.model, settings)
    assert (report.head_status, report.head_layout, report.depths.maximum) == (
        "usable",
        "draft model",
        8,
    )


@pytest.mark.parametrize("size", [288, 384])
def test_a_vocabulary_may_be_padded_to_another_size(tmp_path, size):
    small = tiny_model(tmp_path / "small", num_hidden_layers=1, vocab_size=size)
    settings = tiny_model(tmp_path / "large").settings(head=str(small.folder))
    asked = request(depth=2, prompt=[*PROMPT, 319])
    with engine_for(settings) as engine:
        assert engine.run(asked).tokens == engine.run(replace(asked, draft_block_size=0)).tokens


def test_a_hybrid_on_the_fused_blocks_can_draft_for_another_family():
    settings = golden("deepseek_v3", head=str(GOLDEN / "qwen3_5_split/target"))
    with engine_for(settings) as engine:
        assert engine.info.depths.maximum == 8
        texts = [engine.run(request(depth=d, prompt=PROMPT[:9], tokens=8)).tokens for d in (0, 3)]
    assert texts[0] == texts[1]


def test_a_model_as_large_is_refused_with_the_reason(tmp_path):
    settings = pair(tmp_path)
    with pytest.raises(ModelError, match="must be smaller"):
        load_model(Settings(model=settings.head, head=settings.model))


def test_a_text_too_long_for_both_goes_without_the_draft_model(tmp_path):
    settings = pair(tmp_path)
    budget = load_model(settings).cache_bytes(300)
    with engine_for(settings, limits={"cache_bytes": budget}, context_drafts=False) as engine:
        short, long = (engine.run(request(depth=2, prompt=PROMPT * n, tokens=9)) for n in (2, 5))
    assert short.outcome.usage.drafted_by_depth
    assert (len(long.tokens), long.outcome.usage.drafted_by_depth) == (9, [])
