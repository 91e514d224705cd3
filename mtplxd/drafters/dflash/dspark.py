"""DSpark: DFlash with a term for each pair of tokens, and an estimate of each draft's chance."""

from typing import ClassVar, Literal

import mlx.core as mx
import mlx.nn as nn

from mtplxd.drafters.config import Size
from mtplxd.drafters.dflash import blocks
from mtplxd.drafters.dflash.dflash import DFlash, DFlashConfig, block_family
from mtplxd.drafters.family import LoadedTarget
from mtplxd.errors import ModelError
from mtplxd.models import weights
from mtplxd.models.parts import projection
from mtplxd.models.protocols import Drafter

_COPIES = ("embed_tokens", "lm_head")  # of the target's, which serve in their place
_SAMPLED_ROWS, _PROBES = 64, 4
_LEAST_LIKENESS = 0.7  # A cosine. It allows for quantization and for fine-tuning.


class _Config(DFlashConfig):
    """DSpark's config.json."""

    first_row: ClassVar[int] = 0  # Each row guesses the token after its own.

    markov_rank: Size
    markov_head_type: Literal["vanilla"] = "vanilla"
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False


class DSpark(DFlash):
    """DSpark's weights."""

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


def _attach(layers: DSpark, target: LoadedTarget) -> tuple[Drafter, int]:
    _require_copies(layers.pop("_copies"), target)
    return blocks.attach(layers, target)


def _require_copies(stored: weights.Weights, target: LoadedTarget) -> None:
    """Refuse a drafter whose copies of the embedding and output matrix are not the target's."""
    size = target.parts.vocab_size
    tokens = mx.arange(0, size, max(1, size // _SAMPLED_ROWS))
    embedded = target.embedding()(tokens)
    logits = projection(target.model, target.parts)(embedded[:_PROBES])[:, tokens]
    for name, theirs in ("embed_tokens", embedded), ("lm_head", logits):
        if f"{name}.weight" in stored and f"{name}.scales" not in stored:
            ours = stored.pop(f"{name}.weight")[tokens].astype(mx.float32)
            ours = embedded[:_PROBES] @ ours.T if name == "lm_head" else ours
            lengths = mx.linalg.norm(ours) * mx.linalg.norm(theirs.astype(mx.float32))
            if not (ours * theirs).sum() > _LEAST_LIKENESS * lengths:
                raise ModelError(
                    f"its {name} is not this model's, so it was made for another model"
                )


DSPARK = block_family("DSpark", "Qwen3DSparkModel", DSpark, _attach)
