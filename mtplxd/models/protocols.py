"""What the engine needs from a model. Arrays have no batch axis and are returned lazily.

S is the number of rows in a pass, H the hidden size and V the vocabulary size.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx

from mtplxd.schema.model import ModelInfo

# Picks draft `index` (from 0), as int32 [1], from the head's float32 logits [1, V].
Pick = Callable[[int, mx.array], mx.array]


class TrunkCache(Protocol):
    """What the trunk remembers of one sequence."""

    @property
    def offset(self) -> int:
        """The number of tokens held."""

    @property
    def nbytes(self) -> int: ...

    @property
    def can_cut(self) -> bool:
        """Whether `copy` can return any prefix. Recurrent and sliding-window layers cannot."""

    def rollback(self, rows: int) -> None:
        """Drop the last `rows` rows, possibly none, of the reversible pass just made."""

    def arrays(self) -> list[mx.array]:
        """The arrays to evaluate after a pass whose hidden states go unused."""

    def copy(self, length: int | None = None) -> "TrunkCache":
        """An independent cache of the first `length` tokens, or of all of them."""


class Trunk(Protocol):
    def new_cache(self) -> TrunkCache: ...

    def forward(self, tokens: mx.array, cache: TrunkCache, *, reversible: bool = False) -> mx.array:
        """Tokens [S] to hidden states [S, H], after the final norm."""

    def logits(self, hidden: mx.array) -> mx.array:
        """Hidden states [S, H] to float32 logits [S, V]."""

    def cache_bytes(self, tokens: int) -> int:
        """The size of a cache that holds this many tokens."""


class HeadState(Protocol):
    """What a head remembers of one sequence. It stays in step with the trunk's cache."""

    @property
    def nbytes(self) -> int: ...

    def observe(self, tokens: mx.array, hidden: mx.array) -> None:
        """Note tokens [S] that the trunk has read for good, and their hidden states [S, H].

        This only queues them. A long queue goes into the head's keys and values in one call.
        """

    def draft(self, last_token: mx.array, depth: int, pick: Pick, cache: TrunkCache) -> mx.array:
        """Guess the `depth` tokens after `last_token` [1], which the trunk has yet to read.

        No host sync, and no trace of the guesses is left in the state.
        """

    def arrays(self) -> list[mx.array]:
        """The arrays to evaluate so that no lazy graph grows from pass to pass."""

    def copy(self, length: int | None = None) -> "HeadState":
        """An independent state, to go with `TrunkCache.copy(length)`.

        A head's row pairs a hidden state with the token after it. So after a cut, the next
        token observed must be the one that stood at index `length` before.
        """


class Head(Protocol):
    def new_state(self) -> HeadState: ...


@dataclass(frozen=True)
class LoadedModel:
    info: ModelInfo
    trunk: Trunk
    head: Head | None
    tokenizer: Any  # mlx-lm's TokenizerWrapper
    eos_tokens: frozenset[int]
    generation_config: Mapping[str, Any]
