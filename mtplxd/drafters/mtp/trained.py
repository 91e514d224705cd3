"""The heads that `mtplxd train-head` writes: their layers, their format and their target."""

import dataclasses
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import llama

from mtplxd.checkpoints.config import Config
from mtplxd.drafters.family import Family, LoadedTarget
from mtplxd.drafters.mtp import one_layer
from mtplxd.errors import ModelError
from mtplxd.models import weights
from mtplxd.models.protocols import Drafter
from mtplxd.paths import write_atomically
from mtplxd.schema.model import DepthRange

MODEL_TYPE = "mtplxd_head"
FORMAT_VERSION = 1
_STORED_BITS = 8


class TrainedHead(one_layer.HeadLayers):
    """A trained head's weights: one Llama block, whatever the target's family."""

    def __init__(self, args: llama.ModelArgs | Mapping[str, Any]) -> None:
        block = llama.ModelArgs.from_dict(args) if isinstance(args, Mapping) else args
        super().__init__(llama.TransformerBlock(block), block.hidden_size, block.rms_norm_eps)
        self.args = block


def save_head(
    folder: Path,
    head: TrainedHead,
    vocabulary: mx.array | list[int],
    target: Mapping[str, str],
    recipe: Mapping[str, Any],
    acceptance: Sequence[float],
) -> None:
    """Write a head at 8 bits. `target` has the `id` and `fingerprint` of the model it serves."""
    stored = TrainedHead(head.args)
    stored.update(head.parameters())
    weights.quantize(stored, _STORED_BITS)
    stored.set_dtype(mx.float16)
    tensors = dict(tree_flatten(stored.parameters()))
    tensors["vocabulary"] = mx.sort(mx.array(vocabulary).astype(mx.int32))
    config = {
        "model_type": MODEL_TYPE,
        "format_version": FORMAT_VERSION,
        "trunk": dict(target),  # the format's word for the target
        "block": dataclasses.asdict(head.args),
        "quantization": {"bits": _STORED_BITS},
        "recipe": dict(recipe),
        "acceptance": list(acceptance),
    }
    content = io.BytesIO()
    mx.save_safetensors(content, tensors)
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "model.safetensors", content.getvalue(), mode=0o644)
    write_atomically(folder / "config.json", json.dumps(config, indent=2) + "\n", mode=0o644)


def check_target(config: Config, target: str) -> None:
    """Refuse a head in another format, or for a target with another fingerprint."""
    if config.get("format_version") != FORMAT_VERSION:
        raise ModelError(
            f"it is in format {config.get('format_version')!r}, and this version of mtplxd "
            f"reads format {FORMAT_VERSION}"
        )
    if config["trunk"]["fingerprint"] != target:
        raise ModelError(f"it was trained for another target, {config['trunk']['id']}")


def _build(model: nn.Module, config: Config, stored: weights.Weights) -> TrainedHead:
    head = TrainedHead(config["block"])
    vocabulary = stored.pop("vocabulary")
    weights.fill(head, stored)
    head._vocabulary = vocabulary  # The underscore keeps it out of the parameters.
    return head


def _attach(head: TrainedHead, target: LoadedTarget) -> tuple[Drafter, int]:
    vocabulary = head._vocabulary
    if vocabulary.min() < 0 or vocabulary.max() >= target.parts.vocab_size:
        raise ModelError("its vocabulary has tokens that this model lacks")
    return one_layer.attach(head, target, vocabulary=vocabulary)


FAMILY = Family(
    name="train-head",
    depths=DepthRange(minimum=1, default=3, maximum=6),
    drafter_types=(MODEL_TYPE,),
    build=_build,
    attach=_attach,
)
