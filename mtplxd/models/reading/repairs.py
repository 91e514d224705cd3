"""Changes a model that mlx-lm has built, where its code leaves out part of the checkpoint."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten
from mlx_lm.models.base import create_attention_mask
from pydantic import ValidationError

from mtplxd.checkpoints.checkpoint import Checkpoint, Tensors
from mtplxd.checkpoints.config import Config, context_length, text_config
from mtplxd.checkpoints.rope import Rotation
from mtplxd.errors import ModelError
from mtplxd.models import weights
from mtplxd.models.layers.rope import Rope
from mtplxd.models.parts import intercept
from mtplxd.models.reading.config import class_defaults, is_as_stored
from mtplxd.models.reading.refusals import not_implemented

# Transformers gives these types sliding windows, and mlx-lm does not, or not in every case.
_WINDOWED = (
    *("dots1", "gemma2", "ministral3", "mistral", "mixtral", "phi3", "phimoe", "smollm3"),
    *("qwen2", "qwen2_moe", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3", "qwen3_moe", "starcoder2"),
)


def repair(model: nn.Module, checkpoint: Checkpoint) -> None:
    if is_as_stored(config := checkpoint.config):
        return
    text, layers = text_config(config), getattr(model, "layers", [])
    kind = class_defaults(config).get("model_type")
    layer_types = dict(enumerate(text.get("layer_types") or []))
    window = _window(config) if kind in _WINDOWED else None
    biases = _router_biases(checkpoint.tensors) if kind == "ernie4_5_moe" else {}
    for index, layer in enumerate(layers):
        replace_ropes(layer, checkpoint.name, config, layer_types.get(index, "full_attention"))
        if window and layer_types.get(index, "sliding_attention") == "sliding_attention":
            layer.window = window
            intercept(layer, partial(_in_window, window))
        if index in biases:
            intercept(layer.mlp.gate_act, partial(_only_chosen, biases[index], layer.mlp.k))
        if kind == "jamba" and "router" in layer.feed_forward:
            intercept(layer.feed_forward, _unnormalized)
        if kind == "falcon_h1":
            layer.self_attn.scale *= text.get("key_multiplier", 1)


def replace_ropes(
    module: nn.Module, name: str, config: Config, layer_type: str = "full_attention"
) -> None:
    """Each keeps its channels and its pairing of them, and gets the config's angles."""
    text, kind = text_config(config), class_defaults(config).get("model_type")
    stated = text.get("rope_parameters") or {}
    stated = stated.get(layer_type) or stated
    # A type that transformers lacks may have other keys for its plain rotations.
    if "rope_theta" not in stated or (kind is None and stated["rope_type"] == "default"):
        return
    rotation = _rotation(name, stated)
    for path, theirs in module.named_modules():
        if path.rpartition(".")[2] in ("rope", "rotary_emb") and type(theirs).__name__ != "NoPE":
            dims = getattr(theirs, "dims", None) or 2 * len(theirs._freqs)
            traditional = getattr(theirs, "traditional", kind == "deepseek_v2")
            if kind in ("glm", "recurrent_gemma"):
                dims = int(text["head_dim"] * rotation.partial_rotary_factor)
            if kind in ("deepseek_v3", "glm4_moe_lite"):
                traditional = text.get("rope_interleave", True)
            module.update_modules(tree_unflatten([(path, Rope(rotation, dims, traditional))]))


def _rotation(name: str, stated: Config) -> Rotation:
    try:
        return Rotation.model_validate(stated)
    except ValidationError as error:
        fault = error.errors()[0]
        if fault["loc"]:
            raise not_implemented(name, str(fault["loc"][0]), fault["input"]) from error
        reason = fault["msg"].removeprefix("Value error, ")
        raise ModelError(f"In the config.json of {name}, {reason}. Add that key.") from error


def _window(config: Config) -> int | None:
    text = text_config(config)
    window = text.get("use_sliding_window", True) and text.get("sliding_window")
    return window if window and window < context_length(config) else None


def _in_window(
    window: int, layer: Callable[..., Any], x: mx.array, *args: Any, **named: Any
) -> Any:
    """A layer takes its mask and its cache last. The cache keeps what has left the window."""
    *others, mask, cache = *args, *named.values()
    mask = create_attention_mask(x, cache, window, return_array=isinstance(mask, mx.array))
    return layer(x, *others, mask, cache)


def _router_biases(tensors: Tensors) -> dict[int, mx.array]:
    """ERNIE chooses experts by their scores plus a bias, which mlx-lm drops."""
    stored = {name: each for name, each in tensors.items() if ".moe_statics." in name}
    read = weights.read({name: each for name, each in stored.items() if ".mtp_" not in name})
    mx.eval(read)
    return {int(name.split(".")[2]): bias.flatten() for name, bias in read.items()}


def _only_chosen(bias: mx.array, count: int, score: Callable[..., mx.array], x: mx.array) -> Any:
    scores = score(x)
    least = mx.topk(scores + bias, count).min(axis=-1, keepdims=True)
    return mx.where(scores + bias >= least, scores, -1)


def _unnormalized(experts: Any, x: mx.array) -> Any:
    """Jamba does not scale the chosen experts' weights up to a sum of 1, as mlx-lm does."""
    block = experts.__self__
    shares = mx.topk(mx.softmax(block.router(x), axis=-1, precise=True), block.num_experts_per_tok)
    return experts(x) * shares.sum(axis=-1, keepdims=True)
