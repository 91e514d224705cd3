"""Tells, tensor by tensor, whether a Qwen head's norms hold the gain or the gain minus 1.

Originals store the gain minus 1. Converters add the 1 to all seven norms, to some, or to none,
and leave no reliable mark. A head read in the wrong way loads, and is never accepted.
"""

import math

import mlx.core as mx

from mtplxd.errors import ModelError
from mtplxd.models.weights import Weights

# A mean below the first figure is of offsets, and one above the second is of gains. Published
# heads have gains of about 0.3 to 0.8 before `fc`, 1 at the layer's input and 1.75 on queries
# and keys. The last two norms vary so much between models that a high mean proves nothing.
_CLEAR_MEANS = {
    "pre_fc_norm_embedding.weight": (0.0, 0.45),
    "pre_fc_norm_hidden.weight": (0.0, 0.45),
    "layers.0.input_layernorm.weight": (0.45, 0.85),
    "layers.0.self_attn.q_norm.weight": (1.1, 1.4),
    "layers.0.self_attn.k_norm.weight": (1.1, 1.4),
    "layers.0.post_attention_layernorm.weight": (0.5, math.inf),
    "norm.weight": (1.35, math.inf),
}
# Offsets from 1 that were added twice.
_TWICE_SHIFTED = {"pre_fc_norm_embedding.weight": 1.2, "layers.0.self_attn.q_norm.weight": 2.4}


def as_gains(stored: Weights) -> Weights:
    means = {
        name: float(stored[name].astype(mx.float32).mean())
        for name in _CLEAR_MEANS
        if name in stored
    }
    if all(means.get(name, 0) > limit for name, limit in _TWICE_SHIFTED.items()):
        raise ModelError("its norm weights are faulty: a converter has added 1 to them twice")
    clear = {
        name: mean < _CLEAR_MEANS[name][0]
        for name, mean in means.items()
        if not _CLEAR_MEANS[name][0] <= mean <= _CLEAR_MEANS[name][1]
    }
    for name, mean in means.items():
        if not math.isfinite(mean):
            raise ModelError(f"its norm weights are faulty: {name} is not finite")
        if clear[name] if name in clear else _follows_offsets(name, mean, clear):
            stored[name] = stored[name] + 1
    return stored


def _follows_offsets(name: str, mean: float, clear: dict[str, bool]) -> bool:
    """An unclear norm goes with the clear ones; inside the layer, with those of the layer."""
    inside = {clear[other] for other in clear if other.startswith("layers.")}
    verdicts = inside if name.startswith("layers.") and inside else set(clear.values())
    if len(verdicts) != 1:
        raise ModelError(
            "its norm weights are faulty: they do not agree on whether they hold the gain or the "
            f"gain minus 1, and {name} (mean {mean:.2f}) could be either"
        )
    return verdicts.pop()
