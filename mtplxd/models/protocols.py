"""All that the engine knows of a model. Arrays have no batch axis and are returned lazily.

A pass packs the rows of several sequences end to end. R is its number of rows, H the hidden size
and V the vocabulary size.
"""

from bisect import bisect_right
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mtplxd.schema.model import MAX_ROUND_TOKENS, ModelInfo, ModelPath

if TYPE_CHECKING:
    from mtplxd.models.backend import Backend
    from mtplxd.pooling.processor import PoolingProcessor


class Span(NamedTuple):
    """One sequence's rows in a pass. After reversible rows, the cache must be rolled back."""

    cache: Any
    rows: int
    reversible: bool = False


class ForwardBatch(NamedTuple):
    """The input of one pass: tokens or embeddings, their positions, and whose rows they are.

    A row attends to its cache and to the rows before it in its span, whatever its position.
    """

    spans: Sequence[Span]
    positions: Sequence[int]  # of each row, for the rotary embedding
    tokens: mx.array | None = None  # [R]
    embeddings: mx.array | None = None  # [R, H], in place of the embedding matrix's rows
    eager: bool = False  # The device has nothing else to do, so it should get layers as they come.
    angles: NDArray[np.float64] | None = None  # [R, frequencies], added to the rotary embedding's
    unmasked: Collection[int] = ()  # the spans whose rows see each other, in sliding windows
    fills_only: bool = False  # Only the caches are wanted, so the hidden states may be NaN.

    @classmethod
    def appending(
        cls,
        spans: Sequence[Span],
        tokens: mx.array | None = None,
        embeddings: mx.array | None = None,
    ) -> Self:
        """A batch in which each span's positions go on from the length of its cache."""
        positions: list[int] = []
        for cache, rows, _ in spans:
            positions += range(cache.offset, cache.offset + rows)
        return cls(spans, positions, tokens, embeddings)


class LanguageModel(Protocol):
    """A stack of decoder layers with its embedding and output matrix: a target or a draft model."""

    @property
    def path(self) -> ModelPath: ...

    @property
    def cache_format(self) -> str:
        """A name for the kernels and the layout, which decide a cache's bits as the weights do."""

    def new_cache(self) -> "Cache": ...

    def capture(self, layers: Sequence[int]) -> None:
        """Make `forward` return auxiliary hidden states: the residual stream after these layers.

        Layer -1 is the embedding. Raises ModelError if this model cannot.
        """

    def forward(self, batch: ForwardBatch) -> mx.array:
        """Hidden states [R, H] after the final norm, and H more for each captured layer."""

    def logits(self, hidden: mx.array) -> mx.array:
        """Hidden states, with or without the auxiliary ones, to float32 logits [R, V]."""

    def cache_bytes(self, tokens: int) -> int:
        """The most that a cache takes on its way to this many tokens."""


class Cache(Protocol):
    """What a stack of layers holds of one sequence."""

    @property
    def offset(self) -> int:
        """The number of tokens held."""

    @property
    def nbytes(self) -> int: ...

    @property
    def is_trimmable(self) -> bool:
        """Whether `copy` can return any prefix. Recurrent and sliding-window layers cannot."""

    def reserve(self, tokens: int) -> None:
        """Allocate for this many tokens in all, so that the cache need not grow bit by bit."""

    def rollback(self, rows: int) -> None:
        """Drop the last `rows`, possibly none, of the reversible passes since the last call."""

    def arrays(self) -> list[mx.array]:
        """The arrays to evaluate after a pass whose hidden states go unused."""

    def copy(self, length: int | None = None) -> "Cache":
        """An independent cache of the first `length` tokens, or of all. It may share memory."""

    def shared_blocks(self, *, writing: bool = False) -> dict[int, int]:
        """The part of `nbytes` that copies may hold too, as each block's bytes by its address.

        With `writing`, only the blocks that this cache would keep if it took more tokens.
        """

    def export_rows(self, start: int, stop: int) -> list[mx.array]:
        """The part of these tokens that later ones never change, with the tokens on axis 0."""

    def export_rest(self) -> list[mx.array]:
        """All else, as it stands: recurrent states and windows. Nothing in a trimmable cache."""

    def restore_rows(self, arrays: Sequence[mx.array]) -> None:
        """Append exported rows to a new cache. Raises ValueError for those of another model."""

    def restore_rest(self, arrays: Sequence[mx.array], length: int) -> None:
        """After all the rows, add what `export_rest` gave at this length."""


