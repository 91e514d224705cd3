import json
import random

import numpy as np
import pytest
from mlx_lm.utils import load_tokenizer

from mtplxd.errors import UsageError
from mtplxd.training.config import TrainingConfig
from mtplxd.training.corpus import Corpus
from mtplxd.training.run import batch_at
from mtplxd.training.user_text import read_documents, to_rows
from mtplxd.training.writing import GAP, PromptGrammar
from tests.support.models import tiny_model


def corpus_of(rows):
    tokens = np.array(rows, np.int32)
    states = np.zeros((*tokens.shape, 0), np.float16)
    return Corpus(tokens, np.ones(tokens.shape, bool), np.zeros(len(tokens), bool), states)


def test_prompts_vary_and_the_sides_share_none():
    prompts = PromptGrammar(random.Random(0))
    held, kept = (
        [
            next(m["content"] for m in prompts.conversation(side) if m["role"] == "user")
            for _ in range(1000)
        ]
        for side in (True, False)
    )
    whole = [prompt for prompt in kept if GAP not in prompt]  # The model makes the others differ.
    assert len(set(whole)) > 0.85 * len(whole) > 300
    assert not set(held) & set(kept)
    assert not any("$" in prompt for prompt in kept)


def test_loops_are_dropped_and_quotations_kept():
    fresh = list(range(200))
    looping, quoting, late = [1, 2, 3, 4] * 50, fresh[:100] * 2, fresh[:160] + [7] * 40
    kept = corpus_of([looping, quoting, late]).without_loops()
    assert kept.tokens.tolist() == [quoting, late]
    assert kept.counted.sum(axis=1).tolist() == [200, 177]


def test_the_vocabulary_is_the_frequent_tokens():
    common = np.arange(1000, 1256)
    corpus = corpus_of([[*np.tile(common, 10), 5]])
    assert corpus.vocabulary(2000).tolist() == common.tolist()


def test_some_batches_are_thousands_of_tokens_long():
    corpus, config = corpus_of(np.ones((9, 512))), TrainingConfig(batch_size=2)
    lengths = {batch_at(corpus, config, step, 8192).tokens.shape[1] for step in range(32)}
    assert min(lengths) == 512
    assert max(lengths) >= 2048


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines_in_each_shape(tmp_path, encoding):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hé"}]
    records = [{"text": "a\u2028b"}, {"prompt": "Hi", "completion": "Hé"}, {"messages": chat}]
    lines = "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    (tmp_path / "data.txt").write_bytes(lines.encode(encoding))
    assert read_documents(tmp_path / "data.txt") == ["a\u2028b", chat]


def test_plain_text_is_cut_into_passages_without_loss(tmp_path):
    text = "".join(f"Line {n} of the text.\n" for n in range(500))
    (tmp_path / "data.txt").write_text(text)
    passages = read_documents(tmp_path / "data.txt")
    assert len(passages) > 3
    assert "".join(passages) == text


@pytest.mark.parametrize(
    "line", ['{"text": "cut', '{"body": "x"}', '{"messages": ["x"]}', '{"text": "\\ud800"}', "[]"]
)
def test_a_bad_record_is_named_by_its_line(tmp_path, line):
    (tmp_path / "data.jsonl").write_text('{"text": "fine"}\n\n' + line)
    with pytest.raises(UsageError, match=r"line 3: .* Each line must be"):
        read_documents(tmp_path / "data.jsonl")


def test_a_document_is_held_out_whole(tmp_path):
    tokenizer = load_tokenizer(tiny_model(tmp_path).folder)
    documents = [chr(33 + n) * 10 for n in range(60)]
    corpus = to_rows(documents, tokenizer, length=64, limit=10**6, seed=0)
    held, kept = corpus[corpus.held_out], corpus[~corpus.held_out]
    assert corpus.counted.sum() == 600
    assert held.counted.sum() == 50
    assert not set(held.tokens[held.counted]) & set(kept.tokens[kept.counted])
    with pytest.raises(UsageError, match="too little text"):
        to_rows(documents[:3], tokenizer, length=64, limit=10**6, seed=0)
