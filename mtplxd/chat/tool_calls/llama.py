"""Llama 3's tool calls, which need no marker. Only a tool's name tells one from other text."""

import ast
import json

from mtplxd.chat.scanner import Scan, Scanner
from mtplxd.chat.tool_calls.base import NOT_PYTHON, CallFormat, Calls, Tools, add_whole, parse_name
from mtplxd.chat.tool_calls.json_formats import parse_json, parse_object

_TAG, _FUNCTION = "<|python_tag|>", "<function="


class Llama(CallFormat):
    """A call as `{"name": "f", "parameters": {...}}`, `<function=f>{...}</function>` or Python."""

    openers = (_TAG, "{", _FUNCTION)
    closer = "}"
    frame, separator = ('{"name": "', '", "parameters": ', "}"), None

    def parse(self, scanner: Scanner, calls: Calls, tools: Tools) -> Scan[bool]:
        tagged = yield from scanner.take(_TAG)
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
        elif not (yield from parse_object(scanner, calls, known=None if tagged else tools)):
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
