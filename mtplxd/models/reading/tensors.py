"""Puts the tensors that transformers saves into the layout that mlx-lm's model reads."""

import re
from collections import Counter

import mlx.core as mx
import mlx.nn as nn

from mtplxd.checkpoints.checkpoint import name_in_head
from mtplxd.checkpoints.config import Config
from mtplxd.models.reading.arguments import TIED
from mtplxd.models.reading.refusals import not_implemented
from mtplxd.models.weights import Weights

_EXPERT = re.compile(r"(.*\.mlp)\.experts\.\d+\.(\w+_proj\.\w+)")


def sanitize(model: nn.Module, checkpoint: str, config: Config, stored: Weights) -> Weights:
    """`checkpoint` is its name, and `config` is from `arguments`."""
    # mlx-lm drops a head's tensors from some checkpoints only, and fails on the others.
    weights = {name: array for name, array in stored.items() if not name_in_head(config, name)}
    kind = config["model_type"]
    if config.get(TIED) is False and "lm_head.weight" in weights and _output_path(model) is None:
        raise not_implemented(checkpoint, "tie_word_embeddings", False)
    if kind == "gpt2":
        weights = {name.removeprefix("transformer."): array for name, array in weights.items()}
    if "embed_tokens.weight" in weights and "model" in model:  # Embedders store the body alone.
        weights = {f"model.{name}": array for name, array in weights.items()}
    if kind == "gpt_oss":  # Its experts are transposed unless they are quantized.
        for name in [name for name in weights if name.endswith(("_up_proj", ".down_proj"))]:
            weights[f"{name}.weight"] = weights.pop(name).swapaxes(1, 2)
    if kind == "qwen3_5_moe":
        stack_experts(weights)
    weights = getattr(model, "sanitize", dict)(weights)
    return _tie(model, weights) if config.get(TIED) else weights


def _output_path(model: nn.Module) -> str | None:
    """Where a model has an output matrix apart from its embedding."""
    names = ("lm_head", "output", "embed_out")
    return next((p for p, _ in model.named_modules() if p.rpartition(".")[2] in names), None)


def stack_experts(weights: Weights) -> None:
    """Make one tensor of each matrix of numbered experts. A gap is a KeyError with its name."""
    counts = Counter(found.groups() for found in map(_EXPERT.fullmatch, weights) if found)
    for (block, part), count in counts.items():
        experts = [weights.pop(f"{block}.experts.{number}.{part}") for number in range(count)]
        weights[f"{block}.switch_mlp.{part}"] = mx.stack(experts)


def _tie(model: nn.Module, weights: Weights) -> Weights:
    """Some of mlx-lm's models always have an output matrix, and some never do."""
    if (output := _output_path(model)) is None:
        return {name: array for name, array in weights.items() if "lm_head." not in name}
    embeddings = [path for path, each in model.named_modules() if isinstance(each, nn.Embedding)]
    if len(embeddings) == 1 and f"{output}.weight" not in weights:
        for part in ("weight", "scales", "biases"):
            if (array := weights.get(f"{embeddings[0]}.{part}")) is not None:
                weights[f"{output}.{part}"] = array
    return weights
