"""N-gram drafts: the tokens that followed the last time that the text ended this way."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

# The longer key tells repeated lines apart; the shorter one finds a repeat soon after it starts.
_OWN_KEYS, _EARLIER_KEYS = (8, 3), (8, 4)
# Longer matches are no more telling, and finding their length would take time.
_LONGEST_MATCH = 32
REMEMBERED_TOKENS = 65_536
_INDEXED_PROMPT = 1024  # tokens at its end
_END = -1  # of an earlier reply


class Match(NamedTuple):
    """An earlier place where a text ended as the request's does now."""

    text: Sequence[int]  # the request's own, or that of earlier replies
    source: int  # the index in it of the token that is expected next
    length: int  # how many tokens before that equal the end of the request's text
    earlier: bool = False


class _Ngrams:
    """Where each run of tokens last ended in `tokens`, a list that its owner appends to.

    A long prompt is searched as a string instead: to index it would hold up every other reply.
    """

    def __init__(self, tokens: list[int], sizes: Sequence[int]) -> None:
        self.tokens = tokens
        self._sizes = sizes
        self._ends: dict[int, int] = {}  # by the run's hash
        self._indexed = max(len(tokens) - _INDEXED_PROMPT, 0)
        self._start = _spelled(tokens[: self._indexed])

    def update(self) -> None:
        tokens, length, ends = self.tokens, len(self.tokens), self._ends
        for size in self._sizes:
            for end in range(max(self._indexed, size), length):
                ends[hash(tuple(tokens[end - size : end]))] = end
        self._indexed = length

    def sources(self, text: Sequence[int]) -> Iterator[tuple[list[int], int]]:
        for size in self._sizes:
            if (end := self._ends.get(hash(tuple(text[-size:])))) is not None:
                yield self.tokens, end
            elif self._start and (start := self._start.rfind(_spelled(text[-size:]))) >= 0:
                yield self.tokens, start + size


def _spelled(tokens: Sequence[int]) -> str:
    """One character for each token. Those of the surrogates' range are moved past it."""
    codes = np.array(tokens, np.uint32)
    return (codes + np.uint32(0x800) * (codes >= 0xD800)).tobytes().decode("utf-32-le", "replace")


class ReplyIndex:
    """Each client's latest replies, in memory only. When it is full, the older half is dropped."""

    def __init__(self, capacity: int = REMEMBERED_TOKENS) -> None:
        self._half, self._newer_tokens = capacity // 2, 0
        self._newer: dict[str, _Ngrams] = {}
        self._older: dict[str, _Ngrams] = {}

    def add(self, token_ids: Sequence[int], prompt_length: int, client: str = "") -> None:
        """The end of the prompt goes in too, so that a reply can be drafted from its start."""
        start = max(0, prompt_length - _LONGEST_MATCH)
        reply = token_ids[start : start + self._half]
        if not reply or len(token_ids) - prompt_length < min(_EARLIER_KEYS):
            return
        if self._newer_tokens + len(reply) > self._half:
            self._newer, self._older, self._newer_tokens = {}, self._newer, 0
        own = self._newer.setdefault(client, _Ngrams([], _EARLIER_KEYS))
        own.tokens += [*reply, _END]
        own.update()
        self._newer_tokens += len(reply) + 1

    def sources(self, text: Sequence[int], client: str) -> list[tuple[list[int], int]]:
        halves = (half[client] for half in (self._newer, self._older) if client in half)
        return [source for own in halves for source in own.sources(text)]


class NgramDrafter:
    """Finds an earlier occurrence of the end of `tokens`, a list that its owner appends to."""

    def __init__(self, tokens: list[int], client: str = "") -> None:
        self._own, self._client = _Ngrams(tokens, _OWN_KEYS), client
        # The text that was last drafted from, and the source there less the length of our own.
        self._under_way: tuple[Sequence[int], int] | None = None

    def match(self, replies: ReplyIndex | None = None) -> Match | None:
        self._own.update()
        tokens = self._own.tokens
        # A match under way keeps its place, unless another source agrees for longer.
        sources: list[tuple[Sequence[int], int]] = []
        if self._under_way and (replies or self._under_way[0] is tokens):
            sources.append((self._under_way[0], self._under_way[1] + len(tokens)))
        sources += self._own.sources(tokens)
        sources += replies.sources(tokens, self._client) if replies else ()
        if not sources:
            return None
        places = {(id(text), source): (text, source) for text, source in sources}
        matches = (self._measure(*place) for place in places.values())
        # An earlier reply to a like prompt knows more of this one than the prompt does.
        best = max(matches, key=lambda match: (match.length, match.earlier), default=None)
        if best is None or best.length < min(_EARLIER_KEYS if best.earlier else _OWN_KEYS):
            return None
        self._under_way = best.text, best.source - len(tokens)
        return best

    def _measure(self, text: Sequence[int], source: int) -> Match:
        tokens, length = self._own.tokens, 0
        if source < len(text) and text[source] != _END:
            limit = min(source, len(tokens), _LONGEST_MATCH)
            while length < limit and text[source - 1 - length] == tokens[-1 - length]:
                length += 1
        return Match(text, source, length, earlier=text is not tokens)


def continuation(match: Match, count: int) -> list[int]:
    """Up to `count` tokens after a match. One at the end of its own text goes on repeating."""
    text, source = match.text, match.source
    if match.earlier:
        return list(takewhile(lambda token: token != _END, text[source : source + count]))
    return [text[source + index % (len(text) - source)] for index in range(count)]
