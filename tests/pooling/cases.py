"""Tiny embedders and rerankers, which the tests and `make.py` write from the same seeds."""

import json
import string

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.reference.weights import write_checkpoint

CONTEXT = 150
TEXTS = [
    "A",
    "The Cat sat.",
    "Where is the cat? It is <pad> not here",
    "One page is sixty-four tokens, and this text fills a little more than one of them, you see.",
    "Far too long. " * 30,
]
QUERIES = ["Where is the cat?", "A query that takes more than its half. " * 4]

_ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 128,
    "max_position_embeddings": 192,
}
_BERT = _ENCODER | {"model_type": "bert"}
_ROBERTA = _ENCODER | {"model_type": "xlm-roberta", "type_vocab_size": 1, "layer_norm_eps": 1e-5}
_QWEN = _ENCODER | {"model_type": "qwen3", "num_key_value_heads": 1, "head_dim": 32}
_ONE_LABEL = {"id2label": {"0": "LABEL_0"}}
_RAW = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
_PROMPT = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}

# The config, and for an embedder its pooling, whether it normalizes, and any other settings.
EMBEDDERS = {
    "bert": (_BERT, {"pooling_mode_mean_tokens": True}, True, {}),
    "odd_heads": (_BERT | {"hidden_size": 52}, {"pooling_mode": "max"}, False, _PROMPT),
    "roberta": (_ROBERTA, {"pooling_mode_cls_token": True}, True, {}),
    "qwen3": (_QWEN, {"pooling_mode_lasttoken": True}, True, {}),
    "qwen3_mean": (_QWEN, {"pooling_mode": "mean"}, False, {}),
}
RERANKERS = {
    "bert_ranker": _BERT | _ONE_LABEL | _RAW | {"architectures": ["BertForSequenceClassification"]},
    "roberta_ranker": _ROBERTA
    | _ONE_LABEL
    | {"architectures": ["XLMRobertaForSequenceClassification"]},
}

_FRAMES = {
    "bert": ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1"),
    "xlm-roberta": ("<s> $A </s>", "<s> $A </s> </s> $B </s>"),
    "qwen3": ("$A </s>", "$A $B </s>"),
}


def config_of(case):
    return RERANKERS[case] if case in RERANKERS else EMBEDDERS[case][0]


def write_case(case, folder, shapes):
    write_checkpoint(folder, config_of(case), shapes)
    _write_tokenizer(folder, config_of(case)["model_type"])
    if case in RERANKERS:
        return folder
    _, pooling, normalizes, others = EMBEDDERS[case]
    parts = {"": "Transformer", "1_Pooling": "Pooling"} | {"2_Normalize": "Normalize"}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(parts.items())
    ]
    width = {"word_embedding_dimension": config_of(case)["hidden_size"]}
    (folder / "1_Pooling").mkdir()
    for name, content in {
        "modules.json": modules[: 2 + normalizes],
        "1_Pooling/config.json": width | pooling,
        "sentence_bert_config.json": {"max_seq_length": CONTEXT, "do_lower_case": case == "bert"},
        "config_sentence_transformers.json": others,
    }.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def _write_tokenizer(folder, model_type):
    """A token for each letter. Like some published ones, it is saved with padding and a cut."""
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    vocab = {token: i for i, token in enumerate([*specials, *string.printable[:94]])}
    tokenizer = Tokenizer(models.BPE(vocab, [], unk_token="<unk>"))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(specials)
    single, pair = _FRAMES[model_type]
    tokenizer.post_processor = processors.TemplateProcessing(
        single, pair, [("<s>", 0), ("</s>", 2)]
    )
    tokenizer.enable_padding(length=32, pad_id=1, pad_token="<pad>")
    tokenizer.enable_truncation(32)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": "<pad>",
        "model_max_length": CONTEXT,
        "model_input_names": [
            "input_ids",
            "attention_mask",
            *["token_type_ids"] * (model_type == "bert"),
        ],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
