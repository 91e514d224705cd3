"""Works out a model's `Footprint` from its layers and its config.

Attention that MLX does not fuse holds a score for each head, row and token of context. Its
`force_fused` is no way out: it raises for heads of 512, and on every back end without the kernel.
"""

from collections.abc import Mapping
from typing import Any

import mlx.nn as nn

from mtplxd.checkpoints.config import text_config
from mtplxd.models.adapters import text_model
from mtplxd.models.backend import Backend
from mtplxd.models.parts import ModelParts
from mtplxd.models.protocols import Footprint
from mtplxd.schema.model import ModelPath

# MLX allocates as it queues work, and queues up to ten batches of operations ahead of the device.
_LAYERS_IN_FLIGHT = 3
_STATES_IN_FLIGHT = 48  # of a recurrence that runs a token at a time
_COPIES_IN_LAYER = 3  # of a matrix's output, through norms, rotation and gates
_AUX_COPIES = 8 * 3  # of eight captured layers: in the pass, its result and the drafter's queue
_LOGIT_ROWS = 4 * 24  # a prompt is scored 24 rows at a time
_FUSED_ON_METAL = (64, 80, 128)  # sizes of a head
_USUAL_HEADS, _USUAL_EXPERTS = 64, 8  # where a config does not say


def footprint(
    model: nn.Module,
    config: Mapping[str, Any],
    parts: ModelParts,
    backend: Backend,
    kv_bits: int | None,
    path: ModelPath,
) -> Footprint:
    # mlx-lm's arguments have the defaults that a config may leave out, as Gemma 3's does.
    sources = getattr(getattr(text_model(model), "args", None), "__dict__", {}), text_config(config)
    is_packed = path != "fallback"
    layers = [layer for layer in getattr(model, "layers", [model]) if layer is not None]
    item = 4 if backend.native else parts.dtype.size

    def stated(*names: str, otherwise: int = 0) -> int:
        values = (source.get(name) for name in names for source in sources)
        return next((value for value in values if type(value) is int), otherwise)

    experts = stated("num_experts_per_tok", "top_k_experts", otherwise=_USUAL_EXPERTS)
    outputs = max(_outputs(layer, experts) for layer in layers)
    captured = _AUX_COPIES * stated("hidden_size")
    per_row = (_LAYERS_IN_FLIGHT * _COPIES_IN_LAYER * outputs + captured) * item
    fixed = _LOGIT_ROWS * parts.vocab_size * 4
    if backend.native and is_packed:
        return Footprint(fixed, per_row)

    heads = stated("num_attention_heads", "n_heads", "n_head", otherwise=_USUAL_HEADS)
    size = stated("global_head_dim", "head_dim") or stated("hidden_size") // max(heads, 1)
    widened = 2 * stated("num_key_value_heads", otherwise=heads) * size if kv_bits else 0
    if latent := stated("kv_lora_rank"):
        expanded = 2 * stated("qk_nope_head_dim", otherwise=128) + stated("qk_rope_head_dim")
        widened = heads * (expanded + stated("v_head_dim", otherwise=128)) + 2 * latent
    if backend.name != "metal":
        state = stated("linear_num_value_heads") * stated("linear_value_head_dim")
        fixed += _STATES_IN_FLIGHT * state * stated("linear_key_head_dim") * 4
    scores = _LAYERS_IN_FLIGHT * (heads * item + 1)  # The mask takes a byte.
    fused = backend.name == "metal" and is_packed and not latent and size in _FUSED_ON_METAL
    per_token = _LAYERS_IN_FLIGHT * widened * item
    return Footprint(fixed, per_row, _LAYERS_IN_FLIGHT if fused else scores, scores, per_token)


def _outputs(layer: nn.Module, experts: int) -> int:
    """Of all a layer's matrices, for one row."""
    matrices = (each.get("weight", each) for each in layer.modules())
    shapes = [each.shape for each in matrices if hasattr(each, "shape")]
    return sum(
        shape[0] if len(shape) == 2 else min(shape[0], experts) * shape[1]
        for shape in shapes
        if len(shape) in (2, 3)
    )
