"""The syntaxes that put each argument between tags. Only the schema tells 7 from "7"."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from mtplxd.chat.calls import schemas
from mtplxd.chat.calls.json_arguments import read_json
from mtplxd.chat.calls.python import python_as_json
from mtplxd.chat.calls.schemas import Schema
from mtplxd.chat.calls.syntax import (
    NAME_CHARACTER,
    PYTHON_WORDS,
    Calls,
    Tools,
    escape,
    one_or_more,
    quote,
)
from mtplxd.chat.lark import NEWLINE, Lark, any_of, literal
from mtplxd.chat.scanner import Emit, Scanner, Step

_STRING, _NOT_STRING = ' string="true">', ' string="false">'


class _Tagged:
    openers: tuple[str, ...]
    closer: str
    key_opener: str
    key_closer: str
    value_opener: str
    value_closer: str
    ends: tuple[str, ...]  # what may follow the last argument
    padding: str  # before and after each value, and no part of it

    def _arguments(self, scanner: Scanner, emit: Emit, parameters: Schema) -> Step[None]:
        unseen = schemas.properties(parameters, parameters)
        separator = "{"
        while (yield from scanner.take_spaced(self.key_opener)):
            pieces: list[str] = []
            closed = yield from scanner.through(pieces.append, self.key_closer)
            key = "".join(pieces).strip()
            if not closed:
                emit(separator + quote(key).removesuffix('"'))
                return
            emit(f"{separator}{quote(key)}: ")
            separator = ", "
            types = schemas.possible_types(unseen.pop(key, ({}, False))[0], parameters)
            types = yield from self._open_value(scanner, types)
            if not (yield from self._value(scanner, emit, types, unseen)):
                return
        yield from scanner.run(r"\s")
        if (yield from scanner.take(*self.ends)) or (scanner.exhausted and not scanner.cut_short):
            emit("{}" if separator == "{" else "}")
        else:
            yield from scanner.until(emit, *self.ends, trim=True)
            yield from scanner.take_spaced(*self.ends)

    def _open_value(self, scanner: Scanner, types: set[str]) -> Step[set[str]]:
        """Move to the start of a value, and return the types that it may have."""
        if self.value_opener:
            yield from scanner.take_spaced(self.value_opener)
        yield from scanner.take(self.padding)
        return types

    def _value(
        self, scanner: Scanner, emit: Emit, types: set[str], keys: Collection[str]
    ) -> Step[bool]:
        """Strings, arrays and objects are passed on as they arrive. False: it was cut short."""
        if scanner.exhausted and scanner.cut_short:
            return False
        if "string" in types and types <= {"string", "null"}:
            nulls = [word + self.padding + self.value_closer for word in ("null", "None")]
            if "null" not in types or not (yield from scanner.peek(*nulls)):
                emit('"')
                closed = yield from self._raw_value(scanner, lambda text: emit(escape(text)), keys)
                if closed:
                    emit('"')
                return closed
        elif types and "string" not in types and (yield from self._opens_json(scanner)):
            yield from read_json(scanner, emit, self.padding + self.value_closer, self.value_closer)
            return (yield from self._raw_value(scanner, emit, keys))
        pieces: list[str] = []
        closed = yield from self._raw_value(scanner, pieces.append, keys)
        text = "".join(pieces)
        value = typed(text, types)
        emit(value if closed else value.removesuffix('"'))
        return closed

    def _opens_json(self, scanner: Scanner) -> Step[bool]:
        """Seed's template prints lists and objects as Python does, so its models write them so."""
        start = scanner.at
        brackets = yield from scanner.run(r"[\[{]")
        is_python = yield from scanner.peek("'")
        scanner.at = start
        return bool(brackets) and not is_python

    def _raw_value(self, scanner: Scanner, emit: Emit, keys: Collection[str]) -> Step[bool]:
        """Nothing is escaped and closing tags get left out, so a tag counts by what follows it."""
        tags = (self.value_closer, self.key_opener, *self.ends)
        markers = [*(self.padding + tag for tag in tags), *tags]
        while marker := (yield from scanner.through(emit, *markers)):
            after, tag = scanner.at, marker.removeprefix(self.padding)
            if tag == self.key_opener:
                ends = bool((yield from scanner.peek(*(key + self.key_closer for key in keys))))
            elif tag == self.value_closer:
                yield from scanner.run(r"\s")
                if (yield from scanner.peek(self.key_opener, *self.ends)) or scanner.exhausted:
                    return True
                ends = False
            else:
                yield from scanner.take_spaced(self.closer)
                yield from scanner.run(r"\s")
                ends = bool((yield from scanner.peek(*self.openers))) or scanner.exhausted
            if scanner.exhausted and scanner.cut_short:
                return False
            scanner.at = after - len(marker) if ends else after
            if ends:
                return True
            emit(marker)
        return not scanner.cut_short

    def _arguments_grammar(self, lark: Lark, parameters: Schema, gap: str) -> str:
        """`gap` is the whitespace that the family writes between tags."""
        forms = []
        for form in schemas.alternatives(parameters, parameters) or [{}]:
            arguments = ['""']
            for key, (schema, required) in schemas.properties(form, parameters).items():
                values = any_of(self._values_grammar(lark, schema, parameters, gap))
                opening = literal(self.key_opener + key + self.key_closer)
                argument = f"{opening} {values} {literal(gap)}"
                arguments.append(argument if required else f"({argument})?")
            forms.append(" ".join(arguments))
        return any_of(forms)

    def _values_grammar(self, lark: Lark, schema: object, root: Schema, gap: str) -> Iterator[str]:
        closer = self.padding + self.value_closer
        for option in schemas.alternatives(schema, root) or [{}]:
            if listed := schemas.constants(option):
                for value in listed:
                    is_text = isinstance(value, str)
                    text = value if is_text else json.dumps(value)
                    yield literal(self._opening(gap, is_text) + text + closer)
            elif "string" in (schemas.types(option) or {"string"}):
                yield f"{literal(self._opening(gap, True))} {lark.text_through(closer)}"
            else:
                value = lark.json(schemas.standalone(option, root))
                yield f"{literal(self._opening(gap, False))} {value} {literal(closer)}"

    def _opening(self, gap: str, is_text: bool) -> str:
        return gap + self.value_opener if self.value_opener else self.padding


