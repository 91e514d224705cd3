"""Llama 3's calls, which need no marker. Only a tool's name tells one from other text."""

from mtplxd.chat.calls.json_arguments import object_grammar, read_json, read_object
from mtplxd.chat.calls.python import python_calls
from mtplxd.chat.calls.syntax import NAME_CHARACTER, Calls, Tools, add_whole
from mtplxd.chat.lark import Lark
from mtplxd.chat.scanner import Scanner, Step

_TAG = "<|python_tag|>"


class Llama:
    """`{"name": "f", "parameters": {...}}`, `<function=f>{...}</function>`, or tagged Python."""

    openers = (_TAG, "{", "<function=")
    closer = "}"
    markup = ""

    def read(self, scanner: Scanner, calls: Calls, tools: Tools) -> Step[bool]:
        tagged = yield from scanner.take(_TAG)
        if (yield from scanner.take_spaced("<function=")):
            name = yield from scanner.run(NAME_CHARACTER)
            if name not in tools or not (yield from scanner.take(">")):
                return False
            calls.begin_call(name)
            yield from read_json(scanner, calls.add_arguments, "</function>")
            yield from scanner.take_spaced("</function>")
        elif tagged and not (yield from scanner.peek_spaced("{")):
            return (yield from self._python(scanner, calls, tools))
        elif not (yield from read_object(scanner, calls, known=None if tagged else tools)):
            return False
        yield from scanner.take_spaced(";", ",")
        return True

    def _python(self, scanner: Scanner, calls: Calls, tools: Tools) -> Step[bool]:
        pieces: list[str] = []
        yield from scanner.until(pieces.append)
        found = python_calls("".join(pieces))
        if not found or any(name not in tools for name, _ in found):
            return False
        add_whole(calls, found)
        return True

    def grammar(self, lark: Lark, tools: Tools, *, single: bool) -> str:
        """Always a single call, as these models were trained to write."""
        return object_grammar(lark, tools, "parameters")
