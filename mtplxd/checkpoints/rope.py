"""What a config says of a rotary embedding, and the frequencies that follow from it."""

import math
from typing import Annotated, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Kind = Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional"]

_ORIGINAL = "original_max_position_embeddings"
_NEEDED = {
    "linear": ("factor",),
    "llama3": ("factor", _ORIGINAL),
    "yarn": ("factor", _ORIGINAL),
    "longrope": ("factor", _ORIGINAL, "short_factor", "long_factor"),
}


class Rotation(BaseModel):
    """One entry of `rope_parameters`, with transformers' names and meanings."""

    model_config = ConfigDict(frozen=True)

    rope_type: Kind = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: Annotated[float, Field(gt=1, allow_inf_nan=False)] = 10_000
    partial_rotary_factor: Annotated[float, Field(ge=0, le=1)] = 1
    factor: Positive = 1
    original_max_position_embeddings: Annotated[float, Field(gt=1, allow_inf_nan=False)] = 4096
    attention_factor: Positive | None = None
    alpha: Positive = 1  # Hunyuan's
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 4
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    truncate: bool = True
    mscale: float = 0
    mscale_all_dim: float = 0
    short_factor: list[Positive] = []
    long_factor: list[Positive] = []
    short_mscale: Positive | None = None  # Phi-3.5-MoE's

    @model_validator(mode="after")
    def _complete(self) -> Self:
        for key in _NEEDED.get(self.rope_type, ()):
            if key not in self.model_fields_set:
                raise ValueError(f"{self.rope_type} comes without {key}")
        return self

    def frequencies(self, dims: int) -> list[float]:
        """The angle by which each pair of `dims` channels turns for each position."""
        # Dynamic scaling begins only past max_position_embeddings, where the context ends.
        stretch = self.alpha ** (dims / (dims - 2)) if self.rope_type == "dynamic" else 1
        plain = [(self.rope_theta * stretch) ** (-i / dims) for i in range(0, dims, 2)]
        if self.rope_type == "longrope":
            if len(self.short_factor) != len(plain):
                raise ValueError(f"short_factor and long_factor need {len(plain)} entries each")
            return [each / factor for each, factor in zip(plain, self.short_factor, strict=True)]
        if self.rope_type == "proportional":
            turning = int(self.partial_rotary_factor * dims // 2)
            return [each / self.factor * (pair < turning) for pair, each in enumerate(plain)]
        shares = (self._slowed_share(pair, each, dims) for pair, each in enumerate(plain))
        return [each * (1 - s + s / self.factor) for each, s in zip(plain, shares, strict=True)]

    @property
    def scale(self) -> float:
        """What the rotated channels are multiplied by."""
        growth = math.log(max(self.factor, 1))
        if self.rope_type == "longrope":
            usual = math.sqrt(1 + growth / math.log(self.original_max_position_embeddings))
            return self.short_mscale or self.attention_factor or usual
        if self.rope_type != "yarn":
            return 1
        both = self.mscale and self.mscale_all_dim
        above, below = (self.mscale, self.mscale_all_dim) if both else (1, 0)
        return self.attention_factor or (1 + above * growth / 10) / (1 + below * growth / 10)

    def _slowed_share(self, pair: int, frequency: float, dims: int) -> float:
        """0 for a pair that keeps its frequency, and 1 for one slowed by all of `factor`."""
        span = self.original_max_position_embeddings / (2 * math.pi)
        if self.rope_type == "llama3":
            turns = span * frequency
            return 1 - _ramp(turns, self.low_freq_factor, self.high_freq_factor)
        if self.rope_type == "yarn":
            low, high = (
                dims / 2 * math.log(span / turns, self.rope_theta)
                for turns in (self.beta_fast, self.beta_slow)
            )
            if self.truncate:
                low, high = math.floor(low), math.ceil(high)
            return _ramp(pair, max(low, 0), min(high, dims - 1))
        return self.rope_type == "linear"


def _ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low or 1e-3), 0), 1)
