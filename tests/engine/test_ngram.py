import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtplxd.drafters.ngram import NgramDrafter, ReplyIndex, continuation
from mtplxd.engine.request import Request
from tests.support.clock import UNREPEATED
from tests.support.scripted import ScriptedModel, running

FILE = "".join(f"value_{n} = compute({n * 7919 % 1000}, scale={n % 7})\n" for n in range(12))


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60))
def test_a_match_is_true_and_found_whenever_three_tokens_recur(stream):
    text = []
    index = NgramDrafter(text)
    for token in stream:
        text.append(token)
        match = index.match()
        assert bool(match) == any(text[end - 3 : end] == text[-3:] for end in range(3, len(text)))
        if match:
            assert match.source < len(text)
            assert text[match.source - match.length : match.source] == text[-match.length :]


def test_a_copy_keeps_its_place_through_lines_that_look_alike():
    same = list(range(100, 112))
    first, second = [1, 2, 3, 4, *same, 5], [6, *same, 7]
    text = [*first, *second, 1, 2, 3]
    index = NgramDrafter(text)
    for token in first[3:]:
        assert continuation(index.match(), 1) == [token]
        text.append(token)


def test_a_copy_that_reaches_the_end_goes_on_repeating():
    index = NgramDrafter([9, 1, 2, 1, 2, 1])
    assert continuation(index.match(), 5) == [2, 1, 2, 1, 2]


def edit(head, depth=None, **settings):
    model = ScriptedModel(FILE.replace("value_5", "renamed"), head=head)
    model.delay = 0.001
    with running(model, **settings) as engine:
        done = engine.run(Request("edit", model.encode(FILE + "Rename."), draft_block_size=depth))
    assert done.tokens == model.encode(model.reply)
    return done


@pytest.mark.parametrize("head", [None, "bad"])
def test_an_edit_is_copied_in_long_blocks_and_counted_apart(head):
    tokens, rounds, outcome = edit(head)
    copies = [round for round in rounds if round.source == "context"]
    assert len(rounds) < len(tokens) / 3
    assert max(round.depth for round in copies) > 4
    usage = outcome.usage
    assert usage.context_drafts.drafted == sum(round.depth for round in copies)
    assert usage.context_drafts.accepted == sum(round.accepted for round in copies)
    assert usage.accepted_draft_tokens == 0
    assert usage.rejected_draft_tokens == sum(r.depth for r in rounds if r.source == "head")


@pytest.mark.parametrize("head", [None, "bad"])
def test_a_fixed_depth_bounds_the_copy(head):
    assert {r.depth for r in edit(head, depth=2).rounds if r.source == "context"} == {2}


@pytest.mark.parametrize("off", [{"depth": 0}, {"context_drafts": False}])
def test_copying_can_be_turned_off(off):
    assert {round.source for round in edit(None, **off).rounds} == {"none"}


def test_a_reply_is_copied_from_an_earlier_one_to_its_end_and_no_further():
    replies = ReplyIndex()
    replies.add([1, 2, 3, 4, 5, 10, 11, 12, 13, 14], prompt_length=5)
    replies.add([6, 7, 8, 9, 20, 21, 22, 23], prompt_length=4)
    text = [99, 2, 3, 4, 5]
    index = NgramDrafter(text)
    assert continuation(index.match(replies), 15) == [10, 11, 12, 13, 14]
    text += [10, 11, 12, 13, 14]
    assert index.match(replies) is None


def test_only_the_latest_replies_are_remembered():
    replies = ReplyIndex(capacity=100)
    for first in range(0, 1000, 20):
        replies.add(list(range(first, first + 20)), prompt_length=1)
    starts = range(0, 1000, 20)
    found = [n for n in starts if NgramDrafter(list(range(n, n + 5))).match(replies)]
    assert found == [920, 940, 960, 980]


@pytest.mark.parametrize("settings", [{}, {"context_drafts": False}, {"draft_block_size": 8}])
def test_a_new_conversation_copies_what_an_earlier_one_was_told(settings):
    model = ScriptedModel(UNREPEATED, head=None)
    model.delay = 0.001
    with running(model, **settings) as engine:
        first, second = (engine.run(Request("ask", list(each))) for each in (b"one", b"two"))
    assert first.tokens == second.tokens == UNREPEATED
    assert first.outcome.usage.context_drafts.drafted == 0
    assert (second.outcome.usage.context_drafts.accepted > 0.8 * len(UNREPEATED)) == (not settings)


def test_a_copy_never_runs_on_into_another_clients_reply():
    replies, own, secret = ReplyIndex(), [1, 2, 3, 4, 5, 6], [20, 21, 22, 23, 24, 25]
    replies.add(own, 1, "bob")
    replies.add(secret, 1, "ann")
    index = NgramDrafter(text := own[:4], "bob")
    assert continuation(index.match(replies), 15) == own[4:]
    text += [*own[4:], 0, *secret[:5]]
    assert index.match(replies) is None


@pytest.mark.parametrize("first", [0, 0xD7F0, 250_000])
def test_a_long_prompt_is_searched_without_being_indexed(first):
    rng = random.Random(first)
    text = [first + rng.randrange(5000) for _ in range(100_000)]
    index = NgramDrafter(text)
    for start in (0, 50_000, 98_970, 99_500):
        text += text[start : start + 8]
        assert continuation(index.match(), 5) == text[start + 8 : start + 13]
    assert len(index._own._ends) < 3000
