"""DSpark: DFlash with a term for each pair of tokens, and an estimate of each draft's chance."""

from typing import ClassVar, Literal

import mlx.core as mx
import mlx.nn as nn

from mtplxd.errors import ModelError
from mtplxd.models import weights
from mtplxd.models.family import Target
from mtplxd.models.protocols import Drafter
from mtplxd.models.published import blocks
from mtplxd.models.published.config import Size
from mtplxd.models.published.dflash import DFlash, DFlashConfig, block_family

_COPIES = ("embed_tokens", "lm_head")  # of the trunk's, which serve in their place
_SAMPLED_ROWS = 64
_LEAST_LIKENESS = 0.7  # A cosine. It allows for quantization and for fine-tuning.


class _Config(DFlashConfig):
    first_row: ClassVar[int] = 0  # Each row guesses the token after its own.

    markov_rank: Size
    markov_head_type: Literal["vanilla"] = "vanilla"
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False


class DSpark(DFlash):
    config_type = _Config

    def __init__(self, config: _Config) -> None:
        super().__init__(config)
        rank = config.markov_rank
        self.markov_head = nn.Module()
        self.markov_head.markov_w1 = nn.Embedding(config.vocab_size, rank)
        self.markov_head.markov_w2 = nn.Linear(rank, config.vocab_size, bias=False)
        if config.enable_confidence_head:
            inputs = config.hidden_size + rank * config.confidence_head_with_markov
            self.confidence_head = nn.Module()
            self.confidence_head.proj = nn.Linear(inputs, 1)

    def fill(self, stored: weights.Weights) -> None:
        # The underscore keeps them out of the parameters.
        self._copies = {k: v for k, v in stored.items() if k.partition(".")[0] in _COPIES}
        super().fill({k: v for k, v in stored.items() if k not in self._copies})

    def quant_predicate(self, path: str, leaf: nn.Module) -> bool:
        """A draft reads only one row of these."""
        return not path.endswith(("markov_w1", "confidence_head.proj"))

    def rescore(
        self, logits: mx.array, hidden: mx.array, previous: mx.array
    ) -> tuple[mx.array, mx.array | None]:
        before = self.markov_head.markov_w1(previous)
        scores = logits + self.markov_head.markov_w2(before)
        if not self.config.enable_confidence_head:
            return scores, None
        if self.config.confidence_head_with_markov:
            hidden = mx.concatenate([hidden, before], axis=-1)
        return scores, self.confidence_head.proj(hidden)[:, 0].astype(mx.float32)


def _attach(layers: DSpark, target: Target) -> tuple[Drafter, int]:
    copies = layers.pop("_copies")
    if "embed_tokens.weight" in copies and "embed_tokens.scales" not in copies:
        _require_copy(copies.pop("embed_tokens.weight"), target, layers.config)
    return blocks.attach(layers, target)


def _require_copy(stored: mx.array, target: Target, config: _Config) -> None:
    """Its copy of the embedding tells it from a drafter for another trunk of the same shape."""
    tokens = mx.arange(0, config.vocab_size, max(1, config.vocab_size // _SAMPLED_ROWS))
    ours, theirs = (x.astype(mx.float32) for x in (stored[tokens], target.embedding()(tokens)))
    if not (ours * theirs).sum() > _LEAST_LIKENESS * mx.sqrt((ours**2).sum() * (theirs**2).sum()):
        raise ModelError("its embed_tokens is not this model's, so it was made for another model")


DSPARK = block_family("DSpark", "Qwen3DSparkModel", DSpark, _attach)
