"""Log probabilities of the model's own distribution, before penalties and temperature."""

from collections.abc import Sequence
from typing import cast

import mlx.core as mx

from mtplxd.engine.messages import Token
from mtplxd.models.protocols import LoadedModel
from mtplxd.models.sampler import top_indices

_SCORED_ROWS = 24  # at a time, so that memory has no term in the prompt's length × the vocabulary


class LogProbs:
    """The lazy log probabilities of one token in each row, and of the row's `top` likeliest."""

    def __init__(self, model: LoadedModel, logits: mx.array, picks: mx.array, top: int) -> None:
        ids = picks[:, None]
        if top := min(top, logits.shape[-1]):
            best = top_indices(logits, top)
            ids = mx.concatenate([ids, best.astype(mx.int32)], axis=1)
        _, total = model.backend.operations.softmax(logits)
        self.arrays = [ids, mx.take_along_axis(logits, ids, axis=-1) - total]

    def tokens(self) -> list[Token]:
        ids, values = (array.tolist() for array in self.arrays)
        rows = zip(cast(list[list[int]], ids), cast(list[list[float]], values), strict=True)
        return [_token(list(zip(*row, strict=True))) for row in rows]


def score(
    model: LoadedModel, hidden: mx.array, following: Sequence[int], top: int | None
) -> list[Token]:
    """The log probability of the token that follows each of a prompt's rows."""
    scores: list[Token] = []
    for first in range(0, len(following), _SCORED_ROWS):
        ids = mx.array(list(following[first : first + _SCORED_ROWS]), mx.int32)
        logits = model.trunk.logits(hidden[first : first + len(ids)])
        scores += LogProbs(model, logits, ids, top or 0).tokens()
    return scores


def _token(entries: list[tuple[int, float]]) -> Token:
    (picked, logprob), *likeliest = entries
    return Token(picked, logprob, tuple(sorted(likeliest, key=lambda entry: -entry[1])))
