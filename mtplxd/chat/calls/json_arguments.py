"""The syntaxes whose arguments are already JSON, which is passed on as written."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from mtplxd.chat.calls.syntax import NAME_CHARACTER, Calls, Tools, Written, one_or_more
from mtplxd.chat.lark import NEWLINE, Lark, any_of, literal
from mtplxd.chat.scanner import Emit, Scanner, Step
from mtplxd.schema.shapes import replace_lone_surrogates

_KEYS = ('"arguments"', '"parameters"')
_dump = partial(json.dumps, ensure_ascii=False)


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


def read_object(
    scanner: Scanner, calls: Calls, *limits: str, known: Tools | None = None
) -> Step[bool]:
    """Read `{"name": "f", "arguments": {...}}`. With `known`, other JSON is no call."""
    if not (yield from scanner.take_spaced("{")):
        return False
    yield from _skip_labels(scanner)
    early: list[str] = []  # arguments that come before the name
    if known is None and (yield from _arguments(scanner, early.append, limits)):
        yield from scanner.take_spaced(",")
    for expected in ('"name"', ":", '"'):
        if not (yield from scanner.take_spaced(expected)):
            return False
    name = yield from scanner.run(NAME_CHARACTER)
    if not name or not (yield from scanner.take('"')):
        return False
    yield from scanner.take_spaced(",")
    if known is not None and not (name in known and (yield from scanner.peek_spaced(*_KEYS))):
        return False
    calls.begin_call(name)
    if early:
        calls.add_arguments("".join(early))
    elif (yield from _arguments(scanner, calls.add_arguments, limits)):
        yield from scanner.take_spaced(",")
    elif (yield from scanner.peek_spaced("}")):
        calls.add_arguments("{}")
    else:
        yield from scanner.until(calls.add_arguments, *limits, trim=True)
    yield from _skip_labels(scanner)
    yield from scanner.take_spaced("}")
    return True


def _arguments(scanner: Scanner, emit: Emit, limits: tuple[str, ...]) -> Step[bool]:
    if not (yield from scanner.take_spaced(*_KEYS)):
        return False
    yield from scanner.take_spaced(":")
    yield from read_json(scanner, emit, *limits)
    return True


def _skip_labels(scanner: Scanner) -> Step[None]:
    while (yield from scanner.take_spaced('"type"', '"id"')):
        for expected in (":", '"'):
            yield from scanner.take_spaced(expected)
        yield from scanner.run(NAME_CHARACTER)
        for expected in ('"', ","):
            yield from scanner.take_spaced(expected)


def read_objects(scanner: Scanner, calls: Calls, *limits: str) -> Step[bool]:
    """Read one call, several in a row, or a list of them, which may be empty."""
    listed = yield from scanner.take_spaced("[")
    if listed and (yield from scanner.take_spaced("]")):
        return True
    if not (yield from read_object(scanner, calls, *limits)):
        return False
    while not calls.full:
        start = scanner.at
        yield from scanner.take_spaced(",")
        if not (yield from read_object(scanner, calls, *limits)):
            scanner.at = min(start, len(scanner.text))
            break
    if listed:
        yield from scanner.take_spaced("]")
    return True


def object_grammar(lark: Lark, tools: Tools, key: str = "arguments") -> str:
    named = any_of(
        literal(f'{name}", "{key}": ') + " " + lark.json(parameters)
        for name, parameters in tools.items()
    )
    return lark.rule(rf'"{{\"name\": \"" {named} "}}"')


@dataclass(frozen=True)
class Hermes:
    """`<tool_call>{"name": "f", "arguments": {...}}</tool_call>`: Qwen up to Qwen3-Next."""

    tag: str = "tool_call"

    @property
    def openers(self) -> tuple[str, ...]:
        return (f"<{self.tag}>",)

    @property
    def closer(self) -> str:
        return f"</{self.tag}>"

    @property
    def markup(self) -> str:
        return self.openers[0] + self.closer

    def read(self, scanner: Scanner, calls: Calls, tools: Tools) -> Step[bool]:
        yield from scanner.take(*self.openers)
        if not (yield from read_objects(scanner, calls, self.closer, *self.openers)):
            return False
        yield from scanner.take_spaced(self.closer)
        return True

    def grammar(self, lark: Lark, tools: Tools, *, single: bool) -> str:
        before, after = literal(self.openers[0] + "\n"), literal("\n" + self.closer)
        call = lark.rule(f"{before} {object_grammar(lark, tools)} {after}")
        return one_or_more(call, NEWLINE, single=single)


@dataclass(frozen=True)
class Mistral:
    """`[TOOL_CALLS]f[ARGS]{...}`, with `[CALL_ID]` in Small 3.2. Older models write a JSON list."""

    form: Literal["list", "args", "id"]
    openers = ("[TOOL_CALLS]",)
    closer = "}"
    markup = "[TOOL_CALLS][CALL_ID][ARGS]"

    def read(self, scanner: Scanner, calls: Calls, tools: Tools) -> Step[bool]:
        yield from scanner.take(*self.openers)
        if (yield from scanner.peek_spaced("[", "{")):
            return (yield from read_objects(scanner, calls, *self.openers))
        yield from scanner.run(r"\s")
        name = yield from scanner.run(NAME_CHARACTER)
        if (yield from scanner.take("[CALL_ID]")):
            yield from scanner.run(NAME_CHARACTER)
        marked = yield from scanner.take_spaced("[ARGS]")
        if not name or not (marked or (yield from scanner.peek("{"))):
            return False
        calls.begin_call(name)
        yield from read_json(scanner, calls.add_arguments, *self.openers)
        return True

    def grammar(self, lark: Lark, tools: Tools, *, single: bool) -> str:
        if self.form == "list":
            calls = one_or_more(object_grammar(lark, tools), '", "', single=single)
            return f'"[TOOL_CALLS]" " "? "[" {calls} "]"'
        label = '("[CALL_ID]" /[a-zA-Z0-9]{9}/)?' if self.form == "id" else ""
        named = any_of(
            f'{literal(name)} {label} "[ARGS]" {lark.json(parameters)}'
            for name, parameters in tools.items()
        )
        call = lark.rule(f'"[TOOL_CALLS]" {named}')
        return one_or_more(call, single=single)


class Kimi:
    """A call opens with its id, which is `functions.NAME:NUMBER`."""

    openers = ("<|tool_calls_section_begin|>", "<|tool_call_begin|>")
    closer = "<|tool_calls_section_end|>"
    _ARGUMENTS, _END = "<|tool_call_argument_begin|>", "<|tool_call_end|>"
    markup = "".join((*openers, closer, _ARGUMENTS, _END))

    def write(self, calls: Written) -> str:
        each = (
            f"{self.openers[1]}functions.{name}:{i}{self._ARGUMENTS}{_dump(arguments)}{self._END}"
            for i, (name, arguments) in enumerate(calls)
        )
        return f"{self.openers[0]}{''.join(each)}{self.closer}"

    def read(self, scanner: Scanner, calls: Calls, tools: Tools) -> Step[bool]:
        yield from scanner.take(self.openers[0])
        if not (yield from scanner.take_spaced(self.openers[1])):
            return False
        yield from scanner.run(r"\s")
        call_id = yield from scanner.run(NAME_CHARACTER)
        name = re.sub(r"^functions\.|:\d+$", "", call_id)
        if not name or not (yield from scanner.take_spaced(self._ARGUMENTS)):
            return False
        calls.begin_call(name)
        yield from read_json(scanner, calls.add_arguments, self._END)
        for closing in (self._END, self.closer):
            yield from scanner.take_spaced(closing)
        return True

    def grammar(self, lark: Lark, tools: Tools, *, single: bool) -> str:
        named = any_of(
            f"{literal(name + ':')} /[0-9]{{1,5}}/ {literal(self._ARGUMENTS)} {lark.json(schema)}"
            for name, schema in tools.items()
        )
        call = lark.rule(f"{literal(self.openers[1] + 'functions.')} {named} {literal(self._END)}")
        return _section(self.openers[0], call, self.closer, single=single)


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

    @property
    def _frame(self) -> tuple[str, str, str]:
        """What comes before the name, before the arguments, and after them."""
        if self.fenced:
            return "function" + _SEPARATOR, "\n```json\n", "\n```"
        return "", _SEPARATOR, ""

    def write(self, calls: Written) -> str:
        before, between, after = self._frame
        each = (f"{_BEGIN}{before}{name}{between}{_dump(a)}{after}{_END}" for name, a in calls)
        return f"{_ALL_BEGIN}{''.join(each)}{_ALL_END}"

    def grammar(self, lark: Lark, tools: Tools, *, single: bool) -> str:
        before, between, after = self._frame
        named = any_of(
            f"{literal(name + between)} {lark.json(parameters)}"
            for name, parameters in tools.items()
        )
        call = lark.rule(f"{literal(_BEGIN + before)} {named} {literal(after + _END)}")
        return _section(_ALL_BEGIN, call, _ALL_END, single=single)


def _section(opener: str, call: str, closer: str, *, single: bool) -> str:
    """The grammar of one call or several, between two markers."""
    # Without the newline, the start that both markers share would be forced letter by letter.
    calls = one_or_more(call, f"{NEWLINE}?", single=single)
    return f"{literal(opener)} {calls} {literal(closer)}"
