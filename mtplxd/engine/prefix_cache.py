"""The states of texts read before, so that a prompt is read only from where it is new."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# A lookup compares the prompt with every entry. A turn can leave five, and 64 requests can run.
_MOST_ENTRIES = 384
# The next turn of a conversation branches off at one of the last few messages.
_RECENT_BOUNDARIES = 3
_LEAST_BRANCH, _FIRST_DOUBLING = 16, 256  # tokens

Tokens = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Entry:
    state: int  # its number with the runner
    tokens: Tokens
    nbytes: int


class Hit(NamedTuple):
    entry: Entry | None
    length: int  # how much of it serves the prompt
    shared: int  # the most tokens that any entry shares with the prompt


def shared_length(one: Tokens, other: Tokens) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if differences.size else length


class PrefixCache:
    """Keeps entries within a budget, and evicts the least recently used."""

    def __init__(self, free: Callable[[int], None], *, can_cut: bool) -> None:
        self.can_cut = can_cut
        self.budget = self.nbytes = 0
        self._free = free
        self._entries: list[Entry] = []  # the most recently used is last

    @property
    def entries(self) -> Sequence[Entry]:
        return self._entries

    def resize(self, budget: int, spare: Entry | None = None) -> None:
        """`spare` stays for now, whatever the budget."""
        self.budget = max(budget, 0)
        self.make_room(0, spare)

    def make_room(self, nbytes: int, spare: Entry | None = None) -> None:
        for entry in [entry for entry in self._entries if entry is not spare]:
            if self.nbytes + nbytes <= self.budget and len(self._entries) <= _MOST_ENTRIES:
                return
            self.remove(entry)

    def remove(self, entry: Entry) -> None:
        self._entries.remove(entry)
        self.nbytes -= entry.nbytes
        self._free(entry.state)

    def lookup(self, tokens: Tokens, running: Sequence[Entry] = ()) -> Hit:
        """The longest usable state. A prompt's last token is always read anew."""
        best, best_length, most_shared = None, 0, 0
        for entry in (*reversed(self._entries), *running):  # of equals, the most recent serves
            shared = shared_length(entry.tokens, tokens)
            most_shared = max(most_shared, shared)
            if shared == len(entry.tokens) < len(tokens) and entry not in running:
                length = shared
            else:  # A head's last row pairs with the token after it, so that must be shared too.
                length = shared - 1 if self.can_cut else 0
            if length > best_length:
                best, best_length = entry, length
        return Hit(best, best_length, most_shared)

    def touch(self, entry: Entry) -> bool:
        """Count an entry as used. Says whether it is one of ours."""
        if ours := entry in self._entries:
            self._entries.remove(entry)
            self._entries.append(entry)
        return ours

    def store(self, new: Entry) -> None:
        """Take over a state."""
        if not 0 < new.nbytes <= self.budget:
            return self._free(new.state)
        for old in [old for old in self._entries if self._supersedes(new, old)]:
            self.remove(old)
        self._entries.append(new)
        self.nbytes += new.nbytes
        return self.make_room(0)

    def _supersedes(self, new: Entry, old: Entry) -> bool:
        if not self.can_cut and len(new.tokens) != len(old.tokens):
            return False
        return shared_length(old.tokens, new.tokens) == len(old.tokens)


def checkpoint_lengths(prompt_length: int, boundaries: Sequence[int], shared: int) -> set[int]:
    """Where to copy a state that cannot be cut back. Copies are large, so they are few."""
    return {
        *boundaries[:1],  # the system prompt, which other conversations share
        *boundaries[-_RECENT_BOUNDARIES:],
        shared
        * (shared >= _LEAST_BRANCH),  # where an earlier text branched off, a later one may too
        prompt_length - 1,  # for a retry
        *(_FIRST_DOUBLING << doublings for doublings in range(prompt_length.bit_length())),
    }
