"""Sampled text follows the model's distribution, shown on a model that is a Markov chain."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from mtplxd.engine.request import Request, SamplingParams
from mtplxd.engine.runner import runner
from tests.support.engines import together
from tests.support.scripted import ListDrafter, ScriptedModel, running

CHAIN = np.array([[0.5, 0.3, 0.2], [0.1, 0.6, 0.3], [0.35, 0.25, 0.4]])
HEADS = {"close": CHAIN**2 / (CHAIN**2).sum(axis=1, keepdims=True), "far": CHAIN[:, ::-1]}
TOKENS = 2500
# A true sample exceeds this once in a thousand times: chi-squared with 6 degrees of freedom.
LIMIT = 22.5


class Chain(ScriptedModel):
    def __init__(self, guesses):
        super().__init__()
        self._head = ChainHead(guesses)

    def load(self, settings):
        return replace(super().load(), drafter=self._head)

    def forward(self, batch):
        for span in batch.spans:
            span.cache.tokens += [0] * span.rows
        return batch.tokens

    def logits(self, hidden):
        return mx.array(np.log(CHAIN), mx.float32)[hidden]


class ChainHead(ListDrafter):
    def __init__(self, guesses):
        self._logits = mx.array(np.log(guesses), mx.float32)

    def guess(self, state, cache, index, last_token):
        return self._logits[last_token][None]


def misfit(text):
    counts = np.zeros((3, 3))
    np.add.at(counts, (text[:-1], text[1:]), 1)
    expected = counts.sum(axis=1, keepdims=True) * CHAIN
    return ((counts - expected) ** 2 / expected).sum()


def write(head, depth, copying):
    """Two replies in one batch."""
    requests = [Request(str(n), [0], TOKENS, SamplingParams(1.0, seed=n), depth) for n in (7, 8)]
    with running(Chain(HEADS[head]), context_drafts=copying) as engine:
        return [collector.result() for collector in together(engine, requests)]


@pytest.mark.parametrize("depth", [3, None])
@pytest.mark.parametrize("head", HEADS)
def test_drafted_text_follows_the_models_distribution(head, depth):
    for done in write(head, depth, copying=head == "close"):
        assert not depth or done.outcome.usage.accepted_draft_tokens > 100
        assert misfit(done.tokens) < LIMIT


def test_the_same_check_catches_an_engine_that_trusts_one_draft(monkeypatch):
    honest = runner.accept
    monkeypatch.setattr(runner, "accept", lambda *both: max(1, honest(*both)))
    assert all(misfit(done.tokens) > LIMIT for done in write("far", 1, copying=False))
