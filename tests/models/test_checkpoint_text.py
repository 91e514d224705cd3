"""What a checkpoint's tokenizer, template and generation_config.json say about its text."""

import json

import pytest

from mtplxd.errors import ModelError
from mtplxd.generation import generate
from mtplxd.loader.loading import load_model
from tests.support.daemon import HELLO, running_daemon
from tests.support.models import CHAT_TEMPLATE, EOS, edit_json, tiny_model
from tests.support.vocabularies import write_merging_tokenizer

SENTENCEPIECE = {
    "type": "Sequence",
    "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ],
}


def chat(tiny, **fields):
    with running_daemon(model=str(tiny.folder), quantize="none") as daemon:
        return daemon.client.chat_completion(HELLO, temperature=0, max_tokens=3, **fields)


@pytest.mark.parametrize("temperature", [0, 1])
def test_suppressed_tokens_are_never_written_at_any_depth(tmp_path, temperature):
    tiny, allowed = tiny_model(tmp_path, head=True), {65, 66, 67}
    suppressed = [token for token in range(330) if token not in allowed]
    (tiny.folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": suppressed}))
    how = {"model": str(tiny.folder), "head": str(tiny.head), "temperature": temperature, "seed": 1}
    plain, drafted = (generate("Hi", max_tokens=30, draft_block_size=n, **how) for n in (0, 3))
    assert plain.token_ids == drafted.token_ids
    assert len(plain.token_ids) == 30 and set(plain.token_ids) <= allowed


def test_the_token_that_closes_a_turn_ends_a_reply_though_no_file_lists_it(tmp_path):
    tiny = tiny_model(tmp_path, eos_token_id=256)
    edit_json(tiny.folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    (choice,) = chat(tiny, logit_bias={EOS: 100})["choices"]
    assert (choice["message"]["content"] or "", choice["finish_reason"]) == ("", "stop")


def test_a_template_that_is_only_in_chat_template_json(tmp_path):
    tiny = tiny_model(tmp_path)
    expected = chat(tiny)
    edit_json(tiny.folder / "tokenizer_config.json", chat_template=None)
    (tiny.folder / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    found = chat(tiny)
    assert found["choices"] == expected["choices"]
    assert found["usage"]["prompt_tokens"] == expected["usage"]["prompt_tokens"]


def test_a_byte_level_vocabulary_with_sentencepieces_decoder(tmp_path):
    tiny = tiny_model(tmp_path)
    edit_json(tiny.folder / "tokenizer.json", decoder=SENTENCEPIECE)
    tokenizer = load_model(tiny.settings()).tokenizer
    assert tokenizer.decode(tokenizer.encode("Tea for two")) == "Tea for two"
    assert chat(tiny, logit_bias={ord("\n"): 100})["choices"][0]["message"]["content"] == "\n" * 3


def test_a_tokenizer_that_would_drop_a_prompts_spaces_is_refused(tmp_path):
    tiny = tiny_model(tmp_path)
    write_merging_tokenizer(tiny.folder, "bytes")
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}
    edit_json(tiny.folder / "tokenizer.json", pre_tokenizer=metaspace)
    with pytest.raises(ModelError, match="pre_tokenizer"):
        load_model(tiny.settings())
