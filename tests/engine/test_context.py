import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtplxd.engine.context import ContextIndex
from mtplxd.engine.messages import Request
from tests.support.scripted import ScriptedModel, running

FILE = "".join(f"value_{n} = compute({n * 7919 % 1000}, scale={n % 7})\n" for n in range(12))


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60))
def test_a_match_is_true_and_found_whenever_three_tokens_recur(stream):
    text = []
    index = ContextIndex(text)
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
    index = ContextIndex(text)
    for token in first[3:]:
        assert index.continuation(index.match(), 1) == [token]
        text.append(token)


def test_a_copy_that_reaches_the_end_goes_on_repeating():
    index = ContextIndex([9, 1, 2, 1, 2, 1])
    assert index.continuation(index.match(), 5) == [2, 1, 2, 1, 2]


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
