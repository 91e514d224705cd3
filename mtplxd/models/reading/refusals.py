"""Refuses, by its key, any part of a config that mlx-lm's model would run without."""

import reprlib
from collections.abc import Iterator

from mtplxd.checkpoints.config import Config, text_config
from mtplxd.errors import ModelError
from mtplxd.models.reading.arguments import layer_period
from mtplxd.models.reading.config import class_defaults

_ACTIVATIONS = (
    *("hidden_act", "hidden_activation", "activation_function"),
    *("mlp_hidden_act", "mamba_hidden_act"),
)
# GELU's approximations differ from it by less than bfloat16's rounding.
_ALIKE = {"swish": "silu"} | dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu")
# Keys of which mlx-lm has transformers' default built in, for these types.
_BUILT_IN = {
    "attention_bias": "afmoe apertus dots1 gemma gemma2 gemma3_text gemma4_text gpt_neox gpt_oss "
    "gemma4_unified_text laguna mellum qwen3 qwen3_moe qwen3_vl_text recurrent_gemma",
    "attention_in_multiplier": "falcon_h1",
    "clip_qkv": "olmoe",
    "decoder_sparse_step": "qwen2_moe",
    "final_logit_softcapping": "gemma3_text",
    "layer_norm_epsilon": "falcon_mamba mamba mamba2",
    "mlp_bias": "deepseek_v2 minicpm3",
    "multi_query": "gpt_bigcode",
    "no_rope_layer_interval": "llama4_text",
    "norm_topk_prob": "qwen2_moe",
    "qk_layernorm": "phi",
    "qkv_bias": "qwen2_moe",
    "scale_attn_by_inverse_layer_idx": "gpt2",
    "scale_attn_weights": "gpt2 gpt_bigcode",
    "swiglu_alpha": "gpt_oss",
    "swiglu_limit": "gpt_oss",
    "use_bias": "ernie4_5_moe starcoder2",
}
# mlx-lm gives these types full attention in every so many layers, and in no other order.
_PERIODIC = ("cohere2", "gemma3_text", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")


def require_implemented(name: str, config: Config) -> None:
    for key, value in _ignored(config):
        raise not_implemented(name, key, value)


def not_implemented(name: str, key: str, value: object) -> ModelError:
    return ModelError(
        f"{name} sets {key} to {reprlib.repr(value)} in its config.json, which is not implemented "
        "for its type, so its text would be wrong. Choose another model."
    )


def _ignored(config: Config) -> Iterator[tuple[str, object]]:
    text, defaults = text_config(config), class_defaults(config)
    kind = defaults.get("model_type")
    for key, usual in defaults.items():
        value = text.get(key)
        if value is None:
            continue
        if key in _ACTIVATIONS and _ALIKE.get(str(value), value) != _ALIKE.get(usual, usual):
            yield key, value
        if kind in _BUILT_IN.get(key, "").split() and value != usual:
            yield key, value
        if key == "use_bidirectional_attention" and value in (True, "all"):
            yield key, value
    is_llama4 = config["model_type"] == "llama4"
    if (kind in _PERIODIC or is_llama4) and (kinds := text.get("layer_types")):
        period = 4 if is_llama4 else layer_period(text)
        if any((each == "full_attention") != (i % period == 0) for i, each in enumerate(kinds, 1)):
            yield "layer_types", kinds
