"""The syntaxes whose arguments are already JSON, which is passed on as written."""

import json
from contextlib import suppress
from dataclasses import dataclass

from mtplxd.chat.calls.syntax import NAME_CHARACTER, Calls, Tools, quote
from mtplxd.chat.lark import Lark, any_of, literal
from mtplxd.chat.scanner import Emit, Scanner, Step
from mtplxd.schema.requests import replace_lone_surrogates


def read_string(scanner: Scanner, emit: Emit) -> Step[None]:
    """Pass on a JSON string whose opening quote has been taken, with both quotes."""
    emit('"')
    while marker := (yield from scanner.through(emit, '"', "\\")):
        emit(marker)
        if marker == '"':
            return
        if escaped := (yield from scanner.take('"', "\\")):
            emit(escaped)


def read_json(scanner: Scanner, emit: Emit, *limits: str) -> Step[None]:
    """Pass on one JSON value. If its brackets do not balance, stop at a limit outside a string."""
    yield from scanner.run(r"\s")
    if (yield from scanner.take('"')):
        # The object was written as OpenAI's API has it, inside a string.
        pieces: list[str] = []
        yield from read_string(scanner, pieces.append)
        text = "".join(pieces)
        with suppress(ValueError):
            text = replace_lone_surrogates(json.loads(text))
        emit(text or "{}")
        return
    depth = 0
    while marker := (yield from scanner.until(emit, *'"{}[]', *limits)):
        if marker in limits or (marker in "}]" and depth == 0):
            return
        scanner.at += 1
        if marker == '"':
            yield from read_string(scanner, emit)
            continue
        emit(marker)
        depth += 1 if marker in "{[" else -1
        if depth == 0:
            return


class Hermes:
    """`<tool_call>{"name": "f", "arguments": {...}}</tool_call>`: Qwen up to Qwen3-Next."""

    openers = ("<tool_call>",)
    closer = "</tool_call>"
    markup = "<tool_call></tool_call>"

    def read(self, scanner: Scanner, calls: Calls, tools: Tools) -> Step[bool]:
        yield from scanner.take(*self.openers)
        if not (yield from scanner.take_spaced("{")):
            return False
        early: list[str] = []  # arguments that come before the name
        if (yield from self._arguments(scanner, early.append)):
            yield from scanner.take_spaced(",")
        for expected in ('"name"', ":", '"'):
            if not (yield from scanner.take_spaced(expected)):
                return False
        name = yield from scanner.run(NAME_CHARACTER)
        if not name or not (yield from scanner.take('"')):
            return False
        calls.begin_call(name)
        yield from scanner.take_spaced(",")
        if early:
            calls.add_arguments("".join(early))
        elif (yield from self._arguments(scanner, calls.add_arguments)):
            pass
        elif (yield from scanner.take_spaced("}")):
            calls.add_arguments("{}")
        else:
            yield from scanner.until(calls.add_arguments, self.closer, trim=True)
        yield from scanner.take_spaced("}")
        yield from scanner.take_spaced(self.closer)
        return True

    def _arguments(self, scanner: Scanner, emit: Emit) -> Step[bool]:
        if not (yield from scanner.take_spaced('"arguments"', '"parameters"')):
            return False
        yield from scanner.take_spaced(":")
        yield from read_json(scanner, emit, self.closer, *self.openers)
        return True

    def grammar(self, lark: Lark, tools: Tools, *, single: bool) -> str:
        named = any_of(
            literal(f'{name}", "arguments": ') + " " + lark.json(parameters)
            for name, parameters in tools.items()
        )
        before, after = literal('<tool_call>\n{"name": "'), literal("}\n</tool_call>")
        call = lark.rule(f"{before} {named} {after}")
        return call if single else rf'{call} ("\n" {call})*'


class Llama:
    """Bare `{"name": "f", "parameters": {...}}`. Only a tool's name tells it from other JSON."""

    openers = ("<|python_tag|>", '{"name":')
    closer = "}"
    markup = ""

    def read(self, scanner: Scanner, calls: Calls, tools: Tools) -> Step[bool]:
        yield from scanner.take("<|python_tag|>")
        if not (yield from scanner.take_spaced('{"name":')):
            return False
        if not (name := (yield from scanner.take_spaced(*map(quote, tools)))):
            return False
        for expected in (",", '"parameters"', ":"):
            if not (yield from scanner.take_spaced(expected)):
                return False
        calls.begin_call(json.loads(name))
        yield from read_json(scanner, calls.add_arguments)
        yield from scanner.take_spaced(self.closer)
        return True

    def grammar(self, lark: Lark, tools: Tools, *, single: bool) -> str:
        """Always a single call: these templates refuse a history with two in one turn."""
        return any_of(
            literal(f'{{"name": "{name}", "parameters": ') + f' {lark.json(parameters)} "}}"'
            for name, parameters in tools.items()
        )


_ALL_BEGIN, _ALL_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"  # noqa: RUF001
_BEGIN, _SEPARATOR, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"  # noqa: RUF001


@dataclass(frozen=True)
class DeepSeek:
    """V3.1 writes a name, a separator and JSON. V3 and R1 put the JSON in a code fence."""

    fenced: bool
    openers = (_ALL_BEGIN, _BEGIN)
    closer = _ALL_END
    markup = _ALL_BEGIN + _BEGIN + _SEPARATOR + _END + _ALL_END

    def read(self, scanner: Scanner, calls: Calls, tools: Tools) -> Step[bool]:
        yield from scanner.take(_ALL_BEGIN)
        if not (yield from scanner.take_spaced(_BEGIN)):
            return False
        if self.fenced:
            yield from scanner.take("function" + _SEPARATOR)
        name = yield from scanner.run(NAME_CHARACTER)
        if not name or not (yield from scanner.take_spaced(_SEPARATOR, "```json")):
            return False
        calls.begin_call(name)
        yield from read_json(scanner, calls.add_arguments, _END)
        for closing in ("```", _END, _ALL_END):
            yield from scanner.take_spaced(closing)
        return True

    def grammar(self, lark: Lark, tools: Tools, *, single: bool) -> str:
        before, between, after = ("", _SEPARATOR, "")
        if self.fenced:
            before, between, after = ("function" + _SEPARATOR, "\n```json\n", "\n```")
        named = any_of(
            f"{literal(name + between)} {lark.json(parameters)}"
            for name, parameters in tools.items()
        )
        call = lark.rule(f"{literal(_BEGIN + before)} {named} {literal(after + _END)}")
        calls = call if single else rf'{call} ("\n"? {call})*'
        return f"{literal(_ALL_BEGIN)} {calls} {literal(_ALL_END)}"
