"""Health, and one snapshot of all that the dashboard shows. Times are seconds since the epoch."""

from typing import Literal

from pydantic import BaseModel, Field

from mtplxd.schema.controls import DraftControl
from mtplxd.schema.model import ModelInfo
from mtplxd.schema.usage import ContextDrafts, Timings, Usage

Status = Literal["loading", "ready", "unloaded", "stuck", "failed", "stopped"]
ModelStatus = Literal["unloaded", "waiting", "loading", "ready", "failed"]
DepthReason = Literal[
    "pays", "too dear", "copy", "probe", "fixed", "drafter behind", "nothing to draft"
]
FinishReason = Literal["stop", "length", "cancelled", "error"]


class Health(BaseModel):
    """The reply of /health."""

    status: Status
    version: str
    model: str | None = None
    backend: str | None = None
    ranks: int = 1  # the processes that hold the model


class DepthAcceptance(BaseModel):
    """The drafter's acceptance at one depth. The shares are null while it is untried."""

    depth: int
    drafted: int = Field(0, description="Drafts made at this position.")
    reached: int = Field(0, description="Those with every earlier draft of the round accepted.")
    accepted: int = 0
    position_acceptance: float | None = Field(None, description="accepted / reached.")
    acceptance: float | None = Field(
        None,
        description="The share of all drafts that a round of this depth gets accepted. "
        "This is the figure to compare with break_even.",
    )


class Acceptance(BaseModel):
    """Acceptance by depth. Entry i of a list is depth i + 1."""

    recent: list[DepthAcceptance] = []
    total: list[DepthAcceptance] = []
    window_rounds: int = Field(0, description="The most rounds that `recent` covers.")


class DepthCost(BaseModel):
    """What the controller expects of one depth."""

    depth: int
    round_seconds: float | None = None
    measured: bool = Field(False, description="False while the cost is inferred, not timed.")
    expected_tokens_per_second: float | None = None
    break_even: float | None = Field(
        None, description="The acceptance at which this depth equals plain decoding."
    )
    acceptance: float | None = Field(None, description="The share of drafts that it expects.")
    pays: bool | None = Field(None, description="Null while there are too few timings to say.")


class Speed(BaseModel):
    """Speeds: of decode over the latest rounds, and of the latest prefill. Null if none yet."""

    decode_tokens_per_second: float | None = None
    plain_tokens_per_second: float | None = None
    plain_is_estimate: bool = True
    speedup: float | None = None
    prefill_tokens_per_second: float | None = None
    time_to_first_token_seconds: float | None = None


class Memory(BaseModel):
    """The memory in use."""

    process_bytes: int = Field(0, description="The daemon's resident memory.")
    mlx_bytes: int = Field(0, description="MLX's arrays: weights and caches.")
    prefix_cache_bytes: int = 0


class Totals(BaseModel):
    """Counts since the daemon started."""

    requests: dict[FinishReason, int] = {}
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    rounds: int = 0
    decode_seconds: float = 0.0
    accepted_draft_tokens: int = 0
    rejected_draft_tokens: int = 0
    context_drafts: ContextDrafts = Field(default_factory=ContextDrafts)


class RunningRequest(BaseModel):
    """A request that is queued, in prefill or decoding."""

    id: str
    phase: Literal["queued", "prefill", "decode"] = "queued"
    prompt_tokens: int
    cached_tokens: int = 0
    prefilled_tokens: int = Field(0, description="Tokens prefilled so far, cached ones included.")
    completion_tokens: int = 0
    priority: int = 0
    depth: int | None = Field(None, description="The drafts that its latest round verified.")
    depth_reason: DepthReason | None = Field(None, description="Why that round had that depth.")


class Batch(BaseModel):
    """The target's latest forward batch. All are 0 while no request runs."""

    requests: int = 0
    rows: int = Field(0, description="One for each decoding request, and those below.")
    draft_rows: int = 0
    prefill_rows: int = 0


class FinishedRequest(BaseModel):
    """A request that has ended."""

    id: str
    time: float
    finish_reason: FinishReason
    usage: Usage
    timings: Timings


class DepthDecision(BaseModel):
    """A depth that the controller chose, and why."""

    time: float
    depth: int
    reason: str


class Refusal(BaseModel):
    """A request that got an error. Nothing here quotes its text."""

    time: float
    route: str
    status: int
    reason: str


class ModelStats(BaseModel):
    """A summary of one model's stats."""

    id: str
    default: bool
    status: ModelStatus = Field(description="`waiting` is for other models to free memory.")
    failure: str | None = Field(None, description="Why its latest load failed.")
    loads: int = 0
    head: str | None = None
    weight_bytes: int = Field(0, description="0 while it is not loaded.")
    prefix_cache_bytes: int = 0
    active_requests: int = 0
    queued_requests: int = 0
    depth: int = 0
    speed: Speed = Field(default_factory=Speed)
    totals: Totals = Field(default_factory=Totals)


class Stats(BaseModel):
    """A snapshot of the daemon. All but `models` and the process's memory is of one model."""

    version: str
    status: Status
    time: float
    uptime_seconds: float
    about: str | None = Field(None, description="That model: the default, unless one was named.")
    models: list[ModelStats] = Field([], description="Every model, the default first.")
    model: ModelInfo | None = Field(None, description="Null until the model has loaded.")
    draft_control: DraftControl | None = None
    policy: Literal["expected_value", "none", "fixed"] = "expected_value"
    depth: int = Field(0, description="The fixed depth, else the one that the policy last chose.")
    draft_top_p: float = 1.0
    active_requests: int = 0
    queued_requests: int = 0
    batch: Batch = Field(default_factory=Batch)
    speed: Speed = Field(default_factory=Speed)
    acceptance: Acceptance = Field(default_factory=Acceptance)
    costs: list[DepthCost] = Field(
        [], description="Entry i is depth i, for the latest size of batch."
    )
    head_probably_mismatched: bool = False
    memory: Memory = Field(default_factory=Memory)
    totals: Totals = Field(default_factory=Totals)
    running_requests: list[RunningRequest] = []
    recent_requests: list[FinishedRequest] = Field([], description="Oldest first.")
    decisions: list[DepthDecision] = Field([], description="Oldest first.")
    refusals: list[Refusal] = Field([], description="For any model, oldest first.")
