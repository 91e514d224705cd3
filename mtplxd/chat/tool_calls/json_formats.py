"""The call formats whose arguments are JSON, which is passed on as the model wrote it."""

import ast
import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress

from mtplxd.chat.lark import NEWLINE, Lark, any_of, literal
from mtplxd.chat.scanner import Emit, Scan, Scanner
from mtplxd.chat.tool_calls.base import (
    NAME_CHARACTER,
    NOT_PYTHON,
    CallFormat,
    Calls,
    Tools,
    add_whole,
    parse_name,
    repeated,
    to_json,
)
from mtplxd.schema.base import replace_lone_surrogates
from mtplxd.schema.conversation import PastCall

_PYTHON_TAG, _FUNCTION = "<|python_tag|>", "<function="
_KEYS = ('"arguments"', '"parameters"')
_SPACE = r"/[ \n]{1,9}/?"


def parse_string(scanner: Scanner, emit: Emit) -> Scan[None]:
    """Pass on a JSON string whose opening quote has been taken, with both quotes."""
    emit('"')
    while marker := (yield from scanner.through(emit, '"', "\\")):
        emit(marker)
        if marker == '"':
            return
        if escaped := (yield from scanner.take('"', "\\")):
            emit(escaped)


def parse_json(scanner: Scanner, emit: Emit, *limits: str) -> Scan[None]:
    """Pass on one JSON value. If its brackets do not balance, stop at a limit outside a string."""
    yield from scanner.run(r"\s")
    if (yield from scanner.take('"')):
        # The object was written as OpenAI's API has it, inside a string.
        pieces: list[str] = []
        yield from parse_string(scanner, pieces.append)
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
            yield from parse_string(scanner, emit)
            continue
        emit(marker)
        depth += 1 if marker in "{[" else -1
        if depth == 0:
            return


def _parse_object(
    scanner: Scanner, calls: Calls, *limits: str, known: Tools | None = None
) -> Scan[bool]:
    """Parse `{"name": "f", "arguments": {...}}`. With `known`, other JSON is no call."""
    if not (yield from scanner.take_spaced("{")):
        return False
    yield from _skip_labels(scanner)
    early: list[str] = []  # arguments that come before the name
    if known is None:
        yield from _parse_arguments(scanner, early.append, limits)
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
    elif not (yield from _parse_arguments(scanner, calls.add_arguments, limits)):
        if (yield from scanner.peek_spaced("}")):
            calls.add_arguments("{}")
        else:
            yield from scanner.until(calls.add_arguments, *limits, trim=True)
    yield from _skip_labels(scanner)
    yield from scanner.take_spaced("}")
    return True


def _parse_arguments(scanner: Scanner, emit: Emit, limits: tuple[str, ...]) -> Scan[bool]:
    if not (yield from scanner.take_spaced(*_KEYS)):
        return False
    yield from scanner.take_spaced(":")
    yield from parse_json(scanner, emit, *limits)
    yield from scanner.take_spaced(",")
    return True


def _skip_labels(scanner: Scanner) -> Scan[None]:
    while (yield from scanner.take_spaced('"type"', '"id"')):
        yield from scanner.skip(":", '"')
        yield from scanner.run(NAME_CHARACTER)
        yield from scanner.skip('"', ",")


def _parse_objects(scanner: Scanner, calls: Calls, *limits: str) -> Scan[bool]:
    """Parse one call, several in a row, or a list of them, which may be empty."""
    listed = yield from scanner.take_spaced("[")
    if listed and (yield from scanner.take_spaced("]")):
        return True
    if not (yield from _parse_object(scanner, calls, *limits)):
        return False
    while not calls.full:
        start = scanner.at
        yield from scanner.take_spaced(",")
        if not (yield from _parse_object(scanner, calls, *limits)):
            scanner.at = min(start, len(scanner.text))
            break
    if listed:
        yield from scanner.take_spaced("]")
    return True


