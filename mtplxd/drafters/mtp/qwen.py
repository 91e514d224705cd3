"""The head of Qwen3.5, 3.6, 3.8 and Qwen3-Next: one full-attention layer of the target's kind."""

import math
import re
from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn

from mtplxd.checkpoints.config import Config, text_config
from mtplxd.drafters.family import Family, require_same
from mtplxd.drafters.mtp import one_layer
from mtplxd.errors import ModelError
from mtplxd.models import adapters, weights
from mtplxd.models.reading.tensors import stack_experts
from mtplxd.models.weights import Weights
from mtplxd.schema.model import DepthRange

_MLP = "layers.0.mlp"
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


def _build(model: nn.Module, config: Config, stored: Weights) -> nn.Module:
    args = adapters.text_model(model).args
    block = type(model.layers[0])(args, layer_idx=args.full_attention_interval - 1)
    head = one_layer.HeadLayers(block, args.hidden_size, args.rms_norm_eps)
    weights.fill(head, as_gains(_with_stacked_experts(stored)))
    return head


def _with_stacked_experts(stored: Weights) -> Weights:
    """Originals number their experts or fuse gate and up; mlx-lm wants one tensor of each."""
    if (fused := stored.pop(f"{_MLP}.experts.gate_up_proj", None)) is not None:
        gate, up = mx.split(fused, 2, axis=1)
        stored[f"{_MLP}.switch_mlp.gate_proj.weight"] = mx.contiguous(gate)
        stored[f"{_MLP}.switch_mlp.up_proj.weight"] = mx.contiguous(up)
    if (down := stored.pop(f"{_MLP}.experts.down_proj", None)) is not None:
        stored[f"{_MLP}.switch_mlp.down_proj.weight"] = down
    stack_experts(stored)
    return stored


def _check(head: Config, target: Config) -> None:
    sizes = text_config(head)
    require_same(target, hidden_size=sizes.get("hidden_size"), vocab_size=sizes.get("vocab_size"))


def _most_drafts(head: Config, names: Sequence[str]) -> int | None:
    """Qwen3.8 allows no more than 3, and only a name tells it from the other two."""
    return 3 if any(re.search(r"qwen-?3[._-]?8(?!b)", name.lower()) for name in names) else None


QWEN3_5 = Family(
    name="Qwen3.5/3.6/3.8",
    depths=DepthRange(minimum=1, default=2, maximum=6),
    target_types=("qwen3_5", "qwen3_5_moe"),
    drafter_types=("qwen3_5_mtp",),
    build=_build,
    attach=one_layer.attach,
    published_inside=True,
    check=_check,
    most_drafts=_most_drafts,
)

QWEN3_NEXT = Family(
    name="Qwen3-Next",
    depths=DepthRange(minimum=1, default=2, maximum=4),
    target_types=("qwen3_next",),
    build=_build,
    attach=one_layer.attach,
    published_inside=True,
)


def as_gains(stored: Weights) -> Weights:
    """Tell, tensor by tensor, whether the norms hold the gain or the gain minus 1.

    Originals store the gain minus 1. Converters add the 1 to all seven norms, to some, or to none,
    and leave no reliable mark. A head read in the wrong way loads, and is never accepted.
    """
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
