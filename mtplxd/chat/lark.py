"""A builder of grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

NEWLINE = r'"\n"'
# Every gap is bounded: given the choice, a small model writes whitespace for ever.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_INDENTED = {"whitespace_pattern": r"( |\n[ \t]{0,24})"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def any_of(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def _without(*markers: str) -> str:
    patterns = (re.sub(r"[^\w<>]", lambda c: rf"\x{{{ord(c[0]):x}}}", each) for each in markers)
    return f"(/(?s:.*)/ & ~/(?s:.*)({'|'.join(patterns)})(?s:.*)/)"


class Lark:
    """The rules of one grammar. Each method adds a rule and returns its name."""

    def __init__(self) -> None:
        self._rules: dict[str, str] = {}

    def rule(self, body: str = "", *, name: str | None = None) -> str:
        """Add a rule. One that refers to itself is added empty, then again under its name."""
        name = name or f"rule{len(self._rules)}"
        self._rules[name] = body
        return name

    def json(self, schema: Mapping[str, Any], *, indented: bool = False) -> str:
        spacing = _INDENTED if indented else _COMPACT
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': spacing})}")

    def text_through(self, closer: str, *barred: str) -> str:
        """Any text, then `closer`. The text cannot hold the closer, with or without its newline."""
        body = f"{_without(closer.strip(), *barred)} {literal(closer)}"
        return self.rule(body, name=f"TEXT_{closer.encode().hex().upper()}")

    def text_without(self, *markers: str) -> str:
        return self.rule(_without(*markers), name="FREE_TEXT")

    def source(self, start: str) -> str:
        return "\n".join(
            f"{name}: {body}" for name, body in {"start": start, **self._rules}.items()
        )
