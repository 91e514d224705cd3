"""What is known about a loaded model, in plain values that can cross threads and sockets."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Backend = Literal["metal", "cuda", "cpu-native", "cpu-stock"]
# How a model's passes run. Requests share them on the first two.
ModelPath = Literal["fused", "packed", "fallback"]
Task = Literal["generate", "embedding", "rerank"]
Capability = Literal["chat", "tools", "thinking", "vision", "embedding", "rerank"]

MAX_DRAFTS = 15  # in one round, from any drafter
MAX_ROUND_TOKENS = MAX_DRAFTS + 1


class DepthRange(BaseModel):
    """The depths that a drafter supports. All are 0 for a model without one."""

    model_config = ConfigDict(frozen=True)

    minimum: int = 0
    default: int = 0
    maximum: int = 0


class ModelInfo(BaseModel):
    """A description of a loaded model. `head` names its drafter."""

    model_config = ConfigDict(frozen=True)

    id: str
    family: str
    backend: Backend
    quantization: str
    head: str | None
    # Changes whenever the target's or drafter's weights, or the quantization of either, change.
    fingerprint: str
    depths: DepthRange
    context_length: int
    vocab_size: int
    weight_bytes: int
    task: Task = "generate"
    path: ModelPath | None = None
    drafter_kind: str | None = None  # such as "DFlash" or "draft model"
    drafts_in_blocks: bool = False  # One pass of the drafter makes all the drafts of a round.
    why_no_vision: str | None = "it has no vision tower"  # None if it takes images
