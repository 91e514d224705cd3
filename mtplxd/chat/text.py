"""Tokens to text as they arrive: whole characters only. Then text up to a stop string."""

import codecs
from collections.abc import Iterable, Sequence

from mtplxd.chat.vocabulary import Vocabulary


def unfinished_marker(text: str, markers: Iterable[str], after: int = 0) -> int:
    """Where the longest end of `text` that could grow into a marker starts, else `len(text)`."""
    earliest = len(text)
    for marker in markers:
        start = text.find(marker[0], max(after, len(text) - len(marker) + 1), earliest)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, earliest)
        if start >= 0:
            earliest = start
    return earliest


class TextStream:
    """A character that `max_tokens` cuts is never given out."""

    def __init__(self, vocabulary: Vocabulary, *, opens_text: bool) -> None:
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drop_space = opens_text and vocabulary.has_opening_space
        self.decoded = 0  # characters

    def push(self, token: int) -> str:
        data = self._vocabulary.bytes_of(token)
        if self._drop_space:
            data, self._drop_space = data.removeprefix(b" "), False
        text = self._decoder.decode(data)
        self.decoded += len(text)
        return text


class Stops:
    """Passes text on up to the first stop string, or with `keep`, through it."""

    def __init__(self, strings: Sequence[str], *, keep: bool = False) -> None:
        self._strings = strings
        self._keep = keep
        self._held = ""
        self.found: str | None = None
        self.withheld = 0  # characters, for now or for good

    def push(self, new: str) -> str:
        """Take text, and return what is now certain to be part of the reply."""
        self.withheld += len(new)
        if self.found:
            return ""
        text = self._held + new
        hits = [(at + len(stop), at) for stop in self._strings if (at := text.find(stop)) >= 0]
        if hits:
            after, start = min(hits)
            self.found, end = text[start:after], after if self._keep else start
        else:
            end = unfinished_marker(text, self._strings)
        self._held = "" if hits else text[end:]
        self.withheld -= end
        return text[:end]

    def flush(self) -> str:
        text, self._held = self._held, ""
        self.withheld -= len(text)
        return text
