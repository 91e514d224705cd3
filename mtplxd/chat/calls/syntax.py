"""What every call syntax provides."""

import json
from collections.abc import Mapping, Sequence
from typing import Protocol

from mtplxd.chat.calls.schemas import Schema
from mtplxd.chat.lark import Lark
from mtplxd.chat.scanner import Scanner, Step
from mtplxd.errors import RequestError

Tools = Mapping[str, Schema]
Written = Sequence[tuple[str, Mapping[str, object]]]  # the names and arguments of calls

NAME_CHARACTER = r"[\w.:/-]"
# Templates print these through Python, so models have learned to write them.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Calls(Protocol):
    @property
    def full(self) -> bool:
        """The reply may make no more calls."""

    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None:
        """More of the JSON text of the last call's arguments."""


class Syntax(Protocol):
    @property
    def openers(self) -> tuple[str, ...]: ...

    @property
    def closer(self) -> str:
        """What a turn that makes calls ends with."""

    @property
    def markup(self) -> str:
        """All of the syntax's markers, run together."""

    def read(self, scanner: Scanner, calls: Calls, tools: Tools) -> Step[bool]:
        """Read the call at an opener. If no name parses, report nothing and return False."""

    def grammar(self, lark: Lark, tools: Tools, *, single: bool) -> str:
        """An expression for one call of any of the tools, or for one or more."""


def one_or_more(call: str, separator: str = "", *, single: bool) -> str:
    """The grammar of the calls in one reply."""
    return call if single else f"{call} ({separator} {call})*"


def add_whole(calls: Calls, found: Sequence[tuple[str, str]]) -> None:
    """Report calls that could be parsed only once they were complete."""
    for name, arguments in found:
        if not calls.full:
            calls.begin_call(name)
            calls.add_arguments(arguments)


def cannot_constrain() -> RequestError:
    return RequestError(
        'This model\'s tool calls cannot be constrained: use tool_choice "auto", '
        "without response_format.",
        param="tool_choice",
    )


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escape(text: str) -> str:
    """Part of a JSON string."""
    return quote(text)[1:-1]