class Hermes(CallFormat):
    """Qwen's calls up to Qwen3-Next: `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`."""

    separator = NEWLINE

    def __init__(self, tag: str = "tool_call") -> None:
        self.openers, self.closer = (f"<{tag}>",), f"</{tag}>"
        self.markup = f"<{tag}></{tag}>"
        self.frame = (f'<{tag}>\n{{"name": "', '", "arguments": ', f"}}\n</{tag}>")

    def parse(self, scanner: Scanner, calls: Calls, tools: Tools) -> Scan[bool]:
        yield from scanner.take(*self.openers)
        if not (yield from _parse_objects(scanner, calls, self.closer, *self.openers)):
            return False
        yield from scanner.take_spaced(self.closer)
        return True

    def write(self, calls: Sequence[PastCall]) -> str:
        lines = (to_json({"name": call.name, "arguments": call.arguments}) for call in calls)
        return "\n".join(f"{self.openers[0]}\n{line}\n{self.closer}" for line in lines)

    def _after_triggers(self, lark: Lark, tools: Tools, barred: Collection[str]) -> dict[str, str]:
        no_call = f'{_SPACE} "[" "]" {_SPACE} {literal(self.closer)}'
        return {self.openers[0]: any_of([self._inside(lark, tools, False), no_call])}

    def _inside(self, lark: Lark, tools: Tools, single: bool) -> str:
        """What follows the opening tag, in any of the spacings and lists that families write."""
        named = any_of(
            rf'{literal(json.dumps(name))} {_SPACE} "," {_SPACE} "\"arguments\":" {_SPACE} '
            + lark.json(parameters, indented=True)
            for name, parameters in tools.items()
        )
        call = lark.rule(rf'"{{" {_SPACE} "\"name\":" {_SPACE} {named} {_SPACE} "}}" {_SPACE}')
        calls = repeated(call, f'("," {_SPACE})?', single=single)
        listed = f'"[" {_SPACE} {calls} "]" {_SPACE}'
        return lark.rule(f"{_SPACE} ({calls} | {listed}) {literal(self.closer)}")


class Mistral(CallFormat):
    """Mistral's calls: `[TOOL_CALLS]f[ARGS]{...}`, or from older models a JSON list."""

    openers = ("[TOOL_CALLS]",)
    closer = "}"
    markup = "[TOOL_CALLS][CALL_ID][ARGS]"

    def __init__(self, sample: str) -> None:
        """`sample` is a call from the model's template, which shows the form to enforce."""
        self.frame, self.label = ("[TOOL_CALLS]", "", ""), '"[ARGS]"'
        if "[CALL_ID]" in sample:  # Small 3.2
            self.label = '("[CALL_ID]" /[a-zA-Z0-9]{9}/)? "[ARGS]"'
        elif "[ARGS]" not in sample:
            self.frame, self.label = ('{"name": "', '", "arguments": ', "}"), ""
            self.separator, self.section = '", "', ('"[TOOL_CALLS]" " "? "["', '"]"')

    def _after_triggers(self, lark: Lark, tools: Tools, barred: Collection[str]) -> dict[str, str]:
        if self.label:
            return super()._after_triggers(lark, tools, barred)
        calls = repeated(self._call_grammar(lark, tools, False), self.separator)
        return {self.openers[0]: f'" "? "[" {calls} "]"'}

    def parse(self, scanner: Scanner, calls: Calls, tools: Tools) -> Scan[bool]:
        yield from scanner.take(*self.openers)
        if (yield from scanner.peek_spaced("[", "{")):
            return (yield from _parse_objects(scanner, calls, *self.openers))
        yield from scanner.run(r"\s")
        name = yield from scanner.run(NAME_CHARACTER)
        if (yield from scanner.take("[CALL_ID]")):
            yield from scanner.run(NAME_CHARACTER)
        marked = yield from scanner.take_spaced("[ARGS]")
        if not name or not (marked or (yield from scanner.peek("{"))):
            return False
        calls.begin_call(name)
        yield from parse_json(scanner, calls.add_arguments, *self.openers)
        return True


class Kimi(CallFormat):
    """Kimi's calls, each of which opens with its id: `functions.NAME:NUMBER`."""

    openers = ("<|tool_calls_section_begin|>", "<|tool_call_begin|>")
    closer = "<|tool_calls_section_end|>"
    _ARGUMENTS, _END = "<|tool_call_argument_begin|>", "<|tool_call_end|>"
    markup = "".join((*openers, closer, _ARGUMENTS, _END))
    frame = (openers[1] + "functions.", ":", _END)
    label = f"/[0-9]{{1,5}}/ {literal(_ARGUMENTS)}"
    # Without the newline, the start that two markers share would be forced letter by letter.
    separator, section = f"{NEWLINE}?", (literal(openers[0]), literal(closer))

    def parse(self, scanner: Scanner, calls: Calls, tools: Tools) -> Scan[bool]:
        yield from scanner.take(self.openers[0])
        call_id = yield from parse_name(scanner, self.openers[1], self._ARGUMENTS)
        if not (name := re.sub(r"^functions\.|:\d+$", "", call_id)):
            return False
        calls.begin_call(name)
        yield from parse_json(scanner, calls.add_arguments, self._END)
        yield from scanner.skip(self._END, self.closer)
        return True

    def write(self, calls: Sequence[PastCall]) -> str:
        each = (
            f"{self.frame[0]}{call.name}:{i}{self._ARGUMENTS}{to_json(call.arguments)}{self._END}"
            for i, call in enumerate(calls)
        )
        return f"{self.openers[0]}{''.join(each)}{self.closer}"


