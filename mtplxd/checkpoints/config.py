"""A checkpoint's JSON files, read and checked."""

import json
import math
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mtplxd.errors import ModelError

Config = Mapping[str, Any]

AGAIN = "Download or copy it again."
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")
_UNSTATED_CONTEXT = 32_768
_LONGEST_CONTEXT = 2**31 - 1  # Positions are 32-bit.
_SECTIONS = ("text_config", "block", "quantization_config", "rope_scaling", "rope_parameters")
_TYPED: dict[str, tuple[tuple[type, ...], tuple[str, ...]]] = {
    "an object": ((dict,), _SECTIONS),
    "a number": ((int, float), ("rms_norm_eps",)),
    "a number or a list": ((int, float, list), ("rope_theta",)),
    "a whole number": ((int,), ("num_centroids", "centroid_intermediate_top_k")),
    "true or false": ((bool,), ("rope_traditional",)),
}
_SIZES = ("_size", "_dim", "_heads", "_experts", "_rank", "_window", "_centroids")
_MOST_LAYERS, _LARGEST_SIZE = 1024, 2**24


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, which is empty if there is no such file."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}). {AGAIN}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object. {AGAIN}")
    return content


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").exists():
        refuse_other_formats(folder)
        raise ModelError(
            f"{folder} has no config.json. Name a model in Hugging Face or MLX format, not GGUF."
        )
    config = read_json(folder / "config.json")
    if "speculators_model_type" in config:  # Drafters in that layout name their type so.
        config.setdefault("model_type", config["speculators_model_type"])
    if not isinstance(config.get("model_type"), str):
        raise ModelError(f"{folder / 'config.json'} names no model_type. {AGAIN}")
    for part in (config, text_config(config), config.get("block", {})):
        for key, value in part.items():
            if (value is not None or key == "block") and (wanted := _fault(key, value)):
                raise ModelError(
                    f"{folder / 'config.json'} is damaged: {key} must be {wanted}, "
                    f"not {reprlib.repr(value)}. {AGAIN}"
                )
    return config


def refuse_other_formats(path: Path) -> None:
    """Say what a file or folder is, if it is known to be something other than a whole model."""
    if path.suffix.lower() == ".gguf" or any(path.glob("*.gguf")):
        raise ModelError(
            f"{path} is in GGUF, llama.cpp's format, which mtplxd cannot read. Name the Hugging "
            "Face model that it was made from, or an MLX conversion such as mlx-community's."
        )
    if (path / "adapter_config.json").exists():
        adapter = read_json(path / "adapter_config.json")
        base = adapter.get("base_model_name_or_path") or adapter.get("model")
        raise ModelError(
            f"{path} is a LoRA adapter for {base or 'another model'}, not a whole model. Merge the "
            "two with `mlx_lm.fuse` or PEFT's `merge_and_unload`, and name the merged folder."
        )


def _fault(key: str, value: object) -> str | None:
    """What a value should have been. No weight's shape would contradict these in time."""
    for wanted, (kinds, keys) in _TYPED.items():
        if key in keys and type(value) not in kinds:
            return wanted
    if key.endswith(("_layers", "n_layer")) and isinstance(value, int) and value > _MOST_LAYERS:
        return f"at most {_MOST_LAYERS}"
    if isinstance(value, int) and key.endswith(_SIZES) and abs(value) > _LARGEST_SIZE:
        return f"at most {_LARGEST_SIZE:,}"
    return None


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's part of a config, which multimodal models nest."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def context_length(config: Mapping[str, Any]) -> int:
    text = text_config(config)
    length = next(filter(None, (_positive(text.get(k)) for k in _CONTEXT_KEYS)), _UNSTATED_CONTEXT)
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    if isinstance(rope.get("full_attention"), dict):
        rope = rope["full_attention"]
    kind = rope.get("rope_type") or rope.get("type")
    original = _positive(rope.get("original_max_position_embeddings")) or length
    if kind == "yarn":  # Qwen's configs state the length before it, and DeepSeek's the one after.
        length = max(length, original * _positive(rope.get("factor")))
    if kind == "longrope" and rope.get("short_factor") != rope.get("long_factor"):
        length = min(length, original)
    return int(min(length, _LONGEST_CONTEXT))


def _positive(value: Any) -> float:
    """A finite number from 1 up, or else 0. Some tools write 4096 as 4096.0."""
    usable = type(value) in (int, float) and 1 <= value < math.inf
    return float(min(value, _LONGEST_CONTEXT)) if usable else 0.0
