"""What goes into the engine and what comes out: plain, immutable values, and small protocols."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from mtplxd.controller import DepthController
from mtplxd.errors import MtplxError
from mtplxd.schema.usage import Timings, Usage


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


class StopRule(Protocol):
    def hit(self, token: int) -> bool:
        """Take the reply's next token, and say whether the reply ends with it."""


class Grammar(Protocol):
    def masks(self, drafts: Sequence[int]) -> NDArray[np.bool_]:
        """The tokens allowed now and after each draft, as [rows, V]. The state does not move.

        Drafts from the first forbidden one on get no row, so rows is at most len(drafts) + 1.
        """

    def advance(self, token: int) -> None: ...


@dataclass(frozen=True)
class Request:
    id: str
    prompt: Sequence[int]
    max_tokens: int | None = None  # None: the context that remains
    sampling: Sampling = field(default_factory=Sampling)
    draft_block_size: int | None = None  # None: as the settings say
    ignore_eos: bool = False
    top_logprobs: int | None = None  # None: no log probabilities
    stop_rule: StopRule | None = None
    grammar: Grammar | None = None
    # Prompt lengths at which a later request is likely to branch off, such as message ends.
    boundaries: Sequence[int] = ()
    priority: int = 0  # lower goes first
    # Gets the prompt's tokens from the second on, with their log probabilities, chunk by chunk.
    on_prompt: Callable[[Sequence["Token"]], None] | None = None
    # For measurements: run as if the model had no drafter, or learn apart from other requests.
    use_drafter: bool = True
    controller: DepthController | None = None


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Round:
    """One round of one request; a line of `--trace`."""

    source: Literal["head", "context", "none"]
    depth: int
    drafts: tuple[int, ...]
    accepted: int
    seconds: float  # its rows' share of the step's


@dataclass(frozen=True)
class Outcome:
    finish_reason: Literal["stop", "length", "cancelled"]
    usage: Usage
    timings: Timings


class Listener(Protocol):
    """Gets one request's output, on the engine's thread. It must never block."""

    def on_tokens(self, tokens: Sequence[Token], round: Round | None) -> None:
        """New tokens, never an end token. The first comes from prefill, with no round."""

    def on_finish(self, outcome: Outcome) -> None: ...

    def on_error(self, error: MtplxError) -> None: ...
