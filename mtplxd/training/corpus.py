"""Training text, as rows of equal length."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LOOP_TOKENS = 16
_MAX_VOCABULARY = 12288


@dataclass(frozen=True)
class Corpus:
    """Rows of tokens, with which of them to learn from, and the target's hidden states."""

    tokens: NDArray[np.int32]  # [rows, length]
    counted: NDArray[Any]  # bool [rows, length]: the tokens that a head must learn to guess
    held_out: NDArray[Any]  # bool [rows]
    states: NDArray[np.float16]  # [rows, length, H], or [rows, length, 0] when not kept

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: NDArray[Any] | slice) -> "Corpus":
        return Corpus(**{name: array[rows] for name, array in vars(self).items()})

    @staticmethod
    def join(parts: Sequence["Corpus"]) -> "Corpus":
        names = vars(parts[0])
        return Corpus(**{name: np.concatenate([vars(p)[name] for p in parts]) for name in names})

    def without_loops(self) -> "Corpus":
        """Leave out repeating text. It is easy to draft, so it would flatter the report."""
        looping = _looping(self.tokens) & self.counted
        kept = Corpus(self.tokens, self.counted & ~looping, self.held_out, self.states)
        return kept[3 * looping.sum(axis=1) < self.counted.sum(axis=1)]

    def vocabulary(self, size: int) -> NDArray[np.int32]:
        """The sorted ids of the frequent tokens. Each further one makes drafts slower."""
        counts = np.bincount(self.tokens[self.counted], minlength=size)
        order = np.argsort(-counts, kind="stable")
        needed = int(np.searchsorted(counts[order].cumsum(), 0.995 * counts.sum())) + 1
        return np.sort(order[: min(-(-needed // 256) * 256, _MAX_VOCABULARY)]).astype(np.int32)


def _looping(tokens: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Where a run of tokens ends for at least the third time in its row. Twice is a quotation."""
    runs = np.zeros(tokens.shape, np.uint64)
    for back in range(_LOOP_TOKENS):
        runs *= np.uint64(1_000_003)
        runs[:, back:] += tokens[:, : tokens.shape[1] - back].astype(np.uint64) + np.uint64(1)
    order = np.argsort(runs, axis=1, kind="stable")
    ranked = np.take_along_axis(runs, order, axis=1)
    looping = np.zeros(tokens.shape, np.bool_)
    np.put_along_axis(looping, order[:, 2:], ranked[:, 2:] == ranked[:, :-2], axis=1)
    return looping
