"""The bodies of the routes that change the daemon's settings and its default model."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from mtplxd.schema.model import ModelInfo

DepthSource = Literal["setting", "tuned", "hardware", "model"]
DEPTH_SOURCE_NAMES: dict[DepthSource, str] = {
    "setting": "adaptive_ev_base_depth",
    "tuned": "the tuned profile",
    "hardware": "the hardware table",
    "model": "the model's default",
}


class DraftControl(BaseModel):
    """The depths that can be chosen. Depth 0, plain decoding, is always allowed too."""

    minimum: int
    maximum: int
    default: int = Field(description="The starting depth.")
    value: int | None = Field(description="The fixed depth, or null under the policy.")
    source: DepthSource = Field(description="Where the starting depth came from.")
    value_labels: list[str]


class ModelControls(BaseModel):
    """The reply of /v1/model-controls."""

    draft_control: DraftControl


class DefaultModelChange(BaseModel):
    """A request to make another model the default."""

    model: str = Field(description="A hub id or a folder. It must have been downloaded.")


class DefaultModel(BaseModel):
    """The new default model, and the id of the one before it."""

    model: ModelInfo
    previous: str
    sources: dict[str, str] = Field(description="Where a start reads the model's settings from.")


class AppliedSettings(BaseModel):
    """Every setting in force, each under its own name, and the fields below."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue]

    draft_block_size: int | Literal["auto"]
    draft_top_p: float
    draft_control: DraftControl | None = Field(description="Null until the model has loaded.")
    accepted_draft_tokens: int
    rejected_draft_tokens: int
    sources: dict[str, str] = Field(description="Where each setting's value came from.")
    live: list[str] = Field(description="The settings that can change without a restart.")

    def values(self) -> dict[str, JsonValue]:
        """The settings alone, by name."""
        return self.model_dump(mode="json", include=set(self.sources))