class QwenXml(_Tagged):
    """`<tool_call><function=f><parameter=k>v</parameter></function></tool_call>`, on lines."""

    key_opener, key_closer = "<parameter=", ">"
    value_opener, value_closer = "", "</parameter>"

    def __init__(self, tag: str = "tool_call", padding: str = "\n") -> None:
        self.openers = (f"<{tag}>", "<function=")  # Qwen3-Coder often leaves out the first.
        self.closer = f"</{tag}>"
        self.ends = ("</function>", self.closer)
        self.padding = padding
        self.markup = "".join((*self.openers, self.key_opener, self.value_closer, *self.ends))

    def read(self, scanner: Scanner, calls: Calls, tools: Tools) -> Step[bool]:
        wrapped = yield from scanner.take(self.openers[0])
        if not (yield from scanner.take_spaced("<function=")):
            return False
        name = yield from scanner.run(NAME_CHARACTER)
        if not name or not (wrapped or name in tools) or not (yield from scanner.take(">")):
            return False
        calls.begin_call(name)
        yield from self._arguments(scanner, calls.add_arguments, tools.get(name, {}))
        yield from scanner.take_spaced(self.closer)
        return True

    def grammar(self, lark: Lark, tools: Tools, *, single: bool) -> str:
        named = any_of(
            literal(f"{name}>\n") + " " + self._arguments_grammar(lark, parameters, "\n")
            for name, parameters in tools.items()
        )
        before, after = literal("\n".join(self.openers)), literal("\n".join(self.ends))
        call = lark.rule(f"{before} {named} {after}")
        return one_or_more(call, NEWLINE, single=single)


