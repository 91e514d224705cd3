"""DFlash2: DFlash with short convolutions over the block, and a choice among each row's best."""

from collections.abc import Callable
from typing import Annotated, Any, Self

import mlx.core as mx
import mlx.nn as nn
from pydantic import Field, model_validator

from mtplxd.drafters.config import Size
from mtplxd.drafters.dflash.dflash import DFlash, DFlashConfig, DFlashLayer, block_family
from mtplxd.models import weights
from mtplxd.models.sampler import top_indices


class _Config(DFlashConfig):
    """DFlash2's config.json."""

    conv_kernel_size: Annotated[int, Field(gt=0, le=256)]
    conv_group_size: Size
    selector_rank: Size
    selector_top_k: Size

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.hidden_size % self.conv_group_size:
            raise ValueError("conv_group_size does not divide hidden_size")
        if self.selector_top_k > self.vocab_size:
            raise ValueError("selector_top_k is more than vocab_size")
        return self


class _Convolutions(nn.Module):
    """The convolutions before and after a sublayer. Each row's input adjusts their kernels."""

    def __init__(self, config: _Config) -> None:
        super().__init__()
        size, self._groups = config.conv_kernel_size, config.hidden_size // config.conv_group_size
        self.base_kernel = mx.zeros((2, size, config.hidden_size))
        self.kernel_projection = nn.Linear(config.hidden_size, 2 * size * self._groups, bias=False)

    def __call__(self, sublayer: Callable[[mx.array], mx.array], x: mx.array) -> mx.array:
        base = self.base_kernel.reshape(*self.base_kernel.shape[:2], self._groups, -1)
        adjustments = self.kernel_projection(x).reshape(*x.shape[:2], *base.shape[:3], 1)
        kernels = (base + adjustments).flatten(-2)  # [N, B, 2, size, H]
        return _convolve(sublayer(_convolve(x, kernels[:, :, 0])), kernels[:, :, 1])


def _convolve(x: mx.array, kernels: mx.array) -> mx.array:
    """Causally, within each block."""
    total = kernels[:, :, 0] * x
    for lag in range(1, min(kernels.shape[2], x.shape[1])):
        total = total + kernels[:, :, lag] * mx.pad(x[:, :-lag], [(0, 0), (lag, 0), (0, 0)])
    return total


class _Layer(DFlashLayer):
    """A DFlash layer with convolutions around its attention and its MLP."""

    def __init__(self, config: _Config, index: int) -> None:
        super().__init__(config, index)
        self.attention_conv, self.mlp_conv = _Convolutions(config), _Convolutions(config)

    def around(self, name: str, sublayer: Callable[[mx.array], mx.array], x: mx.array) -> mx.array:
        convolutions: _Convolutions = self[f"{name}_conv"]
        return convolutions(sublayer, x)


class _Selector(nn.Module):
    """The scores of pairs of tokens, by which a row's best candidates are ranked again."""

    def __init__(self, config: _Config) -> None:
        super().__init__()
        self.hidden_projection = nn.Linear(config.hidden_size, config.selector_rank, bias=False)
        self.predecessor_codebook = nn.Embedding(config.vocab_size, config.selector_rank)
        self.successor_codebook = nn.Embedding(config.vocab_size, config.selector_rank)

    def __call__(self, candidates: mx.array, hidden: mx.array, previous: mx.array) -> Any:
        """How well each of the candidates [N, K] follows the token before."""
        wanted = self.predecessor_codebook(previous) * self.hidden_projection(hidden)
        return (self.successor_codebook(candidates) * wanted[:, None].astype(mx.float32)).sum(-1)


class DFlash2(DFlash):
    """DFlash2's weights."""

    config_type, layer_type = _Config, _Layer

    def __init__(self, config: _Config) -> None:
        super().__init__(config)
        self.candidate_selector = _Selector(config)

    def fill(self, stored: weights.Weights) -> None:
        super().fill({k + ".weight" * k.endswith("_codebook"): v for k, v in stored.items()})

    def quant_predicate(self, path: str, leaf: nn.Module) -> bool:
        """A draft reads only a few rows of the selector, and multiplies their errors."""
        return not path.startswith("candidate_selector")

    def rescore(
        self, logits: mx.array, hidden: mx.array, previous: mx.array
    ) -> tuple[mx.array, None]:
        candidates = top_indices(logits, self.config.selector_top_k)
        scores = mx.take_along_axis(logits, candidates, axis=-1)
        scores = scores + self.candidate_selector(candidates, hidden, previous)
        return mx.put_along_axis(mx.full(logits.shape, -mx.inf), candidates, scores, axis=-1), None


DFLASH2 = block_family("DFlash2", "DFlash2DraftModel", DFlash2)
