"""The call formats that put each argument between tags. Only the schema tells 7 from "7"."""

import ast
import json
from collections.abc import Collection, Iterator
from contextlib import suppress

from mtplxd.chat import json_schema
from mtplxd.chat.json_schema import Schema
from mtplxd.chat.lark import NEWLINE, Lark, any_of, literal
from mtplxd.chat.scanner import Emit, Scan, Scanner
from mtplxd.chat.tool_calls.base import (
    NAME_CHARACTER,
    NOT_PYTHON,
    PYTHON_WORDS,
    STRING_KEYWORDS,
    CallFormat,
    Calls,
    Tools,
    escape,
    parse_name,
    to_json,
)
from mtplxd.chat.tool_calls.json_formats import parse_json

_STRING, _NOT_STRING = ' string="true">', ' string="false">'
_MAX_NESTING = 32


class _Tagged(CallFormat):
    """A call whose name comes after the last opener, and whose arguments are tagged values."""

    name_closer: str
    key_opener: str
    key_closer: str
    value_opener: str
    value_closer: str
    ends: tuple[str, ...]  # what may follow the last argument
    padding: str  # before and after each value, and no part of it
    gap = "\n"  # the whitespace that the family writes between tags
    unenforced = STRING_KEYWORDS

    def parse(self, scanner: Scanner, calls: Calls, tools: Tools) -> Scan[bool]:
        wrapped = yield from scanner.take(self.openers[0])
        name = yield from parse_name(scanner, self.openers[1], self.name_closer)
        if not name or not (wrapped or name in tools):
            return False
        calls.begin_call(name)
        yield from self._arguments(scanner, calls.add_arguments, tools.get(name, {}))
        yield from scanner.take_spaced(self.closer)
        return True

    def _arguments(self, scanner: Scanner, emit: Emit, parameters: Schema) -> Scan[None]:
        unseen = json_schema.properties(parameters, parameters)
        separator = "{"
        while (yield from scanner.take_spaced(self.key_opener)):
            key, closed = yield from scanner.gather(self.key_closer)
            key = key.strip()
            if not closed:
                emit(separator + to_json(key).removesuffix('"'))
                return
            emit(f"{separator}{to_json(key)}: ")
            separator = ", "
            types = json_schema.possible_types(unseen.pop(key, ({}, False))[0], parameters)
            types = yield from self._open_value(scanner, types)
            if not (yield from self._value(scanner, emit, types, unseen)):
                return
        yield from scanner.run(r"\s")
        if (yield from scanner.take(*self.ends)) or (scanner.exhausted and not scanner.cut_short):
            emit("{}" if separator == "{" else "}")
        else:
            yield from scanner.until(emit, *self.ends, trim=True)
            yield from scanner.take_spaced(*self.ends)

    def _open_value(self, scanner: Scanner, types: set[str]) -> Scan[set[str]]:
        """Move to the start of a value, and return the types that it may have."""
        if self.value_opener:
            yield from scanner.take_spaced(self.value_opener)
        yield from scanner.take(self.padding)
        return types

    def _value(
        self, scanner: Scanner, emit: Emit, types: set[str], keys: Collection[str]
    ) -> Scan[bool]:
        """Pass on a value as JSON: if its type allows, as it arrives. False if it was cut short."""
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
            yield from parse_json(
                scanner, emit, self.padding + self.value_closer, self.value_closer
            )
            return (yield from self._raw_value(scanner, emit, keys))
        pieces: list[str] = []
        closed = yield from self._raw_value(scanner, pieces.append, keys)
        value = _typed("".join(pieces), types)
        emit(value if closed else value.removesuffix('"'))
        return closed

    def _opens_json(self, scanner: Scanner) -> Scan[bool]:
        """Whether JSON comes next. Seed's models write lists and objects as Python does."""
        start = scanner.at
        brackets = yield from scanner.run(r"[\[{]")
        is_python = yield from scanner.peek("'")
        scanner.at = start
        return bool(brackets) and not is_python

    def _raw_value(self, scanner: Scanner, emit: Emit, keys: Collection[str]) -> Scan[bool]:
        """Pass on a value's text, up to the tag that ends it. False if it was cut short.

        Nothing is escaped and models leave out closing tags, so a tag counts by what follows it.
        """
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

    def _arguments_grammar(self, lark: Lark, parameters: Schema) -> str:
        forms = []
        for form in json_schema.alternatives(parameters, parameters) or [{}]:
            arguments = ['""']
            for key, (schema, required) in json_schema.properties(form, parameters).items():
                values = any_of(self._values_grammar(lark, schema, parameters))
                opening = literal(self.key_opener + key + self.key_closer)
                argument = f"{opening} {values} {literal(self.gap)}"
                arguments.append(argument if required else f"({argument})?")
            if form.get("additionalProperties", "properties" not in form) is not False:
                rest = literal(self.key_closer + self._opening(True))
                value = lark.text_through(self.padding + self.value_closer)
                other = rf"{literal(self.key_opener)} /[\w.-]+/ {rest} {value} {literal(self.gap)}"
                arguments.append(f"({other})*")
            forms.append(" ".join(arguments))
        return any_of(forms)

    def _values_grammar(self, lark: Lark, schema: object, root: Schema) -> Iterator[str]:
        closer = self.padding + self.value_closer
        for option in json_schema.alternatives(schema, root) or [{}]:
            if listed := json_schema.constants(option):
                for value in listed:
                    is_text = isinstance(value, str)
                    text = value if is_text else json.dumps(value)
                    yield literal(self._opening(is_text) + text + closer)
            elif "string" in (json_schema.types(option) or {"string"}):
                yield f"{literal(self._opening(True))} {lark.text_through(closer)}"
            else:
                value = lark.json(json_schema.standalone(option, root))
                yield f"{literal(self._opening(False))} {value} {literal(closer)}"

    def _opening(self, is_text: bool) -> str:
        return self.gap + self.value_opener if self.value_opener else self.padding


