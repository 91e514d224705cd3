"""What goes into the engine and what comes out: plain values and small protocols."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from mtplxd.errors import MtplxError, RequestError
from mtplxd.schema.usage import Timings, Usage


@dataclass(frozen=True)
class SamplingParams:
    """How a request's tokens are sampled. The defaults are greedy."""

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
    """What ends a reply besides its end tokens, such as stop strings."""

    def hit(self, token: int) -> bool:
        """Take the reply's next token, and say whether the reply ends with it."""


class Grammar(Protocol):
    """A constraint on a reply's tokens, such as a JSON schema."""

    @property
    def binds(self) -> bool:
        """Whether it may forbid a token of the next round. If not, it is asked for no masks."""

    def masks(self, drafts: Sequence[int]) -> NDArray[np.bool_]:
        """The tokens allowed now and after each draft, as [rows, V]. The state does not move.

        Drafts from the first forbidden one on get no row, so rows is at most len(drafts) + 1.
        """

    def advance(self, token: int) -> None: ...


@dataclass(frozen=True, eq=False)
class PromptImage:
    """The rows of a prompt that are one image's."""

    key: bytes  # the same only for the same rows
    runs: Sequence[range]  # in rising order, with text between them
    pixels: Callable[[], Any]  # decodes it for `Vision.encode`, on another thread
    is_splittable: bool = True  # If not, each run is prefilled in one pass, as a span of its own.
    columns: int = 0  # of the grid that its positions follow, if they do

    @property
    def start(self) -> int:
        return self.runs[0].start

    @property
    def stop(self) -> int:
        return self.runs[-1].stop


@dataclass(frozen=True)
class Request:
    """A prompt as tokens, and how to continue it."""

    id: str
    prompt: Sequence[int]
    max_tokens: int | None = None  # None: the context that remains
    sampling: SamplingParams = field(default_factory=SamplingParams)
    draft_block_size: int | None = None  # None: as the settings say
    ignore_eos: bool = False
    top_logprobs: int | None = None  # None: no log probabilities
    stop_rule: StopRule | None = None
    grammar: Grammar | None = None
    # Prompt lengths at which a later request is likely to branch off, such as message ends.
    boundaries: Sequence[int] = ()
    priority: int = 0  # lower goes first
    client: str = ""  # Only requests of one client share caches and earlier replies.
    # Gets the prompt's tokens from the second on, with their log probabilities, chunk by chunk.
    on_prompt: Callable[[Sequence["Token"]], None] | None = None
    images: Sequence[PromptImage] = ()  # in the prompt's order
    inputs: Sequence[NDArray[np.int32]] = ()  # for a pooling model, in place of a reply

    @classmethod
    def for_pooling(cls, id: str, inputs: Sequence[NDArray[np.int32]]) -> Self:
        """The longest input stands as the prompt, since memory is reserved for that."""
        return cls(id, max(inputs, key=np.size)[0].tolist(), max_tokens=0, inputs=inputs)

    @property
    def num_prompt_tokens(self) -> int:
        return sum(each.shape[1] for each in self.inputs) or len(self.prompt)

    @property
    def is_masked(self) -> bool:
        return self.grammar is not None and self.grammar.binds


@dataclass(frozen=True, slots=True)
class Token:
    """One token of a reply or a prompt, with log probabilities if they were asked for."""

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
    """How a request ended, and what it counted."""

    finish_reason: Literal["stop", "length", "cancelled"]
    usage: Usage
    timings: Timings
    pooled: NDArray[np.float32] | None = None  # a row for each of the request's `inputs`


class Listener(Protocol):
    """The receiver of one request's output. It runs on the engine's thread, and must not block."""

    def on_tokens(self, tokens: Sequence[Token], round: Round | None) -> None:
        """New tokens, never an end token. The first comes from prefill, with no round."""

    def on_finish(self, outcome: Outcome) -> None: ...

    def on_error(self, error: MtplxError) -> None: ...


class RequestHandle:
    """A submitted request. Any thread may cancel it."""

    def __init__(self, request: Request, listener: Listener, tokens_in_memory: int) -> None:
        """Raises RequestError if the prompt cannot fit in memory."""
        left = tokens_in_memory - len(request.prompt)
        if left < (0 if request.inputs else 1):
            raise RequestError(
                f"the prompt has {len(request.prompt)} tokens, and this machine has the memory for "
                f"{tokens_in_memory} with this model; shorten the prompt or use a smaller model",
                code="context_length_exceeded",
            )
        self.request = request
        self.listener = listener
        self.max_tokens = left if request.max_tokens is None else min(request.max_tokens, left)
        self.submitted = self.arrived = perf_counter()
        self.cancelled = False

    def cancel(self) -> None:
        """Stop within one step. Harmless once the request has ended."""
        self.cancelled = True


OnTokens = Callable[[Sequence[Token], Round | None], None]


class Completion(NamedTuple):
    """A whole reply."""

    tokens: list[int]
    rounds: list[Round]
    outcome: Outcome


class BlockingCollector(Future[Completion]):
    """A `Listener` whose result is the whole reply. A shutdown may report an end of its own."""

    def __init__(self, on_tokens: OnTokens | None = None) -> None:
        super().__init__()
        self._forward = on_tokens
        self._tokens: list[int] = []
        self._rounds: list[Round] = []

    def on_tokens(self, tokens: Sequence[Token], round: Round | None) -> None:
        self._tokens += [token.id for token in tokens]
        if round:
            self._rounds.append(round)
        if self._forward and not self.done():
            try:
                self._forward(tokens, round)
            except Exception as error:  # the caller's own, so it is raised on the caller's thread
                self.on_error(error)

    def on_finish(self, outcome: Outcome) -> None:
        with suppress(InvalidStateError):
            self.set_result(Completion(self._tokens, self._rounds, outcome))

    def on_error(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.set_exception(error)