class DeepSeek(CallFormat):
    """DeepSeek's calls: in V3.1 a name, a separator and JSON, and in V3 and R1 fenced JSON."""

    openers = ("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>")  # noqa: RUF001
    closer = "<｜tool▁calls▁end｜>"  # noqa: RUF001
    _SEP, _END = "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"  # noqa: RUF001
    markup = "".join((*openers, _SEP, _END, closer))
    frame: tuple[str, str, str] = (openers[1], _SEP, _END)
    separator, section = Kimi.separator, (literal(openers[0]), literal(closer))

    def __init__(self, *, fenced: bool) -> None:
        self._fenced = fenced
        if fenced:
            before = f"{self.openers[1]}function{self._SEP}"
            self.frame = (before, "\n```json\n", "\n```" + self._END)

    def parse(self, scanner: Scanner, calls: Calls, tools: Tools) -> Scan[bool]:
        yield from scanner.take(self.openers[0])
        if not (yield from scanner.take_spaced(self.openers[1])):
            return False
        if self._fenced:
            yield from scanner.take("function" + self._SEP)
        name = yield from scanner.run(NAME_CHARACTER)
        if not name or not (yield from scanner.take_spaced(self._SEP, "```json")):
            return False
        calls.begin_call(name)
        yield from parse_json(scanner, calls.add_arguments, self._END)
        yield from scanner.skip("```", self._END, self.closer)
        return True

    def write(self, calls: Sequence[PastCall]) -> str:
        before, between, after = self.frame
        each = (f"{before}{call.name}{between}{to_json(call.arguments)}{after}" for call in calls)
        return f"{self.openers[0]}{''.join(each)}{self.closer}"


class Llama(CallFormat):
    """Llama 3's calls: `{"name": "f", "parameters": ...}`, `<function=f>...</function>` or Python.

    The first needs no marker, so only a tool's name tells it from other text.
    """

    openers = (_PYTHON_TAG, "{", _FUNCTION)
    closer = "}"
    frame, separator = ('{"name": "', '", "parameters": ', "}"), None

    def free_grammar(self, lark: Lark, tools: Tools, barred: Collection[str]) -> str:
        """Any text in which a JSON object that names a tool is a call, or is barred."""
        names, trigger = any_of(map(literal, (*tools, *barred))), '"name": "'
        other = lark.rule(rf'(/[^"]*/ & ~{names}) "\""', name="OTHER_NAME")
        rest = any_of([other, self._named(lark, tools)] if tools else [other])
        unheld = (trigger, _PYTHON_TAG, _FUNCTION)
        return f"({lark.text_through(trigger, *unheld)} {rest})* {lark.text_without(*unheld)}?"

    def parse(self, scanner: Scanner, calls: Calls, tools: Tools) -> Scan[bool]:
        tagged = yield from scanner.take(_PYTHON_TAG)
        if (yield from scanner.peek_spaced(_FUNCTION)):
            name = yield from parse_name(scanner, _FUNCTION, ">")
            if name not in tools:
                return False
            calls.begin_call(name)
            yield from parse_json(scanner, calls.add_arguments, "</function>")
            yield from scanner.take_spaced("</function>")
        elif tagged and not (yield from scanner.peek_spaced("{")):
            code, _ = yield from scanner.gather()
            found = _python_calls(code)
            return all(name in tools for name, _ in found) and add_whole(calls, found)
        elif not (yield from _parse_object(scanner, calls, known=None if tagged else tools)):
            return False
        yield from scanner.take_spaced(";", ",")
        return True


def _python_calls(code: str) -> list[tuple[str, str]]:
    """The names and JSON arguments in `f(a=1)`, `f.call(a=1)` or `[f(a=1), g()]`. Nothing runs."""
    try:
        tree = ast.parse(code.strip(), mode="eval").body
        return [_call(node) for node in (tree.elts if isinstance(tree, ast.List) else [tree])]
    except NOT_PYTHON:
        return []


def _call(node: ast.expr) -> tuple[str, str]:
    if not isinstance(node, ast.Call) or node.args or not all(k.arg for k in node.keywords):
        raise ValueError("not a call by keywords")
    arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in node.keywords}
    name = ast.unparse(node.func).removesuffix(".call")
    return name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)
