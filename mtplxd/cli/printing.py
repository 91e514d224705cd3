"""A reply as it is written, and notes beside it, on a terminal."""

import re
import sys

from mtplxd.errors import printable

# A model can be talked into writing escape codes, which a terminal would obey.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ReplyPrinter:
    """Thinking goes to standard error, and the answer to standard output.

    `exact` keeps the answer's control characters, for a file or a pipe.
    """

    def __init__(self, *, exact: bool = False) -> None:
        self._exact = exact
        self._thinking = False

    def reasoning(self, text: str) -> None:
        if text:
            self._thinking = True
            print(without_controls(text), end="", file=sys.stderr, flush=True)

    def content(self, text: str) -> None:
        if text:
            self.end_reasoning()
            print(text if self._exact else without_controls(text), end="", flush=True)

    def end_reasoning(self) -> None:
        if self._thinking:
            self._thinking = False
            print("\n", file=sys.stderr, flush=True)


def without_controls(text: str) -> str:
    return _CONTROLS.sub("", text)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)
