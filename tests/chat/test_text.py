import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mtplxd.chat.output.deltas import collect
from mtplxd.chat.output.parser import Detokenizer
from mtplxd.checkpoints.vocabulary import Vocabulary
from mtplxd.engine.request import Token
from tests.support.chat import template_bench
from tests.support.scripted import EOS


def test_each_character_arrives_with_its_last_byte():
    parser = template_bench().prepare().parser
    for character in "    añb 日本語 🙂\0\ufffd":
        pieces = [collect(parser.feed([Token(byte)])).content for byte in character.encode()]
        assert pieces == [""] * (len(pieces) - 1) + [character]


@pytest.mark.parametrize(
    ("tokens", "text"),
    [
        ([97, EOS, 98], "ab"),
        ([97, 99_999, 98], "ab"),
        ([97, 0xF0, 0x9F], "a"),
        ([97, 0xF0, 98], "a\ufffdb"),
    ],
)
def test_no_text_is_invented(tokens, text):
    assert template_bench().parse(tokens, end="length")[0].content == text


@pytest.mark.parametrize("strips", [True, False])
def test_sentencepiece_tokens(strips):
    pieces = ["<unk>", "▁", "a", "▁a", "Ġ", "b", "<0xC3>", "<0xB1>"]
    inner = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    inner.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * strips)
    vocabulary = Vocabulary(PreTrainedTokenizerFast(tokenizer_object=inner), ())
    tokens = [3, 1, 3, 4, 6, 7]
    reply, continuation = (Detokenizer(vocabulary, opens_text=new) for new in (True, False))
    assert "".join(map(reply.push, tokens)) == inner.decode(tokens)
    assert "".join(map(continuation.push, tokens)) == " a  aĠñ"


@given(
    text=st.text("abé\n", max_size=20),
    stops=st.lists(st.text("abé\n", min_size=1, max_size=4), max_size=3),
    blocks=st.lists(st.integers(1, 6), min_size=1, max_size=4),
)
def test_a_reply_ends_before_the_first_stop_string_that_is_completed(text, stops, blocks):
    hits = sorted((text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text)
    expected = (text[: hits[0][1]], "stop") if hits else (text, "length")
    reply, reason = template_bench().parse(text, blocks, "length", stop=stops, logprobs=True)
    assert (reply.content, reason) == expected
    assert b"".join(bytes(entry.bytes) for entry in reply.logprobs) == reply.content.encode()


def test_only_a_possible_stop_string_is_held_back():
    parser = template_bench().prepare(stop="END").parser
    pieces = [collect(parser.feed([Token(byte)])).content for byte in b"aENENx"]
    assert pieces == ["a", "", "", "EN", "", "ENx"]


def test_logprob_entries_carry_exact_bytes_and_finite_numbers():
    parser = template_bench().prepare(logprobs=True, top_logprobs=2).parser
    top = ((0xC3, -0.5), (97, float("-inf")))
    first, second = collect(parser.feed([Token(0xC3, -0.5, top), Token(0xB1, -0.1)])).logprobs
    assert (first.token, first.logprob, first.bytes + second.bytes) == ("\ufffd", -0.5, [195, 177])
    assert [(r.bytes, r.logprob) for r in first.top_logprobs] == [([195], -0.5), ([97], -9999)]
