"""Tokens to text as they arrive: whole characters only, and nothing from a stop string on."""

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
    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str], *, opens_text: bool) -> None:
        self._vocabulary = vocabulary
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drop_space = opens_text and vocabulary.has_opening_space
        self._held = ""
        self.stopped = False
        self.decoded = 0  # characters, held ones included
        self.released = 0

    def push(self, token: int) -> str:
        """Take a token, and return the text that is now certain to be part of the reply."""
        if self.stopped:
            return ""
        data = self._vocabulary.bytes_of(token)
        if self._drop_space:
            data, self._drop_space = data.removeprefix(b" "), False
        new = self._decoder.decode(data)
        self.decoded += len(new)
        text = self._held + new
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        self.stopped = bool(found)
        end = min(found)[1] if found else unfinished_marker(text, self._stops)
        self._held = "" if found else text[end:]
        self.released += end
        return text[:end]

    def flush(self) -> str:
        """The text still held at the end. A character that `max_tokens` cut is left out."""
        text, self._held = self._held, ""
        return text