# Each pass of a drafter yields the logits [N, V] of one draft for each of N sequences, and the log
# odds [N] of their acceptance if it estimates those. It is then sent the indices, among the N, of
# the sequences that want a further draft, and the drafts that were sampled for them.
DraftPasses = Generator[tuple[mx.array, mx.array | None], tuple[list[int], mx.array], None]


class Drafter(Protocol):
    """What guesses the target's next tokens: an MTP head, a block drafter or a draft model."""

    # For a drafter with another vocabulary: from the columns that were sampled from its logits, and
    # their margins, to the drafts and theirs.
    retokenize: Callable[[list[int], list[float]], tuple[list[int], list[float]]] | None = None

    def new_state(self) -> "DrafterState": ...

    def draft(
        self, states: Sequence[Any], last_tokens: Sequence[int], target_caches: Sequence[Any]
    ) -> DraftPasses:
        """Guess what follows each sequence's last token, which the target has yet to compute."""

    def cache_bytes(self, tokens: int) -> int: ...

    def least_bytes(self, tokens: int) -> int:
        """What a state takes that has been released, and never catches up."""
        return self.cache_bytes(tokens)


class DrafterState(Protocol):
    """What a drafter holds of one sequence, in step with the target's cache.

    The defaults suit a drafter that reads the target's hidden states, and so has no backlog.
    """

    can_catch_up: bool = False  # whether the drafter can fill its cache from the tokens alone
    cache: Cache | None  # the drafter's own
    has_target_rows: bool = True  # whether its row i depends on the tokens up to i + 1 alone

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes if self.cache else 0

    def shared_blocks(self, *, writing: bool = False) -> dict[int, int]:
        return self.cache.shared_blocks(writing=writing) if self.cache else {}

    @property
    def backlog(self) -> int:
        """The tokens that the drafter must prefill, in passes of its own, before it can draft."""
        return 0

    @property
    def knows_script(self) -> bool:
        """Whether the drafter's vocabulary has words for the end of the text."""
        return True

    def observe(self, token_ids: Sequence[int], hidden: mx.array) -> None:
        """Note tokens that the target has committed, and their hidden states.

        After `draft`, they start with its last token, and any more are its accepted drafts.
        """

    def catch_up(self, tokens: int) -> None:
        """Prefill this much of the backlog."""
        return None

    def release(self) -> None:
        """Free what `catch_up` could bring back."""
        return None

    def arrays(self) -> list[mx.array]:
        """The arrays to evaluate so that no lazy graph grows from pass to pass."""
        return self.cache.arrays() if self.cache else []

    def copy(self, length: int | None = None) -> "DrafterState":
        """An independent state, to go with `Cache.copy(length)`.

        An MTP head's row pairs a hidden state with the token after it. So after a trim, the next
        token observed must be the one that stood at index `length` before.
        """

    def export_rest(self) -> list[mx.array]:
        """Move what can be moved into `cache`, and return whatever else the state holds."""
        return []

    def restore_rest(self, token_ids: Sequence[int], rest: list[mx.array] | None) -> None:
        """Finish a new state whose cache has been refilled, for a target that holds these tokens.

        With no `rest`, the state becomes what `copy` gives after a trim.
        """
        return None


class ImageRows(NamedTuple):
    """Rows of a pass that are an image's."""

    span: int  # its index in the batch
    first: int  # the first row, in the pass
    embeddings: mx.array  # [rows, H]
    places: NDArray[np.int64]  # [rows, 2]: the row and the column of each in its image's grid


class Vision(Protocol):
    """What turns images into rows for a target. Its weights are read when they are first used."""

    @property
    def nbytes(self) -> int:
        """The size of its weights, once they have been read."""

    def rows_bytes(self, rows: int) -> int:
        """The size of an encoded image."""

    def working_bytes(self, rows: int) -> int:
        """The most that encoding a run of so many rows takes."""

    def encode(self, pixels: Any) -> Iterator[mx.array | None]:
        """Yields None after each short piece of the work, and last an image's rows [rows, H]."""

    def splice(self, batch: ForwardBatch, images: Sequence[ImageRows]) -> ForwardBatch:
        """A batch of tokens, with these rows in the place of some."""

    def unload(self) -> None: ...


