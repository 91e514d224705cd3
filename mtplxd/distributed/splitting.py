"""Cuts a model down to one rank's share, with mlx-lm's own sharding."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from mtplxd.errors import ModelError
from mtplxd.models import adapters

# A share cannot be checked against the whole model as it loads, so only known types are split.
_TYPES = (
    *("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_next", "glm4_moe"),
    *("gemma3_text", "gemma4_text", "deepseek_v3"),
)
_HEAD_COUNTS = (
    *("n_heads", "n_kv_heads", "num_heads", "num_attention_heads"),
    *("num_key_value_heads", "num_k_heads", "num_v_heads"),
)
_REPEATED = "num_key_value_heads"  # by Qwen3.5, if there are fewer than ranks
_PLAIN_LAYERS = {
    nn.AllToShardedLinear: nn.Linear,
    nn.ShardedToAllLinear: nn.Linear,
    nn.QuantizedAllToShardedLinear: nn.QuantizedLinear,
    nn.QuantizedShardedToAllLinear: nn.QuantizedLinear,
}
_SUMMING_LAYERS = (nn.ShardedToAllLinear, nn.QuantizedShardedToAllLinear)


def split(model: nn.Module, group: mx.distributed.Group, wanted: str) -> str:
    """Cut weights that have not been read yet. Returns a name for the share. Raises ModelError."""
    ranks = group.size()
    if type(adapters.text_model(model)).__module__.rpartition(".")[2] not in _TYPES:
        raise _refusal(ranks, "mtplxd cannot split its type", [])
    obstacles = {"tensor": _against_tensor(model, ranks), "pipeline": _against_stages(model, ranks)}
    ways = [way for way in obstacles if wanted in ("auto", way)]
    way = next((way for way in ways if not obstacles[way]), None)
    if way is None:
        reasons = ", and ".join(str(obstacles[way]) for way in ways)
        raise _refusal(ranks, reasons, [way for way in obstacles if not obstacles[way]])
    if way == "pipeline":
        adapters.text_model(model).model.pipeline(group)
    else:
        try:
            _shard(model, group)
        except (ValueError, AssertionError) as error:
            reason = f"its matrices do not divide evenly ({str(error).rstrip('.')})"
            raise _refusal(ranks, reason, [] if obstacles["pipeline"] else ["pipeline"]) from error
    return f"{way} {group.rank() + 1}/{ranks}"


def _refusal(ranks: int, reason: str, ways: list[str]) -> ModelError:
    advice = f"Try --split {ways[0]}." if ways else "Use other ranks, or one machine."
    return ModelError(f"This model cannot be split among {ranks} ranks: {reason}. {advice}")


def _against_tensor(model: nn.Module, ranks: int) -> str | None:
    if not hasattr(model, "shard"):
        return "mlx-lm cannot shard its matrices"
    for name, heads in _head_counts(model):
        if heads % ranks and (name != _REPEATED or ranks % heads):
            return f"{heads} heads of attention do not divide by {ranks}"
    return None


def _against_stages(model: nn.Module, ranks: int) -> str | None:
    if not hasattr(adapters.text_model(model).model, "pipeline"):
        return "mlx-lm has no pipeline for it"
    return f"it has only {len(model.layers)} layers" if len(model.layers) < ranks else None


def _head_counts(model: nn.Module) -> Iterator[tuple[str, int]]:
    for layer in model.layers:
        mixer = layer.get("linear_attn") or layer.self_attn
        yield from ((name, getattr(mixer, name)) for name in _HEAD_COUNTS if hasattr(mixer, name))


def _shard(model: nn.Module, group: mx.distributed.Group) -> None:
    """Afterwards every matrix is a plain layer, which any back end can take over."""
    text = adapters.text_model(model)
    output = text.get("lm_head")
    model.shard(group)
    if output is not None:  # Rank 0 alone picks and drafts, so it keeps all of the vocabulary.
        text.lm_head, text.sharding_group = output, None
    for path, layer in model.named_modules():
        if type(layer) in _PLAIN_LAYERS:
            sums = isinstance(layer, _SUMMING_LAYERS)
            layer.__class__ = _PLAIN_LAYERS[type(layer)]
            if sums:
                model.update_modules(tree_unflatten([(path, _Summed(layer, group))]))
    for layer in model.layers:
        if "linear_attn" in layer:  # mlx-lm sums in that layer's own code, which we replace.
            layer.linear_attn.out_proj = _Summed(layer.linear_attn.out_proj, group)


class _Summed(nn.Module):
    """A layer whose inputs are split among the ranks, so that its outputs add up."""

    def __init__(self, layer: nn.Module, group: mx.distributed.Group) -> None:
        super().__init__()
        if group.rank():
            layer.pop("bias", None)
        self.layer, self._group = layer, group

    def __call__(self, x: mx.array) -> Any:
        return mx.distributed.all_sum(self.layer(x), group=self._group)
