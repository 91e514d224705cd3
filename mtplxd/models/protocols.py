"""What the engine needs from a model. Arrays have no batch axis and are returned lazily.

A pass packs the rows of several sequences end to end. R is its number of rows, H the hidden size
and V the vocabulary size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import mlx.core as mx

from mtplxd.models.backend import Backend
from mtplxd.models.footprint import Footprint
from mtplxd.schema.model import ModelInfo


class Cache(Protocol):
    """What a stack of layers remembers of one sequence."""

    @property
    def offset(self) -> int:
        """The number of tokens held."""

    @property
    def nbytes(self) -> int: ...

    @property
    def can_cut(self) -> bool:
        """Whether `copy` can return any prefix. Recurrent and sliding-window layers cannot."""

    def reserve(self, tokens: int) -> None:
        """Make room for this many tokens in all, so that it need not be made bit by bit."""

    def rollback(self, rows: int) -> None:
        """Drop the last `rows`, possibly none, of the reversible passes since the last call."""

    def arrays(self) -> list[mx.array]:
        """The arrays to evaluate after a pass whose hidden states go unused."""

    def copy(self, length: int | None = None, room: int = 0, *, consume: bool = False) -> "Cache":
        """An independent cache of the first `length` tokens, or of all, with `room` reserved.

        With `consume`, this one is never used again, and may be freed as it is copied.
        """

    def export_rows(self, start: int, stop: int) -> list[mx.array]:
        """What it holds of these tokens that later ones never change, with the tokens on axis 0."""

    def export_rest(self) -> list[mx.array]:
        """All else, as it stands: recurrent states and windows. Nothing if it can be cut."""

    def restore_rows(self, arrays: Sequence[mx.array]) -> None:
        """Append exported rows to a new cache. Raises ValueError for those of another model."""

    def restore_rest(self, arrays: Sequence[mx.array], length: int) -> None:
        """After all the rows, add what `export_rest` gave at this length."""


class Span(NamedTuple):
    """One sequence's rows in a pass. After reversible ones, the cache must be rolled back."""

    cache: Any
    rows: int
    reversible: bool = False


class Trunk(Protocol):
    @property
    def cache_format(self) -> str:
        """Names the kernels and the layout, which decide its caches' bits as its weights do."""

    def new_cache(self) -> Cache: ...

    def tap(self, layers: Sequence[int]) -> None:
        """Make `forward` add the residual stream after these layers, where -1 is the embedding.

        Raises ModelError if the trunk cannot.
        """

    def forward(self, tokens: mx.array, spans: Sequence[Span]) -> mx.array:
        """Tokens [R] to hidden states [R, H] after the final norm, and H more for each tap."""

    def logits(self, hidden: mx.array) -> mx.array:
        """Hidden states, with or without their taps, to float32 logits [R, V]."""

    def cache_bytes(self, tokens: int) -> int:
        """The most that a cache takes on its way to this many tokens."""


class DrafterState(Protocol):
    """What a drafter remembers of one sequence. It stays in step with the trunk's cache."""

    @property
    def nbytes(self) -> int: ...

    @property
    def backlog(self) -> int:
        """Tokens that the drafter must still read, in passes of its own, before it can draft."""

    @property
    def can_catch_up(self) -> bool:
        """Whether it can fill its cache by itself, from the tokens alone."""

    @property
    def cache(self) -> Cache | None:
        """Its own, if it has one. Row i may depend on the tokens up to i + 1, and on no others."""

    def observe(self, token_ids: Sequence[int], hidden: mx.array) -> None:
        """Note tokens that the trunk has read for good, and their hidden states.

        After `draft`, they start with its last token, and any more are its accepted drafts.
        """

    def catch_up(self, tokens: int) -> None:
        """Read this much of the backlog."""

    def release(self) -> None:
        """Free what `catch_up` could bring back."""

    def arrays(self) -> list[mx.array]:
        """The arrays to evaluate so that no lazy graph grows from pass to pass."""

    def copy(self, length: int | None = None) -> "DrafterState":
        """An independent state, to go with `Cache.copy(length)`.

        A head's row pairs a hidden state with the token after it. So after a cut, the next
        token observed must be the one that stood at index `length` before.
        """

    def export_rest(self) -> list[mx.array]:
        """Move what can be moved into its cache, and return whatever else it holds."""

    def restore_rest(self, token_ids: Sequence[int], rest: list[mx.array] | None) -> None:
        """Finish a new state whose cache has been refilled, for a trunk that holds these tokens.

        With no `rest`, it becomes what `copy` gives after a cut.
        """


class Choose(Protocol):
    def __call__(
        self, logits: mx.array, confidence: mx.array | None = None, /
    ) -> tuple[list[int], mx.array]:
        """Takes the logits [N, V] of one draft for each of N sequences.

        A drafter that estimates each draft's log odds of being accepted passes those [N] too.
        Gives the places, among the N, of the sequences that want a further draft, and the drafts
        that were chosen for them.
        """


class Drafter(Protocol):
    def new_state(self) -> DrafterState: ...

    def cache_bytes(self, tokens: int) -> int: ...

    def least_bytes(self, tokens: int) -> int:
        """What a state takes that has been released, and never catches up."""

    def draft(
        self,
        states: Sequence[Any],
        last_tokens: Sequence[int],
        caches: Sequence[Any],
        choose: Choose,
    ) -> None:
        """Guess what follows each sequence's last token, which the trunk has yet to read.

        One pass serves all sequences for each draft, until `choose` wants no more. `caches` are
        the trunk's.
        """


@dataclass(frozen=True)
class LoadedModel:
    info: ModelInfo
    backend: Backend
    trunk: Trunk
    drafter: Drafter | None
    tokenizer: Any  # mlx-lm's TokenizerWrapper
    eos_tokens: frozenset[int]
    generation_config: Mapping[str, Any]
    footprint: Footprint = field(default_factory=Footprint)
    cache_key: str = ""  # for all that decides its caches' bits, if they are to be stored

    def cache_bytes(self, tokens: int) -> int:
        """The most that the trunk and the drafter hold for a sequence of this length."""
        drafter = self.drafter.cache_bytes(tokens) if self.drafter else 0
        return self.trunk.cache_bytes(tokens) + drafter

    def least_bytes(self, tokens: int) -> int:
        """The same if a draft model sits this sequence out."""
        drafter = self.drafter.least_bytes(tokens) if self.drafter else 0
        return self.trunk.cache_bytes(tokens) + drafter
