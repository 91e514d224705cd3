"""The head of GLM-4.5/4.6 and DeepSeek-V3, stored as one more layer after the target's last."""

import mlx.nn as nn

from mtplxd.checkpoints.config import Config
from mtplxd.drafters.family import Family
from mtplxd.drafters.mtp import one_layer
from mtplxd.models import weights
from mtplxd.models.weights import Weights
from mtplxd.schema.model import DepthRange

_OUTER = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "shared_head.norm": "norm",
}
_COPIES_OF_THE_TARGETS = ("embed_tokens", "shared_head.head")
_FIRST_LAYER = "model.layers.0."


def _build(model: nn.Module, config: Config, stored: Weights) -> nn.Module:
    args = model.args
    block = type(model.layers[0])(args, args.num_hidden_layers)
    head = one_layer.HeadLayers(block, args.hidden_size, args.rms_norm_eps)
    # Posing as the first layer, it has its experts stacked and its attention split by mlx-lm.
    regrouped = model.sanitize({_FIRST_LAYER + name: array for name, array in stored.items()})
    renamed = {}
    for name, array in regrouped.items():
        module, _, kind = name.removeprefix(_FIRST_LAYER).rpartition(".")
        if module not in _COPIES_OF_THE_TARGETS:
            renamed[f"{_OUTER.get(module, f'layers.0.{module}')}.{kind}"] = array
    weights.fill(head, renamed)
    return head


def _family(name: str, model_type: str) -> Family:
    return Family(
        name=name,
        depths=DepthRange(minimum=1, default=2, maximum=4),
        target_types=(model_type,),
        build=_build,
        attach=one_layer.attach,
        published_inside=True,
    )


GLM4_MOE = _family("GLM-4.5/4.6", "glm4_moe")
DEEPSEEK_V3 = _family("DeepSeek-V3", "deepseek_v3")
