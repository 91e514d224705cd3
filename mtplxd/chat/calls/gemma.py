"""Gemma 4 writes JSON with bare keys, and with strings that are fenced instead of escaped."""

import json
from typing import Any

from mtplxd.chat.calls import schemas
from mtplxd.chat.calls.json_arguments import read_string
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
from mtplxd.chat.lark import Lark, any_of, literal
from mtplxd.chat.scanner import Emit, Scanner, Step

_FENCE = '<|"|>'


class Gemma:
    """`<|tool_call>call:f{path:<|"|>a.py<|"|>,lines:[1,2]}<tool_call|>`."""

    openers = ("<|tool_call>",)
    closer = "<tool_call|>"
    markup = f"<|tool_call>{_FENCE}<tool_call|>"

    def read(self, scanner: Scanner, calls: Calls, tools: Tools) -> Step[bool]:
        yield from scanner.take(*self.openers)
        if not (yield from scanner.take_spaced("call:")):
            return False
        name = yield from scanner.run(NAME_CHARACTER)
        if not name or not (yield from scanner.take_spaced("{")):
            return False
        calls.begin_call(name)
        yield from self._arguments(scanner, calls.add_arguments)
        return True

    def _arguments(self, scanner: Scanner, emit: Emit) -> Step[None]:
        emit("{")
        depth = 1
        while depth:
            pieces: list[str] = []
            marker = yield from scanner.through(pieces.append, *'{}[],:"', _FENCE, self.closer)
            if word := "".join(pieces).strip():
                emit(quote(word) if marker == ":" else PYTHON_WORDS.get(word, word))
            if marker is None or marker == self.closer:
                return
            if marker == _FENCE:
                emit('"')
                if (yield from scanner.through(lambda text: emit(escape(text)), _FENCE)):
                    emit('"')
            elif marker == '"':
                yield from read_string(scanner, emit)
            else:
                emit(marker + " " if marker in ",:" else marker)
                depth += (marker in "{[") - (marker in "}]")
        yield from scanner.take_spaced(self.closer)

    def grammar(self, lark: Lark, tools: Tools, *, single: bool) -> str:
        named = any_of(
            f"{literal(name)} {_Notation(lark, parameters).value(parameters)}"
            for name, parameters in tools.items()
        )
        call = lark.rule(f'"<|tool_call>call:" {named} "<tool_call|>"')
        return one_or_more(call, single=single)


class _Notation:
    """The grammar of one tool's arguments."""

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark = lark
        self._root = root
        self._rules: dict[str, str] = {}

    def value(self, schema: object) -> str:
        key = json.dumps(schema)
        if key not in self._rules:
            name = self._rules[key] = self._lark.rule()
            options = schemas.alternatives(schema, self._root) or [{}]
            self._lark.rule(any_of(map(self._plain, options)), name=name)
        return self._rules[key]

    def _plain(self, schema: Schema) -> str:
        if listed := schemas.constants(schema):
            return any_of(literal(_write(value)) for value in listed)
        types = schemas.types(schema) or {"string", "object", "array", "number", "boolean", "null"}
        choices = []
        if "string" in types:
            choices.append(f"{literal(_FENCE)} {self._lark.text_through(_FENCE)}")
        if "array" in types:
            items = _commas(self.value(schema.get("items", {})), bool(schema.get("minItems")))
            choices.append(f'"[" {items} "]"')
        if "object" in types:
            choices.append(f'"{{" {self._members(schema)} "}}"')
        if scalars := sorted(types - {"string", "array", "object"}):
            scalar = schemas.standalone({**schema, "type": scalars}, self._root)
            choices.append(self._lark.json(scalar))
        return any_of(choices)

    def _members(self, schema: Schema) -> str:
        listed = schemas.properties(schema, self._root)
        if not listed and "properties" not in schema:
            others = schema.get("additionalProperties", {})
            return "" if others is False else _commas(rf'/[\w-]+/ ":" {self.value(others)}', False)
        # Built from the end: `rest` is the members that follow some other, `first` those that
        # open the object. Gemma sorts its keys.
        first = rest = self._lark.rule('""')
        for key in sorted(listed, key=str.lower, reverse=True):
            value, required = listed[key]
            member = f"{literal(key + ':')} {self.value(value)}"
            first = self._lark.rule(f"{member} {rest}" + ("" if required else f" | {first}"))
            rest = self._lark.rule(f'("," {member}){"" if required else "?"} {rest}')
        return first


def _commas(item: str, at_least_one: bool) -> str:
    return f'({item} ("," {item})*)' + ("" if at_least_one else "?")


def _write(value: Any) -> str:
    if isinstance(value, str):
        return _FENCE + value + _FENCE
    if isinstance(value, list):
        return f"[{','.join(map(_write, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_write(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)