@dataclass(frozen=True)
class Glm(_Tagged):
    """`<tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>`."""

    gap: str  # GLM-4.5 and 4.6 put each tag on a line of its own; 4.7 does not.
    openers = ("<tool_call>",)
    closer = "</tool_call>"
    key_opener, key_closer = "<arg_key>", "</arg_key>"
    value_opener, value_closer = "<arg_value>", "</arg_value>"
    ends = ("</tool_call>",)
    padding = ""
    markup = "<tool_call><arg_key></arg_key><arg_value></arg_value></tool_call>"

    def read(self, scanner: Scanner, calls: Calls, tools: Tools) -> Step[bool]:
        yield from scanner.take(*self.openers)
        yield from scanner.run(r"\s")
        name = yield from scanner.run(NAME_CHARACTER)
        yield from scanner.run(r"\s")
        # Any word between the tags would pass for a call without arguments.
        following = (self.key_opener, self.closer, "{") if name in tools else (self.key_opener,)
        if not name or not (yield from scanner.peek(*following)):
            return False
        calls.begin_call(name)
        yield from self._arguments(scanner, calls.add_arguments, tools.get(name, {}))
        return True

    def grammar(self, lark: Lark, tools: Tools, *, single: bool) -> str:
        named = any_of(
            literal(name + self.gap) + " " + self._arguments_grammar(lark, parameters, self.gap)
            for name, parameters in tools.items()
        )
        call = lark.rule(f'"<tool_call>" {named} "</tool_call>"')
        return one_or_more(call, f"{NEWLINE}?", single=single)


class Invoke(_Tagged):
    """`<invoke name="f"><parameter name="k">v</parameter></invoke>`, all inside one more tag.

    MiniMax writes it so. DeepSeek from V3.2 gives each tag a prefix, and marks strings.
    """

    key_closer, value_opener, padding = '"', "", ""

    def __init__(self, tag: str, prefix: str = "") -> None:
        self._marks_strings = bool(prefix)
        self.openers = (f"<{prefix}{tag}>", f'<{prefix}invoke name="')
        self.closer = f"</{prefix}{tag}>"
        self.key_opener, self.value_closer = f'<{prefix}parameter name="', f"</{prefix}parameter>"
        self.ends = (f"</{prefix}invoke>", self.closer)
        self.markup = "".join((*self.openers, self.key_opener, self.value_closer, *self.ends))

    def read(self, scanner: Scanner, calls: Calls, tools: Tools) -> Step[bool]:
        wrapped = yield from scanner.take(self.openers[0])
        if not (yield from scanner.take_spaced(self.openers[1])):
            return False
        name = yield from scanner.run(NAME_CHARACTER)
        if not name or not (wrapped or name in tools) or not (yield from scanner.take('">')):
            return False
        calls.begin_call(name)
        yield from self._arguments(scanner, calls.add_arguments, tools.get(name, {}))
        yield from scanner.take_spaced(self.closer)
        return True

    def _open_value(self, scanner: Scanner, types: set[str]) -> Step[set[str]]:
        mark = yield from scanner.take(_STRING, _NOT_STRING, ">")
        return (
            {"string"} if mark == _STRING else types - {"string"} if mark == _NOT_STRING else types
        )

    def _opening(self, gap: str, is_text: bool) -> str:
        return ">" if not self._marks_strings else _STRING if is_text else _NOT_STRING

    def grammar(self, lark: Lark, tools: Tools, *, single: bool) -> str:
        named = any_of(
            literal(f'{name}">\n') + " " + self._arguments_grammar(lark, parameters, "\n")
            for name, parameters in tools.items()
        )
        opener, end = literal(self.openers[0] + "\n"), literal(self.ends[0] + "\n")
        call = lark.rule(f"{literal(self.openers[1])} {named} {end}")
        return f"{opener} {one_or_more(call, single=single)} {literal(self.closer)}"


def typed(text: str, types: set[str]) -> str:
    """The text itself if it is JSON that the schema could mean; else the text as a string."""
    written = PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = json.loads(written, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        is_collection = types and "string" not in types and written.startswith(("[", "{"))
        return (is_collection and python_as_json(written)) or quote(text)
    kind = schemas.type_of(value)
    fits = not types or kind in types or (kind == "integer" and "number" in types)
    return written if kind != "string" and (fits or "string" not in types) else quote(text)
