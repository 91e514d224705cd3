"""Log probabilities of the model's own distribution, before penalties and temperature."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mtplxd.engine.request import Token
from mtplxd.models.protocols import LoadedModel

_SCORED_ROWS = 24  # at a time, so that memory has no term in the prompt's length × the vocabulary


class LogProbs(NamedTuple):
    """For each row, one token and then the likeliest few, still on the device."""

    ids: mx.array
    values: mx.array

    def tokens(self) -> list[Token]:
        rows: Any = zip(self.ids.tolist(), self.values.tolist(), strict=True)  # type: ignore[arg-type]
        entries = (zip(*row, strict=True) for row in rows)
        return [
            Token(token, logprob, tuple(sorted(likeliest, key=lambda entry: -entry[1])))
            for (token, logprob), *likeliest in entries
        ]


def token_logprobs(model: LoadedModel, logits: mx.array, tokens: mx.array, top: int) -> LogProbs:
    """The log probabilities of one token in each row, and of the row's `top` likeliest."""
    operations, ids = model.backend.operations, tokens[:, None]
    if top := min(top, logits.shape[-1]):
        ids = mx.concatenate([ids, operations.top_indices(logits, top).astype(mx.int32)], axis=1)
    _, total = operations.softmax(logits)
    return LogProbs(ids, mx.take_along_axis(logits, ids, axis=-1) - total)


def prompt_logprobs(
    model: LoadedModel, hidden: mx.array, following: Sequence[int], top: int | None
) -> list[Token]:
    """The log probability of the token that follows each of a prompt's rows."""
    tokens: list[Token] = []
    for first in range(0, len(following), _SCORED_ROWS):
        ids = mx.array(list(following[first : first + _SCORED_ROWS]), mx.int32)
        logits = model.target.logits(hidden[first : first + len(ids)])
        tokens += token_logprobs(model, logits, ids, top or 0).tokens()
    return tokens
