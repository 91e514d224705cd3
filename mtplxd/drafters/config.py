"""Reads an EAGLE-3's or a block drafter's config.json, of which every key must be understood.

Forks add keys that change the arithmetic and leave the tensors alike. Such a drafter would load,
and never be accepted.
"""

import re
import reprlib
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from mtplxd.checkpoints.config import Config, text_config
from mtplxd.checkpoints.rope import Positive, Rotation
from mtplxd.drafters.family import require_same
from mtplxd.errors import ModelError
from mtplxd.models.aux_hidden import check_aux_layers

Size = Annotated[int, Field(gt=0, le=2**24)]

# Keys that describe the training, the files or the tokenizer.
_IRRELEVANT = re.compile(
    r"_.*|.*(_dropout|_version|dtype)|(bos|eos|pad)_token_id|architectures|auto_map|use_cache"
    r"|initializer_range|pretraining_tp|tie_word_embeddings|max_window_layers|(num|max)_anchors"
    r"|quantization(_config)?|speculators_(config|model_type)|embed_requires_grad"
    r"|has_no_defaults_at_init|initial_context_length"
)
# Variants that are not implemented, and the value that turns each off.
_OFF = {
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "final_logit_softcapping": 0,
    "partial_rotary_factor": 1,
    "mlp_bias": False,
    "fc_norm": False,
    "norm_output": False,
}


class Section(BaseModel):
    """A part of a config, which may have no unknown key."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _what_matters(cls, section: Any) -> Any:
        if not isinstance(section, dict):
            return section
        return {
            key: value
            for key, value in section.items()
            if value not in (None, _OFF.get(key.rpartition(".")[2]))
            and not _IRRELEVANT.fullmatch(key)
        }


class _RopeSection(Section):
    """The parameters of a rotary embedding."""

    rope_type: Literal["default", "linear", "llama3", "yarn"] | None = None
    type: Literal["default", "linear", "llama3", "yarn"] | None = None
    rope_theta: Positive | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    truncate: bool = True


class LayerConfig(Section):
    """The config of decoder layers like Llama's, or like Qwen3's with their norms."""

    model_type: Literal["llama", "qwen3", "gpt_oss"]
    hidden_act: Literal["silu"] = "silu"
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, Field(gt=0, le=64)]
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size | None = None
    attention_bias: bool = False
    rms_norm_eps: Positive = 1e-6
    max_position_embeddings: int | None = None
    rope_theta: Positive = 10_000
    rope_parameters: _RopeSection | None = None
    rope_scaling: _RopeSection | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    use_sliding_window: bool | None = None
    sliding_window: Size | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        if self.layer_types is None:
            if self.use_sliding_window:
                raise ValueError("use_sliding_window comes without layer_types")
        elif len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types does not have num_hidden_layers entries")
        elif "sliding_attention" in self.layer_types and (
            not self.sliding_window or self.use_sliding_window is False
        ):
            raise ValueError("layer_types has sliding layers, and no sliding_window is in use")
        return self

    def rotation(self) -> Rotation:
        stated = self.rope_parameters or self.rope_scaling or _RopeSection()
        usual = {"rope_theta": self.rope_theta}
        if self.max_position_embeddings:
            usual["original_max_position_embeddings"] = self.max_position_embeddings
        return Rotation.model_validate(usual | stated.model_dump(exclude_none=True))

    def window(self, layer: int) -> int | None:
        slides = self.layer_types and self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if slides else None

    def require_target(self, target: Config) -> None:
        require_same(target, hidden_size=self.hidden_size, vocab_size=self.vocab_size)


def require_layers(target: Config, aux_layers: Sequence[int]) -> None:
    """As `LanguageModel.capture` will, but before anything is downloaded or loaded."""
    if layers := text_config(target).get("num_hidden_layers"):
        check_aux_layers(aux_layers, layers)


_Parsed = TypeVar("_Parsed", bound=Section)


def parse(kind: type[_Parsed], config: Config) -> _Parsed:
    """Raises ModelError, naming the first key that is missing, faulty or not implemented."""
    try:
        return kind.model_validate(dict(config))
    except ValidationError as error:
        variants = ("extra_forbidden", "literal_error")
        fault = min(error.errors(), key=lambda each: each["type"] not in variants)
        key, value = ".".join(map(str, fault["loc"])), reprlib.repr(fault["input"])
        if fault["type"] in variants:
            reason = f"sets {key} to {value}, a variant that is not implemented"
        elif fault["type"] == "missing":
            reason = f"lacks {key}"
        elif fault["type"] == "value_error":
            reason = f"contradicts itself: {fault['msg'].removeprefix('Value error, ')}"
        else:
            reason = f"cannot have {value} as {key} ({fault['msg'].lower()})"
        raise ModelError(f"its config.json {reason}") from error
