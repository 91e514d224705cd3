"""The event stream. No event holds prompt or reply text."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from mtplxd.schema.stats import DepthDecision, FinishedRequest, Stats

RoundSource = Literal["head", "context", "none"]


class StatsEvent(BaseModel):
    """The first event of a stream, and then one at least every second."""

    type: Literal["stats"] = "stats"
    time: float
    stats: Stats


class RoundRecord(BaseModel):
    """One round of one request."""

    request_id: str
    source: RoundSource
    depth: int
    accepted: int
    seconds: float = Field(description="Its rows' share of the step's time.")
    batch: int = Field(1, description="The requests that decoded in that step.")


class RoundsEvent(BaseModel):
    """The rounds since the last such event, in order."""

    type: Literal["rounds"] = "rounds"
    time: float
    rounds: list[RoundRecord]


class RequestStartedEvent(BaseModel):
    """The start of a request's prefill."""

    type: Literal["request_started"] = "request_started"
    time: float
    id: str
    prompt_tokens: int
    cached_tokens: int


class RequestFinishedEvent(FinishedRequest):
    """The end of a request."""

    type: Literal["request_finished"] = "request_finished"


class DecisionEvent(DepthDecision):
    """A change of depth by the controller."""

    type: Literal["decision"] = "decision"


Event = StatsEvent | RoundsEvent | RequestStartedEvent | RequestFinishedEvent | DecisionEvent

EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="type")])
