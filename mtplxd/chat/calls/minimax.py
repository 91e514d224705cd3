"""MiniMax-M3 writes arguments as nested elements, with a token of its own before every tag."""

from mtplxd.chat.calls import schemas
from mtplxd.chat.calls.schemas import Schema
from mtplxd.chat.calls.syntax import NAME_CHARACTER, Calls, Tools, cannot_constrain, quote
from mtplxd.chat.calls.tagged import typed
from mtplxd.chat.lark import Lark
from mtplxd.chat.scanner import Scanner, Step

_DEEPEST = 32


class MiniMax3:
    """`<invoke name="f"><path>a.py</path><lines><item>1</item></lines></invoke>`."""

    TAG = "]<]minimax[>[<"
    openers = (f"{TAG}tool_call>", f'{TAG}invoke name="')
    closer = f"{TAG}/tool_call>"
    markup = "".join((*openers, closer))

    def read(self, scanner: Scanner, calls: Calls, tools: Tools) -> Step[bool]:
        yield from scanner.take(self.openers[0])
        if not (yield from scanner.take_spaced(self.openers[1])):
            return False
        name = yield from scanner.run(NAME_CHARACTER)
        if not name or not (yield from scanner.take('">')):
            return False
        calls.begin_call(name)
        parameters = {**tools.get(name, {}), "type": "object"}
        arguments = yield from self._element(scanner, parameters, parameters, 0)
        calls.add_arguments(
            arguments[:-1] if scanner.cut_short and scanner.exhausted else arguments
        )
        yield from scanner.take_spaced(self.closer)
        return True

    def _element(self, scanner: Scanner, schema: object, root: Schema, depth: int) -> Step[str]:
        """An element as JSON, from after its opening tag to after its closing one."""
        options = schemas.alternatives(schema, root)
        fields = schemas.properties({"anyOf": options}, root)
        items = {"anyOf": [option["items"] for option in options if "items" in option]}
        text: list[str] = []
        children: list[tuple[str, str]] = []
        while (yield from scanner.through(text.append, self.TAG)):
            pieces: list[str] = []
            yield from scanner.through(pieces.append, ">")
            key = "".join(pieces)
            if key.startswith("/") or depth == _DEEPEST:
                break
            inner = fields[key][0] if key in fields else items
            children.append((key, (yield from self._element(scanner, inner, root, depth + 1))))
        types = schemas.possible_types(schema, root)
        if not children and ("".join(text).strip() or not types & {"array", "object"}):
            return typed("".join(text), types)
        if "array" in types or ("object" not in types and all(k == "item" for k, _ in children)):
            return f"[{', '.join(value for _, value in children)}]"
        return "{" + ", ".join(f"{quote(key)}: {value}" for key, value in children) + "}"

    def grammar(self, lark: Lark, tools: Tools, *, single: bool) -> str:
        raise cannot_constrain()
