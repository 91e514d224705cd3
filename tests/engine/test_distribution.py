"""Sampled text follows the model's distribution, shown on a model that is a Markov chain."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from mtplxd.engine.messages import Request, Sampling
from tests.support.engines import Oracle
from tests.support.scripted import ScriptedModel, running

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
        return replace(super().load(), head=self._head)

    def forward(self, tokens, cache, *, reversible=False):
        cache.tokens += [0] * tokens.size
        return tokens

    def logits(self, hidden):
        return mx.array(np.log(CHAIN), mx.float32)[hidden]


class ChainHead(Oracle):
    def __init__(self, guesses):
        self._guesses = guesses

    def draft(self, last_token, depth, pick, cache):
        logits, tokens = mx.array(np.log(self._guesses), mx.float32), [last_token]
        for index in range(depth):
            tokens.append(pick(index, logits[tokens[-1]]))
        return mx.concatenate(tokens[1:])


def misfit(text):
    counts = np.zeros((3, 3))
    np.add.at(counts, (text[:-1], text[1:]), 1)
    expected = counts.sum(axis=1, keepdims=True) * CHAIN
    return ((counts - expected) ** 2 / expected).sum()


@pytest.mark.parametrize("head", HEADS)
def test_drafted_text_follows_the_models_distribution(head):
    with running(Chain(HEADS[head]), draft_block_size=3) as engine:
        done = engine.run(Request("chain", [0], TOKENS, Sampling(temperature=1.0, seed=7)))
    assert done.outcome.usage.accepted_draft_tokens > 100
    assert done.outcome.usage.context_drafts.accepted > 100
    assert misfit(done.tokens) < LIMIT


@pytest.mark.parametrize("head", HEADS)
def test_the_same_check_catches_the_biased_rule(head):
    """The rule is: accept when p(draft) > random, else sample p again."""
    rng, text = np.random.default_rng(7), [0]
    for _ in range(TOKENS):
        p, draft = CHAIN[text[-1]], rng.choice(3, p=HEADS[head][text[-1]])
        text.append(draft if p[draft] > rng.random() else rng.choice(3, p=p))
    assert misfit(text) > LIMIT
