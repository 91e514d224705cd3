"""DFlash: Qwen3's layers over a block of masks, each of which guesses the token in its place."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal

import mlx.core as mx
import mlx.nn as nn
from pydantic import Field, model_validator

from mtplxd.checkpoints.config import Config
from mtplxd.drafters.config import LayerConfig, parse, require_layers
from mtplxd.drafters.dflash import blocks
from mtplxd.drafters.family import Family, require_same
from mtplxd.drafters.layers import DecoderLayer, DrafterAttention, norm
from mtplxd.errors import ModelError
from mtplxd.models import weights
from mtplxd.models.layers.batch import LayerBatch
from mtplxd.models.rows import join, split
from mtplxd.schema.model import MAX_DRAFTS, DepthRange


class DFlashConfig(LayerConfig):
    """DFlash's config.json."""

    first_row: ClassVar[int] = 1  # of those that draft

    model_type: Literal["qwen3", "gpt_oss"]  # The layers are Qwen3's either way.
    block_size: Annotated[int, Field(ge=2, le=256)]
    mask_token_id: Annotated[int, Field(ge=0)]
    target_layer_ids: Annotated[list[int], Field(min_length=1, max_length=256)]
    num_target_layers: int | None = None
    is_causal: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _flattened(cls, config: dict[str, Any]) -> dict[str, Any]:
        """The drafter's own keys may lie in `dflash_config`, which then wins."""
        nested = (
            config.pop("dflash_config") if isinstance(config.get("dflash_config"), dict) else {}
        )
        own = cls.model_fields.keys() - {*LayerConfig.model_fields, "is_causal"}
        if config.get("draft_vocab_size") == config.get("vocab_size"):
            config.pop("draft_vocab_size", None)
        return config | {k if k in own else f"dflash_config.{k}": v for k, v in nested.items()}

    def require_target(self, target: Config) -> None:
        super().require_target(target)
        require_same(target, num_hidden_layers=self.num_target_layers)
        require_layers(target, self.target_layer_ids)
        if self.mask_token_id >= self.vocab_size:
            raise ModelError(f"its mask_token_id, {self.mask_token_id}, is not in the vocabulary")
        if target["model_type"].startswith("gemma"):
            raise ModelError(
                "block drafters for Gemma, which scales embeddings, are not implemented"
            )


class DFlashLayer(DecoderLayer):
    """One decoder layer over a block and its context."""

    def __init__(self, config: DFlashConfig, index: int) -> None:
        window = config.window(index)
        causal = window is not None if config.is_causal is None else config.is_causal
        super().__init__(config, DrafterAttention(config, config.hidden_size, window, causal))

    def __call__(
        self, x: mx.array, contexts: Sequence[mx.array | None], cache: LayerBatch
    ) -> mx.array:
        def attend(blocks: mx.array) -> Any:
            rows, packed = [blocks.shape[1]] * len(blocks), blocks.flatten(0, 1)
            pairs = zip(contexts, split(packed, rows), strict=True)
            source = join([part for pair in pairs for part in pair if part is not None])
            return self.self_attn(packed, rows, source, cache).reshape(blocks.shape)

        x = x + self.around("attention", attend, self.input_layernorm(x))
        return x + self.around("mlp", self.mlp, self.post_attention_layernorm(x))

    def around(self, name: str, sublayer: Callable[[mx.array], mx.array], x: mx.array) -> mx.array:
        return sublayer(x)


class DFlash(nn.Module):
    """DFlash's weights, which DFlash2 and DSpark add to. They run N blocks of B rows each."""

    config_type: ClassVar[type[DFlashConfig]] = DFlashConfig
    layer_type: ClassVar[type[DFlashLayer]] = DFlashLayer

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.fc = nn.Linear(len(config.target_layer_ids) * width, width, bias=False)
        self.hidden_norm = norm(config)
        self.layers = [self.layer_type(config, index) for index in range(config.num_hidden_layers)]
        self.norm = norm(config)

    def fill(self, stored: weights.Weights) -> None:
        weights.fill(self, stored)

    def context(self, aux: mx.array) -> Any:
        """Auxiliary hidden states [R, H for each captured layer] to rows of context [R, H]."""
        return self.hidden_norm(self.fc(aux))

    def __call__(
        self, x: mx.array, contexts: Sequence[mx.array | None], caches: Sequence[LayerBatch]
    ) -> Any:
        """Embedded blocks [N, B, H], each after its new context, to their rows that draft."""
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, contexts, cache)
        return self.norm(x[:, self.config.first_row :])

    def rescore(
        self, logits: mx.array, hidden: mx.array, previous: mx.array
    ) -> tuple[mx.array, mx.array | None]:
        """One row's scores [N, V] given the tokens before, and its confidence if it has one."""
        return logits, None


def block_family(
    name: str, architecture: str, kind: type[DFlash], attach: Any = blocks.attach
) -> Family:
    def build(model: nn.Module, config: Config, stored: weights.Weights) -> nn.Module:
        layers = kind(parse(kind.config_type, config))
        layers.fill(stored)
        return layers

    def most_drafts(config: Config, names: Sequence[str]) -> int | None:
        if not config:
            return None
        return parse(kind.config_type, config).block_size - kind.config_type.first_row

    return Family(
        name=name,
        depths=DepthRange(minimum=1, default=4, maximum=MAX_DRAFTS),
        drafter_types=(architecture,),
        build=build,
        attach=attach,
        check=lambda config, target: parse(kind.config_type, config).require_target(target),
        most_drafts=most_drafts,
        drafts_in_blocks=True,
    )


DFLASH = block_family("DFlash", "DFlashDraftModel", DFlash)
