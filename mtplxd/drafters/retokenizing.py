"""A draft model with another vocabulary than the target's.

The draft model reads a translation of the text and drafts pieces of its own. The runner samples
those among the target's logits, and the target's tokenizer turns their bytes into the drafts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from mtplxd.drafters.output import DraftOutput, spread
from mtplxd.drafters.translation import Translation
from mtplxd.models.protocols import (
    Cache,
    Drafter,
    DrafterState,
    DraftPasses,
    ForwardBatch,
    LanguageModel,
    Span,
)
from mtplxd.models.rows import last_rows, take, to_ints
from mtplxd.schema.model import MAX_ROUND_TOKENS

# A small model's attention soon costs more than its weights, and gains little from far back. So
# past the first number of pieces, it starts again from the last ones.
_MOST_PIECES, _KEPT_PIECES = 4096, 2048


class RetokenizingDrafter(Drafter):
    """A draft model with another vocabulary, as a `Drafter`."""

    def __init__(
        self, model: LanguageModel, output: DraftOutput, translation: Translation, target_size: int
    ) -> None:
        self.model, self.translation = model, translation
        self.retokenize = translation.to_tokens
        self.output, self._target_size = output, target_size
        # Pieces that are never drafted all go to one more column, which is cut off.
        self._columns = mx.array([c % (target_size + 1) for c in translation.columns], mx.int32)

    def new_state(self) -> "RetokenizingState":
        return RetokenizingState(self, self.model.new_cache())

    def cache_bytes(self, tokens: int) -> int:
        """A token of another script may be several pieces."""
        return self.model.cache_bytes(min(4 * tokens, _MOST_PIECES + 4 * MAX_ROUND_TOKENS))

    def least_bytes(self, tokens: int) -> int:
        return self.model.cache_bytes(0)

    def draft(
        self,
        states: Sequence["RetokenizingState"],
        last_tokens: Sequence[int],
        target_caches: Sequence[Any],
    ) -> DraftPasses:
        output, inputs = self.output.for_share(max(state.rare_share for state in states)), []
        for state, token in zip(states, last_tokens, strict=True):
            state.speculated = self.translation.to_pieces([token])
            inputs.append([*state.pieces[state.own.offset :], *state.speculated])
        while True:
            spans = [Span(s.own, len(x), True) for s, x in zip(states, inputs, strict=True)]
            pieces = mx.array([piece for each in inputs for piece in each], mx.int32)
            hidden = self.model.forward(ForwardBatch.appending(spans, pieces))
            logits = output(take(hidden, last_rows(map(len, inputs))))
            going, columns = yield (
                spread(logits, self._columns, self._target_size + 1)[:, :-1],
                None,
            )
            states = [states[place] for place in going]
            inputs = [[self.translation.piece_at(column)] for column in to_ints(columns)]
            for state, own in zip(states, inputs, strict=True):
                state.speculated += own


@dataclass
class RetokenizingState(DrafterState):
    """The draft model's cache of the end of a text. It lags until a draft is wanted."""

    drafter: RetokenizingDrafter
    own: Cache
    token_ids: list[int] = field(default_factory=list)  # all that the target has committed
    first: int = 0  # the index of the token with which `pieces` start
    pieces: list[int] = field(default_factory=list)
    speculated: list[int] = field(default_factory=list)  # in the cache, after `pieces`
    rare_share: float = 0.0
    # Its rows are not the target's tokens, so the disk cache leaves them to be prefilled again.
    cache, can_catch_up = None, True

    @property
    def nbytes(self) -> int:
        return self.own.nbytes

    def shared_blocks(self, *, writing: bool = False) -> dict[int, int]:
        return self.own.shared_blocks(writing=writing)

    @property
    def backlog(self) -> int:
        return len(self.pieces) - self.own.offset

    def observe(self, token_ids: Sequence[int], hidden: mx.array | None) -> None:
        new = self.drafter.translation.to_pieces(token_ids)
        if self.speculated:  # The pieces that the text bears out stay in the cache.
            pairs = zip(self.speculated, new, strict=False)
            right = [*(ours == theirs for ours, theirs in pairs), False].index(False)
            self.own.rollback(len(self.speculated) - right)
            self.speculated = []
        self.token_ids += token_ids
        self.pieces += new
        self.rare_share = self.drafter.output.rare_share(self.rare_share, new)
        if len(self.pieces) > _MOST_PIECES:
            self._restart()

    def catch_up(self, tokens: int) -> None:
        self.own.reserve(len(self.pieces))
        pieces = mx.array(self.pieces[self.own.offset :][:tokens], mx.int32)
        self.drafter.model.forward(ForwardBatch.appending([Span(self.own, tokens)], pieces))

    def release(self) -> None:
        self.own = self.drafter.model.new_cache()

    def arrays(self) -> list[mx.array]:
        return self.own.arrays()

    def copy(self, length: int | None = None) -> "RetokenizingState":
        twin, token_ids = self.drafter.new_state(), self.token_ids[:length]
        pieces = self.drafter.translation.to_pieces(token_ids[self.first :])
        if self.first and len(pieces) < _KEPT_PIECES // 2:
            twin.restore_rest(token_ids, None)
            return twin
        twin.rare_share = self.rare_share
        twin.token_ids, twin.first, twin.pieces = token_ids, self.first, pieces
        if self.own.offset <= len(pieces) or self.own.is_trimmable:
            twin.own = self.own.copy(min(self.own.offset, len(pieces)))
        return twin

    def restore_rest(self, token_ids: Sequence[int], rest: list[mx.array] | None) -> None:
        self.token_ids = list(token_ids)
        self._restart()

    def _restart(self) -> None:
        self.release()
        self.first, self.pieces = len(self.token_ids), []
        while self.first and len(self.pieces) < _KEPT_PIECES:
            self.first -= 1
            self.pieces[:0] = self.drafter.translation.to_pieces([self.token_ids[self.first]])