class QwenXml(_Tagged):
    """Qwen's XML: `<tool_call><function=f><parameter=k>v</parameter></function></tool_call>`."""

    name_closer, key_opener, key_closer = ">", "<parameter=", ">"
    value_opener, value_closer = "", "</parameter>"
    separator = NEWLINE

    def __init__(self, tag: str = "tool_call", padding: str = "\n") -> None:
        self.openers = (f"<{tag}>", "<function=")  # Qwen3-Coder often leaves out the first.
        self.closer = f"</{tag}>"
        self.ends = ("</function>", self.closer)
        self.padding = padding
        self.markup = "".join((*self.openers, self.key_opener, self.value_closer, *self.ends))
        self.frame = ("\n".join(self.openers), ">\n", "\n".join(self.ends))


class Glm(_Tagged):
    """GLM's calls: `<tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>`."""

    openers = ("<tool_call>",)
    closer = "</tool_call>"
    key_opener, key_closer = "<arg_key>", "</arg_key>"
    value_opener, value_closer = "<arg_value>", "</arg_value>"
    ends = ("</tool_call>",)
    padding = ""
    markup = "<tool_call><arg_key></arg_key><arg_value></arg_value></tool_call>"
    separator = f"{NEWLINE}?"

    def __init__(self, gap: str) -> None:
        self.gap = gap  # GLM-4.5 and 4.6 put each tag on a line of its own; 4.7 does not.
        self.frame = ("<tool_call>", gap, self.closer)

    def parse(self, scanner: Scanner, calls: Calls, tools: Tools) -> Scan[bool]:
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


