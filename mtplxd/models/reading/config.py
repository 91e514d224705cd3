"""A model's config as transformers reads it: defaults filled in, and each thing under one name."""

import copy
import dataclasses
from contextlib import suppress
from typing import Any

from mlx_lm import utils
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.utils import logging as transformers_logging

from mtplxd.checkpoints.config import Config, context_length, text_config
from mtplxd.errors import ModelError
from mtplxd.models.reading import idefics3

# mlx-lm reads these in their publishers' own keys, or means another model by the name.
_AS_STORED = (
    *("bailing_hybrid", "deepseek_v41", "deepseek_v41_text", "kimi_linear", "mimo_v2_flash"),
    *("minimax", "minimax_m3_vl", "muse_glimmer", "muse_spark", "nanochat", "plamo3", "step3p5"),
)
_WRAPPED = ("llama", "mistral", "ministral3", "mistral4", "deepseek_v3")  # by vision models
# The defaults of these would be another tokenizer's, or are settled by the tensors.
_NEVER_FILLED = ("_token_id", "_token_index", "tie_word_embeddings")
# Transformers' reading of these replaces what is stored.
_REWRITTEN = ("rope_parameters", "hidden_act")
_ROPE_TYPES = {
    "su": "longrope",
    "mrope": "default",
    "deepseek_yarn": "yarn",
    "telechat3-yarn": "yarn",
}
_ORIGINAL = "original_max_position_embeddings"


def model_classes(name: str, config: Config) -> tuple[Any, Any]:
    if config["model_type"] in idefics3.MODEL_TYPES:
        return idefics3.Model, idefics3.ModelArgs
    try:
        model_class, args_class = utils._get_classes(config)
    except (ValueError, AttributeError, SystemExit) as error:  # One exits if it lacks a package.
        raise ModelError(
            f"{name} is a {config['model_type']} model, which mlx-lm cannot run. "
            "Choose a text model that it supports."
        ) from error
    return model_class, args_class


def is_as_stored(config: Config) -> bool:
    return config["model_type"] in _AS_STORED or config.get("model_file") is not None


def complete(name: str, stored: Config) -> dict[str, Any]:
    """A stored config, completed. `rope_parameters` then says all about its rotary embedding."""
    config: dict[str, Any] = utils._decode_tagged_floats(dict(stored))  # a deep copy
    if config.get("model_file") is None:
        model_classes(name, config)
    if is_as_stored(config):
        return config
    text = config["text_config"] if text_config(config) is not config else config
    read = _read(config)
    for key, value in read.items():
        if (key in _REWRITTEN or text.get(key) is None) and not key.endswith(_NEVER_FILLED):
            text[key] = value
    if rope := text.get("rope_parameters") if "rope_parameters" in read else _stated_rope(text):
        layers = [each for each in rope.values() if isinstance(each, dict)]
        for each in layers or [rope]:
            _complete_rope(each, text)
        text["rope_parameters"] = rope
    return config


def for_context(config: Config, length: int | None) -> Config:
    """With LongRoPE's long factors in every position, if `length` is past the short ones' reach.

    Transformers changes factors for a whole text as it passes that point, which no cache survives.
    """
    if (length or 0) <= context_length(config):
        return config
    config = copy.deepcopy(config)
    rope = text_config(config).get("rope_parameters") or {}
    if rope.get("rope_type") == "longrope":
        rope |= {
            f"short_{key}": rope[f"long_{key}"]
            for key in ("factor", "mscale")
            if f"long_{key}" in rope
        }
    return config


def _text_class(config: Config) -> Any:
    """Transformers' config class for the language model, or None if it has none."""
    kind = config["model_type"]
    if kind not in CONFIG_MAPPING or is_as_stored(config):
        return None
    outer = CONFIG_MAPPING[kind]
    inner = outer.sub_configs.get("text_config")
    if inner is None and text_config(config) is config:
        return outer
    if inner is None or not issubclass(inner, PreTrainedConfig):  # It wraps any type.
        named = text_config(config).get("model_type")
        return CONFIG_MAPPING[named] if named in _WRAPPED else None
    return inner


def class_defaults(config: Config) -> dict[str, Any]:
    kind = _text_class(config)
    if kind is None:
        return {}
    defaults = {each.name: each.default for each in dataclasses.fields(kind)}
    is_tied = getattr(CONFIG_MAPPING[config["model_type"]], "tie_word_embeddings", False)
    return defaults | {
        "model_type": kind.model_type,
        "tie_word_embeddings": is_tied or defaults.get("tie_word_embeddings"),
    }


def _read(config: Config) -> dict[str, Any]:
    """The language model's keys under all their names, or nothing if transformers cannot say."""
    if (kind := _text_class(config)) is None:
        return {}
    general = PreTrainedConfig().to_dict().keys() | {"num_labels"}
    transformers_logging.set_verbosity_error()
    # It checks types more strictly than mlx-lm does, and raises errors of any class.
    with suppress(Exception):
        own = {key: value for key, value in text_config(config).items() if key not in general}
        read = kind(**copy.deepcopy(own))
        values = {key: value for key, value in read.to_dict().items() if key not in general}
        return values | {a: values[b] for a, b in read.attribute_map.items() if b in values}
    return {}


def _stated_rope(text: Config) -> dict[str, Any] | None:
    """The rotary embedding of a type that transformers lacks, if the usual keys describe it."""
    rope = dict(text.get("rope_parameters") or {}) | (text.get("rope_scaling") or {})
    if rope and not any(isinstance(each, dict) for each in rope.values()):
        rope.setdefault("rope_theta", text.get("rope_theta"))
    return rope


def _complete_rope(rope: dict[str, Any], text: Config) -> None:
    for key in [key for key, value in rope.items() if value is None]:
        del rope[key]
    kind = rope.get("rope_type") or rope.get("type") or "default"
    rope["rope_type"] = rope["type"] = kind = _ROPE_TYPES.get(str(kind), kind)
    length = text.get("max_position_embeddings")
    if kind in ("yarn", "longrope", "llama3") and length:
        original = rope[_ORIGINAL] = text.get(_ORIGINAL) or rope.get(_ORIGINAL, length)
        with suppress(TypeError, ZeroDivisionError):  # `Rotation` names the faulty key.
            rope.setdefault("factor", length / original)
