"""The head of Qwen3.5, 3.6, 3.8 and Qwen3-Next: one full-attention layer of the target's kind."""

import re
from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn

from mtplxd.checkpoints.checkpoint import name_in_head
from mtplxd.checkpoints.config import Config, text_config
from mtplxd.drafters.family import Family, require_same
from mtplxd.drafters.mtp import one_layer
from mtplxd.drafters.mtp.qwen_norms import as_gains
from mtplxd.errors import ModelError
from mtplxd.models import weights
from mtplxd.models.weights import Weights
from mtplxd.schema.model import DepthRange

_MLP = "layers.0.mlp"


def _build(model: nn.Module, config: Config, stored: Weights) -> nn.Module:
    args = getattr(model, "language_model", model).args
    block = type(model.layers[0])(args, layer_idx=args.full_attention_interval - 1)
    head = one_layer.HeadLayers(block, args.hidden_size, args.rms_norm_eps)
    stored = {name_in_head(config, name) or name: array for name, array in stored.items()}
    weights.fill(head, as_gains(_stack_experts(stored)))
    return head


def _stack_experts(stored: Weights) -> Weights:
    """Originals number their experts or fuse gate and up; mlx-lm wants one tensor of each."""
    if (fused := stored.pop(f"{_MLP}.experts.gate_up_proj", None)) is not None:
        gate, up = mx.split(fused, 2, axis=1)
        stored[f"{_MLP}.switch_mlp.gate_proj.weight"] = mx.contiguous(gate)
        stored[f"{_MLP}.switch_mlp.up_proj.weight"] = mx.contiguous(up)
    if (down := stored.pop(f"{_MLP}.experts.down_proj", None)) is not None:
        stored[f"{_MLP}.switch_mlp.down_proj.weight"] = down
    numbered: dict[str, dict[int, mx.array]] = {}
    for name in list(stored):
        if expert := re.fullmatch(rf"{_MLP}\.experts\.(\d+)\.(.+)", name):
            numbered.setdefault(expert[2], {})[int(expert[1])] = stored.pop(name)
    for name, experts in numbered.items():
        if missing := set(range(max(experts))) - set(experts):
            raise ModelError(f"it lacks the tensor {_MLP}.experts.{min(missing)}.{name}")
        stored[f"{_MLP}.switch_mlp.{name}"] = mx.stack([experts[i] for i in sorted(experts)])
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
    drafter_types=(),
    build=_build,
    attach=one_layer.attach,
    published_inside=True,
)
