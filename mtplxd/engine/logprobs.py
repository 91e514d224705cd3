"""Log probabilities of the model's own distribution, before penalties and temperature."""

from typing import cast

import mlx.core as mx

from mtplxd.engine.messages import Token


class LogProbs:
    """The lazy log probabilities of one pass's picks, and of each row's `top` likeliest tokens."""

    def __init__(self, logits: mx.array, picks: mx.array, top: int) -> None:
        ids = picks[:, None]
        if top := min(top, logits.shape[-1]):
            best = mx.argpartition(-logits, top - 1, axis=-1)[:, :top]
            ids = mx.concatenate([ids, best.astype(mx.int32)], axis=1)
        total = mx.logsumexp(logits, axis=-1, keepdims=True)
        self.arrays = [ids, mx.take_along_axis(logits, ids, axis=-1) - total]

    def tokens(self) -> list[Token]:
        ids, values = (array.tolist() for array in self.arrays)
        rows = zip(cast(list[list[int]], ids), cast(list[list[float]], values), strict=True)
        return [_token(list(zip(*row, strict=True))) for row in rows]


def _token(entries: list[tuple[int, float]]) -> Token:
    (picked, logprob), *likeliest = entries
    return Token(picked, logprob, tuple(sorted(likeliest, key=lambda entry: -entry[1])))
