"""Small tokenizers with merges, of either kind, and a pair of models that differ in theirs."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support.models import CHAT_TEMPLATE, SPECIAL_TOKENS, edit_json, tiny_model

CORPUS = [
    "The cat sat on the mat.\n\nThen the other cat (self) ran 12345 miles, and the end.\n\n",
    "def merge(self, other):\n    return self + other\n\nnaïve café, 東京 Привет мир",
]


def write_merging_tokenizer(
    folder, kind, merges=60, specials=SPECIAL_TOKENS, template=CHAT_TEMPLATE
):
    """`kind` is "bytes" or "sentencepiece". The last of `specials` ends a turn."""
    if kind == "bytes":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=256 + merges, initial_alphabet=alphabet)
    else:
        tokenizer = Tokenizer(models.BPE(byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
        fallback = [f"<0x{byte:02X}>" for byte in range(256)]
        trainer = trainers.BpeTrainer(
            vocab_size=256 + merges, special_tokens=fallback, limit_alphabet=25
        )
    trainer.show_progress = False
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer = Tokenizer.from_str(
        json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []})
    )
    tokenizer.add_special_tokens([AddedToken(text, special=True) for text in specials])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", eos_token=specials[-1], chat_template=template)
    edit_json(folder / "config.json", eos_token_id=tokenizer.token_to_id(specials[-1]))


def foreign_pair(folder, target="bytes", drafter="sentencepiece", **config):
    """Settings for a target and a draft model with another vocabulary. Both are nearly uniform."""
    large = tiny_model(folder / "large", **{"num_hidden_layers": 3} | config)
    small = tiny_model(folder / "small", num_hidden_layers=1, vocab_size=352)
    write_merging_tokenizer(large.folder, target)
    write_merging_tokenizer(small.folder, drafter, merges=90)
    return large.settings(head=str(small.folder))
