"""The prefix cache: earlier sequences' caches, so that a prompt is prefilled only where new."""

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
    """A cache that no sequence is using, and the tokens that it holds."""

    cache: int  # its number in the pool
    tokens: Tokens
    nbytes: int
    client: str


class Hit(NamedTuple):
    """The best entry for a prompt."""

    entry: Entry | None
    length: int  # how many of its tokens serve the prompt
    shared: int  # the most tokens that any entry shares with the prompt


def shared_length(one: Tokens, other: Tokens) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if differences.size else length


class PrefixCache:
    """A list of entries that stays within a budget, and evicts the least recently used."""

    def __init__(self, free: Callable[[int], None], *, is_trimmable: bool) -> None:
        self.is_trimmable = is_trimmable
        self.budget = self.nbytes = 0
        self._free = free
        self._entries: list[Entry] = []  # the most recently used is last

    @property
    def entries(self) -> Sequence[Entry]:
        return self._entries

    def resize(self, budget: int, spare: Entry | None = None) -> None:
        """`spare` stays for now, whatever the budget."""
        self.budget = max(budget, 0)
        self.evict_for(0, spare)

    def evict_for(self, nbytes: int, spare: Entry | None = None) -> None:
        for entry in [entry for entry in self._entries if entry is not spare]:
            if self.nbytes + nbytes <= self.budget and len(self._entries) <= _MOST_ENTRIES:
                return
            self.remove(entry)

    def remove(self, entry: Entry) -> None:
        self._entries.remove(entry)
        self.nbytes -= entry.nbytes
        self._free(entry.cache)

    def lookup(self, client: str, tokens: Tokens, running: Sequence[Entry] = ()) -> Hit:
        """The client's longest usable entry. A prompt's last token is always computed anew."""
        best, best_length, most_shared = None, 0, 0
        for entry in (*reversed(self._entries), *running):  # of equals, the most recent serves
            shared = shared_length(entry.tokens, tokens) if entry.client == client else 0
            most_shared = max(most_shared, shared)
            if shared == len(entry.tokens) < len(tokens) and entry not in running:
                length = shared
            else:  # An MTP head's last row pairs with the token after it, which must match too.
                length = shared - 1 if self.is_trimmable else 0
            if length > best_length:
                best, best_length = entry, length
        return Hit(best, best_length, most_shared)

    def touch(self, entry: Entry) -> bool:
        """Count an entry as used. Returns whether it is in the prefix cache."""
        if ours := entry in self._entries:
            self._entries.remove(entry)
            self._entries.append(entry)
        return ours

    def store(self, new: Entry) -> None:
        """Take over an entry's cache."""
        if not 0 < new.nbytes <= self.budget:
            return self._free(new.cache)
        for old in [old for old in self._entries if self._supersedes(new, old)]:
            self.remove(old)
        self._entries.append(new)
        self.nbytes += new.nbytes
        return self.evict_for(0)

    def _supersedes(self, new: Entry, old: Entry) -> bool:
        if not self.is_trimmable and len(new.tokens) != len(old.tokens):
            return False
        return old.client == new.client and shared_length(old.tokens, new.tokens) == len(old.tokens)


def snapshot_lengths(prompt_length: int, boundaries: Sequence[int], shared: int) -> set[int]:
    """Where to copy a cache that cannot be trimmed. Copies are large, so they are few."""
    return {
        *boundaries[:1],  # the system prompt, which other conversations share
        *boundaries[-_RECENT_BOUNDARIES:],
        shared
        * (shared >= _LEAST_BRANCH),  # where an earlier text branched off, a later one may too
        prompt_length - 1,  # for a retry
        *(_FIRST_DOUBLING << doublings for doublings in range(prompt_length.bit_length())),
    }
