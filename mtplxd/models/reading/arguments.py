"""Puts a complete config into the words of mlx-lm's model."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mtplxd.checkpoints.checkpoint import Checkpoint, Tensors, same_bytes
from mtplxd.checkpoints.config import Config, text_config
from mtplxd.models.reading.config import class_defaults, is_as_stored

TIED = "_is_tied"
_OUTPUTS = ("lm_head.weight", "language_model.lm_head.weight")
_OLDER_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}


def layer_period(text: Config) -> int:
    """The number of layers up to the first that sees the whole text."""
    return int([*text["layer_types"], "full_attention"].index("full_attention")) + 1


def _gemma4(text: Config) -> dict[str, Any]:
    own: Config = next(iter(text["per_layer_config"].values()), {})
    return {
        "global_head_dim": own.get("head_dim", text["head_dim"]),
        "num_global_key_value_heads": own.get("num_key_value_heads"),
        "hidden_size_per_layer_input": 0,
    }


def _dense_layers(text: Config) -> dict[str, Any]:
    return {"first_k_dense_replace": [*text["mlp_layer_types"], "sparse"].index("sparse")}


# What mlx-lm asks of each type, and transformers has built in or calls otherwise.
_IMPLIED: dict[str, Callable[[Config], dict[str, Any]]] = {
    "apertus": lambda _: {"mlp_bias": False, "post_norm": False, "qk_norm": True},
    "cohere2": lambda text: {"sliding_window_pattern": layer_period(text)},
    "deepseek_v2": lambda _: {"rope_scaling": {"factor": 1}},
    "exaone_moe": lambda text: {"is_moe_layer": [k == "sparse" for k in text["mlp_layer_types"]]},
    "gemma3_text": lambda text: {"sliding_window_pattern": layer_period(text)},
    "gemma4_text": _gemma4,
    "gemma4_unified_text": _gemma4,
    "glm4_moe_lite": _dense_layers,
    "glm_moe_dsa": lambda _: {
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "moe_layer_freq": 1,
    },
    "gpt2": lambda text: {"n_ctx": text["n_positions"]},
    "gpt_bigcode": lambda text: {"n_inner": 4 * text["n_embd"]},
    "gpt_neox": lambda text: {
        "rotary_emb_base": text["rope_theta"],
        "rotary_pct": text["partial_rotary_factor"],
    },
    "granitemoehybrid": lambda _: {"position_embedding_type": "nope"},
    "lfm2": lambda text: {"block_dim": text["hidden_size"]},
    "longcat_flash": lambda _: {
        "attention_method": "MLA",
        "zero_expert_type": "identity",
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
    },
    "mamba2": lambda text: {"intermediate_size": text["expand"] * text["hidden_size"]},
    "minicpm3": lambda _: {"rope_scaling": {}},
    "minimax_m2": lambda text: {
        "shared_intermediate_size": 0,
        "rotary_dim": int(text["head_dim"] * text["partial_rotary_factor"]),
    },
    "qwen3_5_text": lambda text: {"full_attention_interval": layer_period(text)},
    "qwen3_5_moe_text": lambda text: {"full_attention_interval": layer_period(text)},
    "qwen3_next": lambda text: {"full_attention_interval": layer_period(text)},
    "qwen3_vl_moe_text": lambda _: {"norm_topk_prob": True},
    "solar_open": lambda _: {"intermediate_size": 0, "first_k_dense_replace": 0},
}


def arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    """What mlx-lm is to read in place of config.json."""
    config = copy.deepcopy(dict(checkpoint.config))
    if is_as_stored(config):
        return config
    text: Any = text_config(config)
    defaults = class_defaults(config)
    if "rope_theta" in (rope := text.get("rope_parameters") or {}):
        text["rope_theta"] = rope["rope_theta"]
        if defaults or "partial_rotary_factor" in rope:
            text["partial_rotary_factor"] = rope.get("partial_rotary_factor", 1.0)
        # The rotation will be ours, but latent attention takes its own scale from these too.
        is_latent = "qk_rope_head_dim" in text and rope["rope_type"] != "default"
        stored = None if defaults else text.get("rope_scaling")
        text["rope_scaling"] = dict(rope) if is_latent else stored
    elif "full_attention" in rope:
        text.setdefault("rope_theta", rope["full_attention"].get("rope_theta"))
    if (tied := _is_tied(config, defaults, checkpoint.tensors)) is not None:
        config[TIED] = tied
        # mlx-lm leaves out the scale of MiniCPM's logits unless it has an output matrix.
        tied &= config["model_type"] not in ("minicpm", "minicpm3")
        config["tie_word_embeddings"] = text["tie_word_embeddings"] = tied
    if not defaults:
        return config
    kind = text.setdefault("model_type", defaults["model_type"])
    config.setdefault("vocab_size", text.get("vocab_size"))
    with suppress(KeyError):  # a config that transformers could not complete
        text["head_dim"] = (
            text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
        )
    with suppress(KeyError):  # also a type that implies nothing
        implied = _IMPLIED[defaults["model_type"]](text)
        text |= {key: value for key, value in implied.items() if text.get(key) is None}
    if kind == "granitemoehybrid":
        text["layer_types"] = [_OLDER_LAYER_TYPES.get(each, each) for each in text["layer_types"]]
    if kind == "exaone4" and "layer_types" in text:
        letters = ("L" if each == "sliding_attention" else "G" for each in text["layer_types"])
        text["sliding_window_pattern"] = text["sliding_window"] and "".join(letters)
    return config


def _is_tied(config: Config, defaults: Config, tensors: Tensors) -> bool | None:
    """Whether the embedding is the output matrix too, or None to leave that to mlx-lm."""
    stated = [each.get("tie_word_embeddings") for each in (config, text_config(config))]
    if stated == [None, None]:
        stated = [defaults.get("tie_word_embeddings") or None]
    if (output := next((tensors[name] for name in _OUTPUTS if name in tensors), None)) is None:
        return any(stated) if set(stated) != {None} else None
    # Tied weights may be stored twice. If the two differ, transformers unties them.
    others = (each for each in tensors.values() if each is not output)
    return any(stated) and any(same_bytes(output, each) for each in others)