class Invoke(_Tagged):
    """Calls as `<invoke name="f"><parameter name="k">v</parameter></invoke>`, inside one more tag.

    MiniMax writes them so. DeepSeek from V3.2 gives each tag a prefix, and marks strings.
    """

    name_closer, key_closer, value_opener, padding = '">', '"', "", ""

    def __init__(self, tag: str, prefix: str = "") -> None:
        self._marks_strings = bool(prefix)
        self.openers = (f"<{prefix}{tag}>", f'<{prefix}invoke name="')
        self.closer = f"</{prefix}{tag}>"
        self.key_opener, self.value_closer = f'<{prefix}parameter name="', f"</{prefix}parameter>"
        self.ends = (f"</{prefix}invoke>", self.closer)
        self.markup = "".join((*self.openers, self.key_opener, self.value_closer, *self.ends))
        self.frame = (self.openers[1], '">\n', self.ends[0] + "\n")
        self.section = (literal(self.openers[0] + "\n"), literal(self.closer))

    def _open_value(self, scanner: Scanner, types: set[str]) -> Scan[set[str]]:
        mark = yield from scanner.take(_STRING, _NOT_STRING, ">")
        if mark == _STRING:
            return {"string"}
        return types - {"string"} if mark == _NOT_STRING else types

    def _opening(self, is_text: bool) -> str:
        return ">" if not self._marks_strings else _STRING if is_text else _NOT_STRING


def _typed(text: str, types: set[str]) -> str:
    """The text itself if it is JSON that the schema could mean; else the text as a string."""
    written = PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = json.loads(written, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        if types and "string" not in types and written.startswith(("[", "{")):
            with suppress(*NOT_PYTHON):
                return json.dumps(ast.literal_eval(written), ensure_ascii=False, allow_nan=False)
        return to_json(text)
    kind = json_schema.type_of(value)
    fits = not types or kind in types or (kind == "integer" and "number" in types)
    return written if kind != "string" and (fits or "string" not in types) else to_json(text)


class MiniMax3(CallFormat):
    """MiniMax-M3's calls: `<invoke name="f"><a><item>1</item></a></invoke>`, with `TAG` for `<`."""

    TAG = "]<]minimax[>[<"
    openers = (f"{TAG}tool_call>", f'{TAG}invoke name="')
    closer = f"{TAG}/tool_call>"
    markup = "".join((*openers, closer))

    def parse(self, scanner: Scanner, calls: Calls, tools: Tools) -> Scan[bool]:
        yield from scanner.take(self.openers[0])
        if not (name := (yield from parse_name(scanner, self.openers[1], '">'))):
            return False
        calls.begin_call(name)
        parameters = {**tools.get(name, {}), "type": "object"}
        arguments = yield from self._element(scanner, parameters, parameters, 0)
        calls.add_arguments(
            arguments[:-1] if scanner.cut_short and scanner.exhausted else arguments
        )
        yield from scanner.take_spaced(self.closer)
        return True

    def _element(self, scanner: Scanner, schema: object, root: Schema, depth: int) -> Scan[str]:
        """An element as JSON, from after its opening tag to after its closing one."""
        options = json_schema.alternatives(schema, root)
        fields = json_schema.properties({"anyOf": options}, root)
        items = {"anyOf": [option["items"] for option in options if "items" in option]}
        text: list[str] = []
        children: list[tuple[str, str]] = []
        while (yield from scanner.through(text.append, self.TAG)):
            key, _ = yield from scanner.gather(">")
            if key.startswith("/") or depth == _MAX_NESTING:
                break
            inner = fields[key][0] if key in fields else items
            children.append((key, (yield from self._element(scanner, inner, root, depth + 1))))
        types = json_schema.possible_types(schema, root)
        if not children and ("".join(text).strip() or not types & {"array", "object"}):
            return _typed("".join(text), types)
        if "array" in types or ("object" not in types and all(k == "item" for k, _ in children)):
            return f"[{', '.join(value for _, value in children)}]"
        return "{" + ", ".join(f"{to_json(key)}: {value}" for key, value in children) + "}"
