"""Drafts copied from the context: what followed the last time the text ended this way."""

from collections.abc import Sequence
from typing import NamedTuple

# The longer key tells repeated lines apart; the shorter one finds a copy soon after it starts.
_KEY_LENGTHS = (8, 3)
# Longer matches are no more telling, and finding their length would take time.
_LONGEST_MATCH = 32


class Match(NamedTuple):
    source: int  # the index of the token that is expected next
    length: int  # how many tokens before it equal the end of the text


class ContextIndex:
    """Finds an earlier occurrence of the end of `tokens`, a list that its owner appends to.

    Indexing a token and finding a match both take constant time.
    """

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens
        self._follows: dict[int, int] = {}  # an n-gram's hash, and where it last ended
        self._indexed = 0
        self._distance = 0  # from the last match to the end of the text

    def match(self) -> Match | None:
        tokens, end = self._tokens, len(self._tokens)
        self._index(end)
        # A copy under way keeps its place, unless another source agrees for longer.
        sources = [end - self._distance] if self._distance else []
        for size in _KEY_LENGTHS:
            source = self._follows.get(hash(tuple(tokens[-size:])))
            if source is not None and source not in sources:
                sources.append(source)
        best = max(map(self._measure, sources), key=lambda match: match.length, default=None)
        if best is None or best.length < min(_KEY_LENGTHS):
            return None
        self._distance = end - best.source
        return best

    def continuation(self, match: Match, count: int) -> list[int]:
        """The tokens after a match. One that reaches the end of the text goes on repeating."""
        period = len(self._tokens) - match.source
        return [self._tokens[match.source + index % period] for index in range(count)]

    def _index(self, length: int) -> None:
        """Index the n-grams that end before `length`."""
        tokens = self._tokens
        for size in _KEY_LENGTHS:
            ends = range(max(self._indexed, size), length)
            self._follows.update((hash(tuple(tokens[end - size : end])), end) for end in ends)
        self._indexed = length

    def _measure(self, source: int) -> Match:
        tokens, length, limit = self._tokens, 0, min(source, _LONGEST_MATCH)
        while length < limit and tokens[source - 1 - length] == tokens[-1 - length]:
            length += 1
        return Match(source, length)
