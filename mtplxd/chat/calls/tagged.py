"""The syntaxes that put each argument between tags. Only the schema tells 7 from "7"."""

import json
from dataclasses import dataclass
from typing import ClassVar

from mtplxd.chat.calls import schemas
from mtplxd.chat.calls.json_arguments import read_json
from mtplxd.chat.calls.schemas import Schema
from mtplxd.chat.calls.syntax import NAME_CHARACTER, PYTHON_WORDS, Calls, Tools, escape, quote
from mtplxd.chat.lark import Lark, any_of, literal
from mtplxd.chat.scanner import Emit, Scanner, Step


class _Tagged:
    closer: ClassVar[str] = "</tool_call>"
    key_opener: ClassVar[str]
    key_closer: ClassVar[str]
    value_opener: ClassVar[str]
    value_closer: ClassVar[str]
    ends: ClassVar[tuple[str, ...]]  # what may follow the last argument
    padding: ClassVar[str]  # before and after each value, and no part of it

    def _arguments(self, scanner: Scanner, emit: Emit, parameters: Schema) -> Step[None]:
        known = schemas.properties(parameters, parameters)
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
            if self.value_opener:
                yield from scanner.take_spaced(self.value_opener)
            options = schemas.alternatives(known.get(key, ({}, False))[0], parameters)
            types = {name for option in options for name in schemas.types(option)}
            if not (yield from self._value(scanner, emit, types)):
                return
        yield from scanner.run(r"\s")
        if (yield from scanner.take(*self.ends)) or (scanner.exhausted and not scanner.cut_short):
            emit("{}" if separator == "{" else "}")
        else:
            yield from scanner.until(emit, *self.ends, trim=True)
            yield from scanner.take_spaced(*self.ends)

    def _value(self, scanner: Scanner, emit: Emit, types: set[str]) -> Step[bool]:
        """Strings, arrays and objects are passed on as they arrive. False: it was never closed."""
        yield from scanner.take(self.padding)
        if scanner.exhausted:
            return False
        if "string" in types and types <= {"string", "null"}:
            nulls = [word + self.padding + self.value_closer for word in ("null", "None")]
            if "null" not in types or not (yield from scanner.peek(*nulls)):
                emit('"')
                closed = yield from self._raw_value(scanner, lambda text: emit(escape(text)))
                if closed:
                    emit('"')
                return closed
        elif types and "string" not in types and (yield from scanner.peek("{", "[")):
            yield from read_json(scanner, emit, self.padding + self.value_closer, self.value_closer)
            return (yield from self._raw_value(scanner, emit))
        pieces: list[str] = []
        closed = yield from self._raw_value(scanner, pieces.append)
        text = "".join(pieces)
        value = _typed(text, types)
        emit(value if closed else value.removesuffix('"'))
        return closed

    def _raw_value(self, scanner: Scanner, emit: Emit) -> Step[bool]:
        """Nothing is escaped, so a closing tag counts only if another tag or the end follows."""
        closers = (self.padding + self.value_closer, self.value_closer)
        while closer := (yield from scanner.through(emit, *closers)):
            space = yield from scanner.run(r"\s")
            if (yield from scanner.peek(self.key_opener, *self.ends)) or scanner.exhausted:
                return True
            scanner.at -= len(space)
            emit(closer)
        return False

    def _arguments_grammar(self, lark: Lark, parameters: Schema, gap: str) -> str:
        """`gap` is the whitespace that the family writes between tags."""
        closer = self.padding + self.value_closer
        arguments = []
        for key, (schema, required) in schemas.properties(parameters, parameters).items():
            values = []
            for option in schemas.alternatives(schema, parameters):
                if listed := schemas.constants(option):
                    texts = (v if isinstance(v, str) else json.dumps(v) for v in listed)
                    values += [literal(text + closer) for text in texts]
                elif "string" in (schemas.types(option) or {"string"}):
                    values.append(lark.text_through(closer))
                else:
                    value = lark.json(schemas.standalone(option, parameters))
                    values.append(f"{value} {literal(closer)}")
            opening = self.key_opener + key + self.key_closer
            opening += gap + self.value_opener if self.value_opener else self.padding
            argument = f"{literal(opening)} {any_of(values)} {literal(gap) if gap else ''}"
            arguments.append(argument if required else f"({argument})?")
        return " ".join(arguments)


class QwenXml(_Tagged):
    """`<tool_call><function=f><parameter=k>v</parameter></function></tool_call>`, on lines."""

    openers = ("<tool_call>", "<function=")  # Qwen3-Coder often leaves out the first.
    key_opener, key_closer = "<parameter=", ">"
    value_opener, value_closer = "", "</parameter>"
    ends = ("</function>", "</tool_call>")
    padding = "\n"
    markup = "<tool_call><function=<parameter=</parameter></function></tool_call>"

    def read(self, scanner: Scanner, calls: Calls, tools: Tools) -> Step[bool]:
        wrapped = yield from scanner.take("<tool_call>")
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
        call = lark.rule(rf'"<tool_call>\n<function=" {named} "</function>\n</tool_call>"')
        return call if single else rf'{call} ("\n" {call})*'


@dataclass(frozen=True)
class Glm(_Tagged):
    """`<tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>`."""

    gap: str  # GLM-4.5 and 4.6 put each tag on a line of its own; 4.7 does not.
    openers = ("<tool_call>",)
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
        return call if single else rf'{call} ("\n"? {call})*'


def _typed(text: str, types: set[str]) -> str:
    """The text itself if it is JSON that the schema could mean; else the text as a string."""
    written = PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = json.loads(written, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return quote(text)
    kind = schemas.type_of(value)
    fits = not types or kind in types or (kind == "integer" and "number" in types)
    return written if kind != "string" and (fits or "string" not in types) else quote(text)
