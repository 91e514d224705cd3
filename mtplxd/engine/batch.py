"""What passes between the scheduler and the runner: plain values, with no arrays and no clock."""

from collections.abc import Sequence
from typing import NamedTuple

from mtplxd.controller.cutoff import Cutoff
from mtplxd.engine.request import Token


class ScheduledRequest(NamedTuple):
    """One sequence's part in a step: a chunk of its prompt, or a round."""

    sequence: int
    position: int  # of the first token
    token_ids: Sequence[int]  # a chunk, or a round's last sampled token; empty if overlapped
    ngram_drafts: Sequence[int] = ()
    depth: int = 0  # the drafts to ask of the drafter
    cutoff: Cutoff | None = None  # lets the runner make and verify fewer
    samples: bool = True  # False inside a prompt, whose next token is known
    scored_ids: Sequence[int] = ()  # the token after each row, for prompt log probabilities


class ScheduledBatch(NamedTuple):
    """The requests of one step."""

    requests: Sequence[ScheduledRequest]
    draft_top_p: float = 1.0
    # The inputs are the tokens sampled by the step in flight, which the host has yet to see.
    overlapped: bool = False


class RunnerOutput(NamedTuple):
    """What a step gave for one scheduled request."""

    sampled: Sequence[Token] = ()  # the target's token after the input and each verified draft
    drafts: Sequence[int] = ()
    num_verified: int = 0  # the leading drafts that went through the target
    num_accepted: int = 0  # the leading drafts that equal `sampled`, which may be one more
    margins: Sequence[float] = ()
    prompt_logprobs: Sequence[Token] = ()
    error: Exception | None = None  # a failure of this request alone
