"""Which checkpoints can see, and the tower for each."""

import mlx.nn as nn

from mtplxd.checkpoints.checkpoint import Checkpoint
from mtplxd.errors import ModelError
from mtplxd.models.backend import Backend
from mtplxd.vision.gemma4 import GemmaTower
from mtplxd.vision.idefics3 import IdeficsTower
from mtplxd.vision.qwen3_5 import QwenTower
from mtplxd.vision.tower import Tower

_TOWERS: dict[str, type[Tower]] = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), QwenTower),
    **dict.fromkeys(("idefics3", "smolvlm"), IdeficsTower),
    "gemma4": GemmaTower,
}


def why_no_vision(checkpoint: Checkpoint) -> str | None:
    """What keeps a checkpoint from taking images, judged by its files alone."""
    config, tower = checkpoint.config, _TOWERS.get(checkpoint.config["model_type"])
    if tower is None:
        return "only Qwen3.5, Gemma 4 and SmolVLM models do"
    if not isinstance(config.get("vision_config"), dict) or not any(
        map(tower.own_name, checkpoint.tensors)
    ):
        return "its vision tower was left out, as mlx-lm's conversion does; use mlx-vlm's"
    try:
        tower.processor_class(checkpoint.folder, config)
    except ModelError as error:
        return str(error).rstrip(".")
    return None


def open_tower(
    checkpoint: Checkpoint, backend: Backend, target: nn.Module, *, quantize: bool
) -> Tower:
    """The tower of a checkpoint that can see. None of its weights is read yet."""
    return _TOWERS[checkpoint.config["model_type"]](checkpoint, backend, target, quantize=quantize)
