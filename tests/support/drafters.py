"""Random published drafters and targets, whose sizes share nothing with the golden cases'."""

import json

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mtplxd.drafters import eagle3
from mtplxd.drafters.config import parse
from mtplxd.drafters.dflash import dflash, dflash2, dspark
from mtplxd.settings import Settings
from tests.support.models import tiny_model

SIZES = {"hidden_size": 96, "vocab_size": 333}
TARGET = SIZES | {"num_hidden_layers": 5}
LAYERS = SIZES | {
    "model_type": "qwen3",
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 24,
}
BLOCKS = LAYERS | {"block_size": 11, "mask_token_id": 300, "target_layer_ids": [3, 0]}
SLIDING = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64, "truncate": False}
CONFIGS = {
    "dflash": BLOCKS
    | SLIDING
    | {
        "architectures": ["DFlashDraftModel"],
        "sliding_window": 20,
        "attention_bias": True,
        "rope_scaling": YARN,
    },
    "dflash2": BLOCKS
    | SLIDING
    | {
        "architectures": ["DFlash2DraftModel"],
        "sliding_window": 7,
        "is_causal": False,
        "dflash_config": {
            "conv_kernel_size": 3,
            "conv_group_size": 12,
            "selector_rank": 10,
            "selector_top_k": 5,
        },
    },
    "dspark": BLOCKS
    | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 32, "enable_confidence_head": True},
    "eagle3": {
        "speculators_model_type": "eagle3",
        "transformer_layer_config": LAYERS | {"num_hidden_layers": 1},
        "draft_vocab_size": 101,
        "norm_before_residual": False,
        "eagle_aux_hidden_state_layer_ids": [0, 4],
    },
}


def random_pair(folder, kind, *, bits=None, **target) -> Settings:
    """Settings for a new target and drafter. With `bits`, the drafter is stored quantized."""
    settings = tiny_model(folder, **TARGET | target).settings(head=str(folder / "head"))
    config, tensors = CONFIGS[kind], {}
    if kind == "eagle3":
        parsed = parse(eagle3._Config, config | {"model_type": kind})
        layers = eagle3._Layers(parsed, [0, 0], has_embedding=False)
        tensors["d2t"] = 2 * mx.arange(101, dtype=mx.int64)
    else:
        built = {"dflash": dflash.DFlash, "dflash2": dflash2.DFlash2, "dspark": dspark.DSpark}[kind]
        layers = built(parse(built.config_type, config))
    if bits:
        fits = lambda _, leaf: isinstance(leaf, nn.Linear) and leaf.weight.shape[1] % 32 == 0  # noqa: E731
        nn.quantize(layers, 32, bits, class_predicate=fits)
    for name, array in tree_flatten(layers.parameters()):
        is_blank = name.endswith("base_kernel")
        tensors[name] = mx.random.normal(array.shape, key=mx.random.key(0)) if is_blank else array
    (folder / "head").mkdir()
    mx.save_safetensors(str(folder / "head/model.safetensors"), tensors)
    (folder / "head/config.json").write_text(json.dumps(config))
    return settings
