"""The states of texts read before, so that a prompt is read only from where it is new."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mtplxd.engine.state import ModelState

# A lookup compares the prompt with every entry.
_MOST_ENTRIES = 64


@dataclass(frozen=True, eq=False)
class _Entry:
    tokens: NDArray[np.int32]
    state: ModelState
    nbytes: int

    def shared_with(self, tokens: NDArray[np.int32]) -> int:
        length = min(len(self.tokens), len(tokens))
        differences = np.flatnonzero(self.tokens[:length] != tokens[:length])
        return int(differences[0]) if differences.size else length

    def reusable(self, shared: int, prompt_length: int) -> int:
        """How much of the entry serves a prompt. The prompt's last token is always read anew."""
        if shared == len(self.tokens) < prompt_length:
            return shared
        # The head's last row pairs with the token after it, so that one must be shared too.
        return max(shared - 1, 0) if self.state.cache.can_cut else 0


class PrefixCache:
    """Holds states within a budget, and evicts the least recently used."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._entries: list[_Entry] = []  # the most recently used is last
        self.nbytes = 0

    def has_room_for(self, nbytes: int) -> bool:
        return 0 < nbytes <= self._budget

    def resize(self, budget: int) -> None:
        self._budget = max(budget, 0)
        self._evict()

    def lookup(self, prompt: Sequence[int]) -> tuple[ModelState | None, int]:
        """A copy of the longest usable state, and the most tokens that any entry shares."""
        tokens = np.asarray(prompt, np.int32)
        best, best_length, most_shared = None, 0, 0
        for entry in reversed(self._entries):  # of equals, the most recent serves
            shared = entry.shared_with(tokens)
            most_shared = max(most_shared, shared)
            if (length := entry.reusable(shared, len(tokens))) > best_length:
                best, best_length = entry, length
        if best is None:
            return None, most_shared
        self._entries.remove(best)
        self._entries.append(best)
        whole = best_length == len(best.tokens)
        return best.state.copy(None if whole else best_length), most_shared

    def store(self, text: Sequence[int], state: ModelState) -> None:
        """Take over a state that has read the start of `text`."""
        if not self.has_room_for(state.nbytes):
            return
        mx.eval(state.arrays())
        new = _Entry(np.asarray(text[: state.length], np.int32), state, state.nbytes)
        self._entries = [old for old in self._entries if not _supersedes(new, old)] + [new]
        self._evict()

    def _evict(self) -> None:
        nbytes = sum(entry.nbytes for entry in self._entries)
        while nbytes > self._budget or len(self._entries) > _MOST_ENTRIES:
            nbytes -= self._entries.pop(0).nbytes
        self.nbytes = nbytes


def _supersedes(new: _Entry, old: _Entry) -> bool:
    if not new.state.cache.can_cut and len(new.tokens) != len(old.tokens):
        return False
    return old.shared_with(new.tokens) == len(old.tokens)
