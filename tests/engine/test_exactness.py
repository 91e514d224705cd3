"""The text is the model's own, whatever is drafted."""

import itertools
from dataclasses import replace

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.generate import generate_step

from mtplxd.engine.request import Request, SamplingParams
from mtplxd.loader.loading import load_model
from tests.support.driver import forward
from tests.support.engines import Oracle, engine_for

PROMPT = list(b"one two one two one two one")
GREEDY = SamplingParams()
SAMPLINGS = {
    "greedy": GREEDY,
    "sampled": SamplingParams(temperature=1.0, seed=1),
    "filtered": SamplingParams(temperature=1.5, top_p=0.9, top_k=30, min_p=0.02, seed=2),
    # The bias leaves few tokens in the running, so that they repeat within one block.
    "penalised": SamplingParams(
        temperature=0.7,
        repetition_penalty=1.05,
        presence_penalty=0.5,
        frequency_penalty=0.7,
        logit_bias={5: 12.0, 6: 12.0, 7: 12.0},
        seed=3,
    ),
}


def request(sampling=GREEDY, depth=None, tokens=24, prompt=PROMPT, **fields):
    return Request("test", prompt, tokens, sampling, depth, ignore_eos=True, **fields)


@pytest.fixture(scope="module")
def oracle():
    return Oracle()


@pytest.fixture(scope="module")
def dense(checkpoints, oracle):
    with engine_for(checkpoints["dense"], oracle.install, context_drafts=False) as engine:
        yield engine


def plain_text(engine, oracle, plain):
    tokens = engine.run(replace(plain, draft_block_size=0)).tokens
    oracle.texts = [[*plain.prompt, *tokens]]
    return tokens


@pytest.mark.parametrize("kind", ["good", "bad", "adversarial"])
@pytest.mark.parametrize("name", SAMPLINGS)
def test_one_seed_gives_one_text_at_every_depth(dense, oracle, name, kind):
    expected, oracle.kind = plain_text(dense, oracle, request(SAMPLINGS[name])), kind
    for depth in (1, 2, 3, 6, None):
        tokens, _, outcome = dense.run(request(SAMPLINGS[name], depth))
        assert tokens == expected
        if depth:
            assert bool(outcome.usage.accepted_draft_tokens) == (kind != "bad")
            assert bool(outcome.usage.rejected_draft_tokens) == (kind != "good")


@pytest.mark.parametrize("kind", ["hybrid", "window"])
def test_caches_that_cannot_be_cut_survive_a_rejection_at_each_position(checkpoints, kind):
    oracle, wanted = Oracle(), request(depth=3, tokens=100 if kind == "window" else 40)
    with engine_for(checkpoints[kind], oracle.install, context_drafts=False) as engine:
        expected, oracle.kind = plain_text(engine, oracle, wanted), "adversarial"
        tokens, rounds, _ = engine.run(wanted)
    assert tokens == expected
    assert {round.accepted for round in rounds} == {0, 1, 2, 3}


def test_greedy_text_is_stock_mlx_lms(checkpoints):
    model, _ = mlx_lm.load(checkpoints["dense"].model)
    expected = [token for token, _ in generate_step(mx.array(PROMPT), model, max_tokens=24)]
    with engine_for(checkpoints["dense"]) as engine:
        assert [engine.run(request(depth=depth)).tokens for depth in (0, 3)] == [expected] * 2


def test_the_drafters_top_p_changes_drafts_but_not_the_text(checkpoints):
    wanted = request(SAMPLINGS["sampled"], depth=2)
    with engine_for(checkpoints["dense"]) as engine:
        wide = engine.run(wanted)
        engine.update(engine.settings.with_changes({"draft_top_p": 0.01}))
        narrow = engine.run(wanted)
    assert narrow.tokens == wide.tokens
    assert narrow.rounds[0].drafts != wide.rounds[0].drafts


def test_penalties_change_the_text_as_in_plain_decoding(dense, oracle):
    repeating = SamplingParams(logit_bias={5: 15.0})
    penalised = replace(repeating, presence_penalty=2.0, frequency_penalty=2.0)
    assert dense.run(request(repeating, 3)).tokens == [5] * 24
    expected, oracle.kind = plain_text(dense, oracle, request(penalised)), "good"
    assert expected[:3] == [5] * 3
    assert expected.count(5) < 12
    assert dense.run(request(penalised, 3)).tokens == expected


