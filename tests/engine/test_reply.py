"""Where a reply ends, and what is counted, inside blocks of accepted drafts."""

import numpy as np
import pytest

from mtplxd.engine.request import Request
from mtplxd.errors import RequestError
from tests.support.scripted import EOS, ScriptedModel, running

TEXT = list(b"abcdefghijklmnopqrstuvwxyz")


@pytest.fixture(scope="module")
def model():
    return ScriptedModel(context_length=64)


@pytest.fixture(scope="module")
def engine(model):
    with running(model, draft_block_size=3, context_drafts=False) as engine:
        yield engine


@pytest.fixture
def run(model, engine):
    def run(reply=TEXT, head="good", prompt=b"Go:", **fields):
        model.reply, model.head = reply, head
        return engine.run(Request("test", list(prompt), **fields))

    return run


class StopAt:
    def __init__(self, token):
        self.token, self.seen = token, []

    def hit(self, token):
        self.seen.append(token)
        return token == self.token


@pytest.mark.parametrize("position", range(10))
def test_nothing_from_the_end_token_on_is_sent(run, position):
    tokens, _, outcome = run([*TEXT[:position], EOS, *TEXT])
    assert tokens == TEXT[:position]
    assert (outcome.finish_reason, outcome.usage.completion_tokens) == ("stop", position)


@pytest.mark.parametrize("position", range(10))
def test_nothing_after_a_stop_string_is_sent_or_shown_to_the_rule(run, position):
    rule = StopAt(TEXT[position])
    tokens, _, outcome = run(stop_rule=rule, max_tokens=10)
    assert tokens == rule.seen == TEXT[: position + 1]
    assert outcome.finish_reason == "stop"


@pytest.mark.parametrize("limit", range(1, 10))
def test_max_tokens_is_exact(run, limit):
    tokens, rounds, outcome = run(max_tokens=limit)
    assert tokens == TEXT[:limit]
    assert (outcome.finish_reason, outcome.usage.completion_tokens) == ("length", limit)
    assert outcome.usage.total_tokens == limit + 3
    assert 1 + sum(round.accepted + 1 for round in rounds) == limit


def test_ignore_eos_writes_on(run):
    assert run([97, EOS, 98], ignore_eos=True, max_tokens=3).tokens == [97, EOS, 98]


@pytest.mark.parametrize("limit", [None, 1000])
def test_a_reply_ends_with_the_context(run, limit):
    tokens, _, outcome = run(prompt=b"x" * 60, max_tokens=limit)
    assert (tokens, outcome.finish_reason) == (TEXT[:4], "length")


def test_drafts_are_counted_by_depth(run):
    # The head gets 0, 1, 2 and 3 drafts right, and then only one draft fits.
    _, rounds, outcome = run(head="adversarial", max_tokens=13)
    assert [(r.depth, r.accepted) for r in rounds] == [
        (3, 0),
        (3, 1),
        (3, 2),
        (3, 3),
        (1, 0),
        (0, 0),
    ]
    usage = outcome.usage
    assert (usage.drafted_by_depth, usage.accepted_by_depth) == ([5, 4, 4], [3, 2, 1])
    assert (usage.accepted_draft_tokens, usage.rejected_draft_tokens) == (6, 7)


def test_a_requests_depth_beats_the_setting_and_is_clamped(run):
    assert run(draft_block_size=99).rounds[0].depth == 4
    assert {round.source for round in run(draft_block_size=0).rounds} == {"none"}


class Only:
    """A grammar of one sentence, which gives no row after its end."""

    binds = True

    def __init__(self, tokens):
        self.rest = [*tokens, EOS]

    def masks(self, drafts):
        rows = 1
        while rows < len(self.rest) and list(drafts[:rows]) == self.rest[:rows]:
            rows += 1
        return np.arange(EOS + 2) == np.array(self.rest[:rows])[:, None]

    def advance(self, token):
        assert token == self.rest.pop(0)


@pytest.mark.parametrize("length", range(8, 12))
def test_a_grammar_overrules_target_and_head_while_drafting_goes_on(run, length):
    wanted = list(b"abcXefgYijk")[:length]
    tokens, _, outcome = run(TEXT[:length], grammar=Only(wanted))
    assert (tokens, outcome.finish_reason) == (wanted, "stop")
    assert outcome.usage.accepted_draft_tokens >= 4


@pytest.mark.parametrize("position", range(1, 6))
def test_drafts_after_the_end_are_not_counted_as_accepted(run, position):
    tokens, rounds, outcome = run([*TEXT[:position], EOS, EOS, EOS, EOS])
    assert sum(round.accepted + 1 for round in rounds) == len(tokens) == position
    assert outcome.usage.accepted_draft_tokens == position - len(rounds)


def test_a_grammar_that_allows_nothing_fails_its_request(run):
    class Nothing:
        binds = True

        def masks(self, drafts):
            return np.zeros((1, EOS + 2), bool)

    with pytest.raises(RequestError, match="allows no token"):
        run(grammar=Nothing())
