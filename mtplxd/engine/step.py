"""What passes between the scheduler and the runner: plain values, with no clock in them."""

from collections.abc import Sequence
from typing import NamedTuple

from mtplxd.controller import Cutoff
from mtplxd.engine.messages import Token


class Segment(NamedTuple):
    """One sequence's part in a step: a chunk of its prompt, or a round."""

    sequence: int
    # Tokens to read for good. None: the pick of the step in flight, which the host has yet to see.
    token_ids: Sequence[int] | None
    copied: Sequence[int] = ()  # drafts from the context
    depth: int = 0  # drafts to ask of the drafter
    cutoff: Cutoff | None = None  # lets the runner make and verify fewer
    picks: bool = True  # False within a prompt, whose next token is known
    scored: Sequence[int] = ()  # the tokens after its rows, if their log probabilities are wanted


class Step(NamedTuple):
    segments: Sequence[Segment]
    draft_top_p: float = 1.0


class Result(NamedTuple):
    """What a segment gave. The trunk read the first `verified` drafts, and picked after each."""

    picks: Sequence[Token] = ()
    drafts: Sequence[int] = ()
    verified: int = 0
    margins: Sequence[float] = ()
    scores: Sequence[Token] = ()
    error: Exception | None = None  # its own, which the other segments did not suffer

    @property
    def agreed(self) -> int:
        """How many leading drafts the trunk picked too. One that was not verified may count."""
        count = 0
        for draft, pick in zip(self.drafts, self.picks, strict=False):
            if draft != pick.id:
                break
            count += 1
        return count
