"""Which call syntax a model uses, and mlx-lm's parsers for the families that have none here."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mtplxd.chat.calls.gemma import Gemma
from mtplxd.chat.calls.json_arguments import DeepSeek, Hermes, Llama
from mtplxd.chat.calls.syntax import Calls, Syntax, Tools
from mtplxd.chat.calls.tagged import Glm, QwenXml
from mtplxd.chat.lark import Lark
from mtplxd.chat.scanner import Scanner, Step
from mtplxd.errors import RequestError


def find_syntax(sample: str, tokenizer: Any) -> Syntax | None:
    """`sample` is a conversation with a call to the tool CALLED, in the model's template."""
    if "<|tool_call>call:" in sample:
        return Gemma()
    if DeepSeek.openers[0] in sample:
        return DeepSeek(fenced="```json" in sample)
    if "<tool_call>" in sample:
        if "<arg_key>" in sample:
            return Glm(gap="\n" if "</arg_key>\n" in sample else "")
        return QwenXml() if "<function=" in sample else Hermes()
    if tokenizer.has_tool_calling:
        return Library((tokenizer.tool_call_start,), tokenizer.tool_call_end, tokenizer.tool_parser)
    if '{"name": "CALLED", "parameters":' in sample:
        return Llama()
    return None


@dataclass(frozen=True)
class Library:
    """mlx-lm's parsers take whole calls, so each call is sent only once it is complete."""

    openers: tuple[str, ...]
    closer: str  # empty if calls run to the end of the reply
    parse: Callable[[str, Any], Any]
    markup = ""

    def read(self, scanner: Scanner, calls: Calls, tools: Tools) -> Step[bool]:
        yield from scanner.take(*self.openers)
        pieces: list[str] = []
        closed = yield from scanner.through(pieces.append, *filter(None, [self.closer]))
        if not closed and scanner.cut_short:
            return False
        declared = [{"function": {"name": name, "parameters": tools[name]}} for name in tools]
        try:
            parsed = self.parse("".join(pieces), declared)
            found = [
                (str(call["name"]), json.dumps(call["arguments"]))
                for call in (parsed if isinstance(parsed, list) else [parsed])
            ]
        except Exception:  # They raise all sorts, and the text is then the answer.
            return False
        for name, arguments in found:
            calls.begin_call(name)
            calls.add_arguments(arguments)
        return bool(found)

    def grammar(self, lark: Lark, tools: Tools, *, single: bool) -> str:
        raise RequestError(
            'This model\'s tool calls cannot be constrained: use tool_choice "auto", '
            "without response_format.",
            param="tool_choice",
        )
