"""A reply printed as it arrives, as plain text."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# A model can be talked into writing escape codes, which a terminal would obey.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ReplyPrinter:
    """Prints a reply's thinking to standard error, and its answer to standard output.

    `exact` keeps the answer's control characters, for a file or a pipe.
    """

    def __init__(self, *, exact: bool = False) -> None:
        self._exact = exact
        self._thinking = self._answered = False

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Ends the reply's last line, also if the reply is stopped."""
        try:
            yield
        finally:
            self.end_reasoning()
            if self._answered:
                print(flush=True)

    def reasoning(self, text: str) -> None:
        if text:
            self._thinking = True
            print(without_controls(text), end="", file=sys.stderr, flush=True)

    def content(self, text: str) -> None:
        if text:
            self.end_reasoning()
            self._answered = True
            print(text if self._exact else without_controls(text), end="", flush=True)

    def end_reasoning(self) -> None:
        if self._thinking:
            self._thinking = False
            print("\n", file=sys.stderr, flush=True)


def without_controls(text: str) -> str:
    return _CONTROLS.sub("", text)