def test_replies_differ_unless_they_share_a_seed(checkpoints):
    with engine_for(checkpoints["dense"]) as engine:
        one, *others = (
            tuple(engine.run(request(SamplingParams(temperature=1.0, seed=seed))).tokens)
            for seed in (1, 1, 2, None, None)
        )
    assert one == others[0]
    assert len(set(others)) == 4


def test_logprobs_are_the_models_at_every_depth(checkpoints, dense, oracle):
    expected, oracle.kind = plain_text(dense, oracle, request()), "adversarial"
    model, _ = mlx_lm.load(checkpoints["dense"].model)
    logits = model(mx.array(oracle.texts))[0, len(PROMPT) - 1 : -1]
    truth = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
    for depth, top in (0, 3), (3, 3), (3, 0):
        sent = []
        dense.run(
            request(depth=depth, top_logprobs=top), lambda new, _, sent=sent: sent.extend(new)
        )
        assert [token.id for token in sent] == expected
        for token, row in zip(sent, truth, strict=True):
            assert token.logprob == pytest.approx(row[token.id], abs=0.01)
            likeliest = np.argsort(-row)[:top]
            assert [value for _, value in token.top_logprobs] == pytest.approx(
                row[likeliest], abs=0.01
            )
            assert [id for id, _ in token.top_logprobs[:1]] == list(likeliest[:1])


class Alternating:
    """A grammar of even and odd tokens in turn."""

    binds = True

    def __init__(self):
        self.parity = 0

    def masks(self, drafts):
        rows = 1
        while rows <= len(drafts) and drafts[rows - 1] % 2 == (self.parity + rows - 1) % 2:
            rows += 1
        return (np.arange(320) + np.arange(rows)[:, None]) % 2 == self.parity

    def advance(self, token):
        self.parity ^= 1


@pytest.mark.parametrize("name", ["sampled", "penalised"])
def test_a_grammar_gives_one_text_at_every_depth(dense, oracle, name):
    expected = plain_text(dense, oracle, request(SAMPLINGS[name], grammar=Alternating()))
    assert [token % 2 for token in expected] == [0, 1] * 12
    oracle.kind = "adversarial"
    tokens, _, outcome = dense.run(request(SAMPLINGS[name], 3, grammar=Alternating()))
    assert tokens == expected
    assert outcome.usage.accepted_draft_tokens > 0


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_a_prompts_log_probabilities_are_the_models(checkpoints, kind):
    prompt, scores = [token * 7 % 251 for token in range(300)], []
    with engine_for(checkpoints[kind]) as engine:
        engine.run(request(prompt=prompt))  # A cached prompt is scored too.
        wanted = request(tokens=0, prompt=prompt, top_logprobs=1, on_prompt=scores.extend)
        tokens, _, outcome = engine.run(wanted)
    assert (tokens, outcome.finish_reason) == ([], "length")
    model = load_model(checkpoints[kind])
    logits = model.target.logits(forward(model, prompt[:-1], model.target.new_cache()))
    truth = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
    assert [token.id for token in scores] == prompt[1:]
    found = [token.logprob for token in scores]
    assert found == pytest.approx(truth[range(299), prompt[1:]], abs=1e-3)
    assert [token.top_logprobs[0][0] for token in scores] == truth.argmax(axis=1).tolist()


@pytest.mark.parametrize("kind", ["dense", "hybrid", "window"])
def test_overlapped_steps_lose_no_token_when_the_depth_changes(checkpoints, kind):
    wanted = request(replace(SAMPLINGS["penalised"], temperature=4.0), tokens=40)
    with engine_for(checkpoints[kind]) as engine:
        expected = engine.run(replace(wanted, draft_block_size=0)).tokens
    script = [0, 0, 0, 2, 2, 0, 1, 1, 0, 0, 3, 3]
    choices = itertools.cycle(script)
    with engine_for(checkpoints[kind], context_drafts=False) as engine:

        def change_settings(tokens, round):
            engine.update(engine.settings.with_changes({"draft_block_size": next(choices)}))

        tokens, rounds, _ = engine.run(wanted, change_settings)
    assert tokens == expected
    assert {0, 1, 3} <= {round.depth for round in rounds}
