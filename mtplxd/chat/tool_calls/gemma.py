"""Gemma 4's tool calls: JSON with bare keys, and strings that are fenced and not escaped."""

import json
from typing import Any

from mtplxd.chat import json_schema
from mtplxd.chat.json_schema import Schema
from mtplxd.chat.lark import Lark, any_of, literal
from mtplxd.chat.scanner import Scan, Scanner
from mtplxd.chat.tool_calls.base import (
    PYTHON_WORDS,
    STRING_KEYWORDS,
    CallFormat,
    Calls,
    Tools,
    escape,
    parse_name,
    repeated,
    to_json,
)
from mtplxd.chat.tool_calls.json_formats import parse_string

_FENCE = '<|"|>'


class Gemma(CallFormat):
    """A call as `<|tool_call>call:f{path:<|"|>a.py<|"|>,lines:[1,2]}<tool_call|>`."""

    unenforced = STRING_KEYWORDS | {"minItems", "maxItems"}
    openers = ("<|tool_call>",)
    closer = "<tool_call|>"
    markup = f"<|tool_call>{_FENCE}<tool_call|>"
    frame = ("<|tool_call>call:", "", closer)

    def parse(self, scanner: Scanner, calls: Calls, tools: Tools) -> Scan[bool]:
        yield from scanner.take(*self.openers)
        if not (name := (yield from parse_name(scanner, "call:", "{"))):
            return False
        calls.begin_call(name)
        emit, depth = calls.add_arguments, 1
        emit("{")
        while depth:
            text, marker = yield from scanner.gather(*'{}[],:"', _FENCE, self.closer)
            if word := text.strip():
                emit(to_json(word) if marker == ":" else PYTHON_WORDS.get(word, word))
            if marker is None or marker == self.closer:
                return True
            if marker == _FENCE:
                emit('"')
                if (yield from scanner.through(lambda text: emit(escape(text)), _FENCE)):
                    emit('"')
            elif marker == '"':
                yield from parse_string(scanner, emit)
            else:
                emit(marker + " " if marker in ",:" else marker)
                depth += (marker in "{[") - (marker in "}]")
        yield from scanner.take_spaced(self.closer)
        return True

    def _arguments_grammar(self, lark: Lark, parameters: Schema) -> str:
        return _Notation(lark, parameters).value(parameters)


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
            options = json_schema.alternatives(schema, self._root) or [{}]
            self._lark.rule(any_of(map(self._plain, options)), name=name)
        return self._rules[key]

    def _plain(self, schema: Schema) -> str:
        if listed := json_schema.constants(schema):
            return any_of(literal(_write(value)) for value in listed)
        types = json_schema.types(schema) or json_schema.TYPES - {"integer"}
        choices = []
        if "string" in types:
            choices.append(f"{literal(_FENCE)} {self._lark.text_through(_FENCE)}")
        if "array" in types:
            items = _commas(self.value(schema.get("items", {})), bool(schema.get("minItems")))
            choices.append(f'"[" {items} "]"')
        if "object" in types:
            choices.append(f'"{{" {self._members(schema)} "}}"')
        if scalars := sorted(types - {"string", "array", "object"}):
            scalar = json_schema.standalone({**schema, "type": scalars}, self._root)
            choices.append(self._lark.json(scalar))
        return any_of(choices)

    def _members(self, schema: Schema) -> str:
        listed = json_schema.properties(schema, self._root)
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
    return f"({repeated(item, literal(','))})" + ("" if at_least_one else "?")


def _write(value: Any) -> str:
    if isinstance(value, str):
        return _FENCE + value + _FENCE
    if isinstance(value, list):
        return f"[{','.join(map(_write, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_write(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)
