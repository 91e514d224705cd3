"""The prefix cache: earlier sequences' caches, so that a prompt is prefilled only where new."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtplxd.engine.kv.cache_pool import Blocks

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
    client: str
    blocks: Blocks = field(default_factory=dict)
    anchor: int = 0  # the length that the next turn of its conversation is sure to start with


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
    """A list of entries that stays within a budget, and evicts the least recently used.

    A block counts once, and not at all while it is `in_use` by a running sequence, which pays.
    """

    def __init__(
        self, free: Callable[[int], None], in_use: Callable[[], Blocks], *, is_trimmable: bool
    ) -> None:
        self.is_trimmable = is_trimmable
        self.budget = self.nbytes = 0
        self._free, self._in_use = free, in_use
        self.entries: list[Entry] = []  # the most recently used is last
        self._sizes: Blocks = {}
        self._holders = Counter[int]()  # of each block

    def resize(self, budget: int) -> None:
        self.budget = max(budget, 0)
        self._evict()

    def remove(self, entry: Entry) -> None:
        self.entries.remove(entry)
        for block in entry.blocks:
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                self.nbytes -= self._sizes.pop(block)
        self._free(entry.cache)

    def remove_outdated(self, client: str, tokens: Tokens, anchor: int) -> None:
        """Drop what a prompt's earlier turns left past their anchors, unless it can grow from it.

        That is at most a reply. It would only make the prompt's sequence copy the shared rows.
        """
        for entry in [e for e in self._of(client) if e.anchor < min(anchor, len(e.tokens))]:
            shared = shared_length(entry.tokens, tokens)
            if entry.anchor <= shared and (shared < len(entry.tokens) or not self.is_trimmable):
                self.remove(entry)

    def lookup(self, client: str, tokens: Tokens, running: Sequence[Entry] = ()) -> Hit:
        """The client's longest usable entry. A prompt's last token is always computed anew."""
        best, best_length, most_shared = None, 0, 0
        for entry in (*reversed(self._of(client)), *running):  # of equals, the most recent serves
            shared = shared_length(entry.tokens, tokens)
            most_shared = max(most_shared, shared)
            if shared == len(entry.tokens) < len(tokens) and entry not in running:
                length = shared
            else:  # An MTP head's last row pairs with the token after it, which must match too.
                length = shared - 1 if self.is_trimmable else 0
            if length > best_length:
                best, best_length = entry, length
        return Hit(best, best_length, most_shared)

    def touch(self, entry: Entry) -> None:
        """Count an entry as used, unless it stands for a running sequence."""
        if entry in self.entries:
            self.entries.remove(entry)
            self.entries.append(entry)

    def store(self, new: Entry) -> None:
        """Take over an entry's cache."""
        in_use = self._in_use()
        nbytes = sum(size for block, size in new.blocks.items() if block not in in_use)
        if not (self.budget and nbytes <= self.budget):
            return self._free(new.cache)
        for old in [old for old in self._of(new.client) if self._supersedes(new, old)]:
            self.remove(old)
        self.entries.append(new)
        self._holders.update(new.blocks.keys())
        self._measure(new.blocks)
        return self._evict()

    def _of(self, client: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.client == client]

    def _evict(self) -> None:
        while self.entries:
            in_use = {block: n for block, n in self._in_use().items() if block in self._holders}
            self._measure(in_use)  # A sequence may have made one grow.
            fits = self.nbytes - sum(in_use.values()) <= self.budget
            if fits and self.budget and len(self.entries) <= _MOST_ENTRIES:
                return
            self.remove(self.entries[0])

    def _measure(self, blocks: Blocks) -> None:
        self.nbytes += sum(size - self._sizes.get(block, 0) for block, size in blocks.items())
        self._sizes |= blocks

    def _supersedes(self, new: Entry, old: Entry) -> bool:
        if not self.is_trimmable and len(new.tokens) != len(old.tokens):
            return False
        return shared_length(old.tokens, new.tokens) == len(old.tokens)


def snapshot_lengths(prompt_length: int, boundaries: Sequence[int], shared: int) -> set[int]:
    """Where to copy a cache that cannot be trimmed. Each has its own state, so they are few."""
    return {
        *boundaries[:1],  # the system prompt, which other conversations share
        *boundaries[-_RECENT_BOUNDARIES:],
        shared if shared >= _LEAST_BRANCH else 0,  # Where one text branched off, another may too.
        prompt_length - 1,  # for a retry
        *(_FIRST_DOUBLING << doublings for doublings in range(prompt_length.bit_length())),
    }
