"""A cursor over text that is still arriving.

The scanner's methods are generators that yield until enough text has arrived to be sure. A parser
that calls them with `yield from` is written as if it had the whole text, however that is cut up.
"""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

T = TypeVar("T")
Scan = Generator[None, None, T]
Emit = Callable[[str], object]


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


class Scanner:
    """The text so far, and a position in it."""

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.cut_short = False  # A limit or a stop string ended the text, and not the model.
        self.in_call = False

    def peek(self, *literals: str) -> Scan[str | None]:
        """The literal that comes next, if any does. None may be the start of another."""
        while True:
            for literal in literals:
                if self.text.startswith(literal, self.at):
                    return literal
            if not any(
                literal.startswith(self.text[self.at : self.at + len(literal)])
                for literal in literals
            ):
                return None
            if self.ended:
                self._drop_half_marker(self.at)
                return None
            yield

    def take(self, *literals: str) -> Scan[str | None]:
        """Like `peek`, and move past the literal."""
        literal = yield from self.peek(*literals)
        self.at += len(literal or "")
        return literal

    def take_spaced(self, *literals: str) -> Scan[str | None]:
        """Move past whitespace and a literal, or past nothing."""
        start = self.at
        yield from self.run(r"\s")
        literal = yield from self.take(*literals)
        if literal is None:
            if self.exhausted:
                self._drop_half_marker(start)
            self.at = start
        return literal

    def peek_spaced(self, *literals: str) -> Scan[str | None]:
        """The literal that comes after any whitespace, if one does."""
        start = self.at
        literal = yield from self.take_spaced(*literals)
        self.at = start
        return literal

    def skip(self, *literals: str) -> Scan[None]:
        """Move past each of these literals that comes next, in their order."""
        for literal in literals:
            yield from self.take_spaced(literal)

    def run(self, character: str) -> Scan[str]:
        """Take as many characters as match this regular expression."""
        start, pattern = self.at, re.compile(f"{character}*")
        while True:
            if match := pattern.match(self.text, self.at):
                self.at = match.end()
            if self.at < len(self.text) or self.ended:
                return self.text[start : self.at]
            yield

    def until(self, emit: Emit, *markers: str, trim: bool = False) -> Scan[str | None]:
        """Pass text on as it arrives, and stop before a marker. None means the text ended.

        With `trim`, stop before the whitespace that leads up to the marker.
        """
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        while True:
            certain = unfinished_marker(self.text, markers, self.at)
            match = pattern.search(self.text, self.at)
            if match and match.start() > certain and (not self.ended or self._in_cut_call):
                match = None  # The match may lie inside a longer marker.
            if match:
                piece = self.text[self.at : match.start()]
            else:
                self._drop_half_marker(certain)
                piece = self.text[self.at : None if self.ended else certain]
            if trim and (match or not self.ended):
                piece = piece.rstrip()
            self.at += len(piece)
            if piece:
                emit(piece)
            if match or self.ended:
                return match[0] if match else None
            yield

    def through(self, emit: Emit, *markers: str) -> Scan[str | None]:
        """Like `until`, and move past the marker, which is not passed on."""
        marker = yield from self.until(emit, *markers)
        self.at += len(marker or "")
        return marker

    def gather(self, *markers: str) -> Scan[tuple[str, str | None]]:
        """Like `through`, but wait for the whole text, and return it with the marker."""
        pieces: list[str] = []
        marker = yield from self.through(pieces.append, *markers)
        return "".join(pieces), marker

    @property
    def exhausted(self) -> bool:
        return self.ended and self.at == len(self.text)

    @property
    def _in_cut_call(self) -> bool:
        return self.in_call and self.cut_short

    def _drop_half_marker(self, start: int) -> None:
        """In a call that was cut short, the start of a tag is not part of the arguments."""
        if self._in_cut_call:
            self.text = self.text[:start]