class SamplingRow(NamedTuple):
    """How to sample from one row of logits."""

    key: int  # of the Gumbel noise
    temperature: float
    top_k: int
    top_p: float
    min_p: float


@dataclass(frozen=True)
class Footprint:
    """A bound on the bytes that prefilling a chunk takes, apart from weights and caches."""

    fixed: int = 0
    per_row: int = 0
    per_score: int = 0  # for each row and token of context
    per_few_score: int = 0  # the same in a pass of few rows, which is fused less often
    per_token: int = 0  # of a context that more than a few rows expand or widen

    def bytes_at(self, rows: int, context: int) -> int:
        """For `rows` that follow `context` tokens."""
        few = min(rows, MAX_ROUND_TOKENS) * self.per_few_score
        many = rows * self.per_score + self.per_token if rows > MAX_ROUND_TOKENS else 0
        return self.fixed + rows * self.per_row + (context + rows) * max(few, many)

    def most_rows(self, budget: int, context: int, most: int) -> int:
        """The longest chunk, up to `most`, that fits. It is never cut below a few rows."""
        if self.bytes_at(most, context) <= budget:
            return most
        sizes = range(MAX_ROUND_TOKENS, most, MAX_ROUND_TOKENS)
        fitting = bisect_right(sizes, budget, key=lambda rows: self.bytes_at(rows, context))
        return min(most, max(fitting, 1) * MAX_ROUND_TOKENS)


class WeightsFile(Protocol):
    """A file of weights in memory, which can be released and filled again under a loaded model."""

    def release(self) -> None:
        """The model must not run until the next `fill`."""

    def fill(self) -> None:
        """Raises OSError, RuntimeError or ValueError if the file is gone or damaged."""


@dataclass(frozen=True)
class LoadedModel:
    """A target, its drafter and its tokenizer, ready to run on the thread that loaded them."""

    info: ModelInfo
    backend: "Backend"
    target: LanguageModel
    drafter: Drafter | None
    tokenizer: Any  # mlx-lm's TokenizerWrapper
    eos_tokens: frozenset[int]
    generation_config: Mapping[str, Any]
    footprint: Footprint = field(default_factory=Footprint)
    cache_key: str = ""  # for all that decides its caches' bits, if they are to be stored
    is_outdated: Callable[[], bool] = lambda: False  # Its files have changed. For any thread.
    vision: Vision | None = None
    image_processor: Any = None  # for the chat processor, as the tokenizer is
    mapped_files: Sequence[WeightsFile] = ()  # if they hold nearly all of its weights

    def cache_bytes(self, tokens: int) -> int:
        """The most that the target and the drafter hold for a sequence of this length."""
        drafter = self.drafter.cache_bytes(tokens) if self.drafter else 0
        return self.target.cache_bytes(tokens) + drafter

    def least_bytes(self, tokens: int) -> int:
        """The same for a sequence that goes without its draft model."""
        drafter = self.drafter.least_bytes(tokens) if self.drafter else 0
        return self.target.cache_bytes(tokens) + drafter


MAX_PASS_INPUTS = 16  # In a decoder each has a cache, and even an empty one takes a page.
PoolingInput = NDArray[np.int32]  # [2, tokens]: a text's token ids, and their token types
Pooled = NDArray[np.float32]  # a row for each input: its vector, or its score


class Pooler(Protocol):
    """An embedder or a reranker. An input's row does not depend on the other inputs."""

    rows: int  # that a pass takes, unless it has one input only

    def run(self, inputs: Sequence[PoolingInput]) -> Iterator[Pooled | None]:
        """Yields None after each piece of the work, and at last the result."""

    def working_bytes(self, tokens: int) -> int:
        """The most that a pass holds whose longest input has so many tokens."""


@dataclass(frozen=True)
class LoadedPooler:
    """What stands in for a `LoadedModel` if the model embeds or reranks."""

    info: ModelInfo
    backend: "Backend"
    pooler: Pooler
    tokenizer: Any
    pooling_processor: "PoolingProcessor"
    footprint: Footprint
    is_outdated: Callable[[], bool]
    eos_tokens: frozenset[int] = frozenset()
    generation_config: Mapping[str, Any] = field(default_factory=dict)
    image_processor: None = None

    def cache_bytes(self, tokens: int) -> int:
        return self.pooler.working_bytes(tokens)

    least_bytes = cache_bytes
