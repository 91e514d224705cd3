"""The base class of the tool call formats, and the pieces that their parsers share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from mtplxd.chat.json_schema import Schema
from mtplxd.chat.lark import Lark, any_of, literal
from mtplxd.chat.scanner import Scan, Scanner
from mtplxd.errors import RequestError
from mtplxd.schema.conversation import PastCall

Tools = Mapping[str, Schema]  # each tool's parameters, by its name

NAME_CHARACTER = r"[\w.:/-]"
# Templates print these through Python, so models have learned to write them.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
# What `ast` raises for text that is not the Python that it seemed to be.
NOT_PYTHON = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)


class Calls(Protocol):
    """The receiver of the calls that a format parses."""

    @property
    def full(self) -> bool:
        """Whether the reply may make no more calls."""

    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None:
        """Take more of the JSON text of the last call's arguments."""


# What a grammar cannot hold a string to, unless the string is written as JSON.
STRING_KEYWORDS = frozenset({"pattern", "format", "minLength", "maxLength"})


class CallFormat(ABC):
    """The way that one family of models writes tool calls."""

    openers: tuple[str, ...]  # the markers at which `parse` starts
    closer: str  # the end of a reply that makes calls
    markup = ""  # all of the format's markers, run together
    unenforced: frozenset[str] = frozenset()  # keywords of a schema that its grammar leaves out

    # The text before a call's name, before its arguments, and after them. None: it has no grammar.
    frame: tuple[str, str, str] | None = None
    # The rest are Lark expressions.
    label = ""  # anything more that comes before the arguments, such as an id
    separator: str | None = ""  # between two calls. None: the family makes one call in a reply.
    section = ("", "")  # before the first call, and after the last

    @abstractmethod
    def parse(self, scanner: Scanner, calls: Calls, tools: Tools) -> Scan[bool]:
        """Parse the call at an opener. If no name parses, report nothing and return False."""

    def write(self, calls: Sequence[PastCall]) -> str:
        """Calls as the model writes them. Only formats whose templates may drop calls have this."""
        raise NotImplementedError

    def grammar(self, lark: Lark, tools: Tools, *, single: bool) -> str:
        """A Lark expression for one call of any of the tools, or for one or more."""
        calls = repeated(self._call_grammar(lark, tools, single), self.separator, single=single)
        return f"{self.section[0]} {calls} {self.section[1]}"

    def free_grammar(self, lark: Lark, tools: Tools, barred: Collection[str]) -> str:
        """A Lark expression for any text whose calls each name a tool and follow its schema.

        `barred` names the other tools that the model knows of.
        """
        if not tools:
            # A model that may not open a call would open one with its closing tag.
            closers = [self.closer] if self.closer.endswith(">") else []
            return f"{lark.text_without(*self._triggers(), *closers)}?"
        rests = self._after_triggers(lark, tools, barred)
        calls = (f"{lark.text_through(at, *rests)} {rest}" for at, rest in rests.items() if rest)
        return f"{any_of(calls)}* {lark.text_without(*rests)}?"

    def _triggers(self) -> Sequence[str]:
        """The texts that a reply holds only where it calls a tool."""
        return self.openers

    def _after_triggers(self, lark: Lark, tools: Tools, barred: Collection[str]) -> dict[str, str]:
        """A Lark expression for the rest of a call, by its trigger. Empty for a form to bar."""
        before, named = self.frame[0] if self.frame else "", self._named(lark, tools)
        triggers = (trigger for trigger in self._triggers() if trigger in before)
        return {at: f"{literal(before.partition(at)[2])} {named}" for at in triggers}

    def _call_grammar(self, lark: Lark, tools: Tools, single: bool) -> str:
        named = self._named(lark, tools)
        return lark.rule(f"{literal(self.frame[0] if self.frame else '')} {named}")

    def _named(self, lark: Lark, tools: Tools) -> str:
        """A call from its name on."""
        if self.frame is None:
            raise RequestError(
                'This model\'s tool calls cannot be constrained: use tool_choice "auto" or "none", '
                "without response_format.",
                param="tool_choice",
            )
        _, between, after = self.frame
        named = any_of(
            f"{literal(name + between)} {self.label} {self._arguments_grammar(lark, parameters)}"
            for name, parameters in tools.items()
        )
        return lark.rule(f"{named} {literal(after)}")

    def _arguments_grammar(self, lark: Lark, parameters: Schema) -> str:
        return lark.json(parameters)


def repeated(item: str, separator: str | None, *, single: bool = False) -> str:
    """A Lark expression for one or more items."""
    return item if single or separator is None else f"{item} ({separator} {item})*"


def parse_name(scanner: Scanner, before: str, after: str) -> Scan[str]:
    """The tool's name between two markers. It is empty if other text comes next."""
    if not (yield from scanner.take_spaced(before)):
        return ""
    yield from scanner.run(r"\s")
    name = yield from scanner.run(NAME_CHARACTER)
    return name if name and (yield from scanner.take_spaced(after)) else ""


def add_whole(calls: Calls, found: Sequence[tuple[str, str]]) -> bool:
    """Report calls that could be parsed only once they were complete. Returns whether any were."""
    for name, arguments in found:
        if not calls.full:
            calls.begin_call(name)
            calls.add_arguments(arguments)
    return bool(found)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def escape(text: str) -> str:
    """Text as part of a JSON string."""
    return to_json(text)[1:-1]
