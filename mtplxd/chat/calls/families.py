"""Which call syntax a model uses, and mlx-lm's parsers for the families that have none here."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mtplxd.chat.calls import schemas
from mtplxd.chat.calls.gemma import Gemma
from mtplxd.chat.calls.harmony import Harmony
from mtplxd.chat.calls.json_arguments import DeepSeek, Hermes, Kimi, Mistral
from mtplxd.chat.calls.llama import Llama
from mtplxd.chat.calls.minimax import MiniMax3
from mtplxd.chat.calls.syntax import Calls, Syntax, Tools, add_whole, cannot_constrain
from mtplxd.chat.calls.tagged import Glm, Invoke, QwenXml
from mtplxd.chat.lark import Lark
from mtplxd.chat.scanner import Scanner, Step

_DSML = "\uff5cDSML\uff5c"


def find_syntax(sample: str, tokenizer: Any) -> Syntax | None:
    """`sample` is a conversation with a call to the tool CALLED, in the model's template."""
    if "<|tool_call>call:" in sample:
        return Gemma()
    if "to=functions.CALLED" in sample:
        return Harmony()
    if DeepSeek.openers[0] in sample:
        return DeepSeek(fenced="```json" in sample)
    if Kimi.openers[0] in sample:
        return Kimi()
    if "[TOOL_CALLS]" in sample:
        return Mistral("id" if "[CALL_ID]" in sample else "args" if "[ARGS]" in sample else "list")
    if found := re.search(rf'<({_DSML})?([\w:]+)>\s*<({_DSML})?invoke name="CALLED">', sample):
        return Invoke(found[2], found[1] or "")
    if found := re.search(r"<([\w:]+)>\s*<function=CALLED>\s*<parameter=key>(\n?)", sample):
        return QwenXml(*found.groups())
    if f'{MiniMax3.TAG}invoke name="CALLED">' in sample:
        return MiniMax3()
    if re.search(r"<tool_call>\s*CALLED\s*<arg_key>", sample):
        return Glm(gap="\n" if "</arg_key>\n" in sample else "")
    if found := re.search(r'<(\w+)>\s*\[?\{"name": ?"CALLED", ?"arguments"', sample):
        return Hermes(found[1])
    if '{"name": "CALLED", "parameters":' in sample:
        return Llama()
    if tokenizer is not None and tokenizer.has_tool_calling:
        return Library((tokenizer.tool_call_start,), tokenizer.tool_call_end, tokenizer.tool_parser)
    # Some templates ask for this syntax and never write a past call.
    return Hermes() if re.search(r'<tool_call>\s*\{"name"', sample) else None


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
                (str(call["name"]), _as_json(call["arguments"], tools.get(call["name"], {})))
                for call in (parsed if isinstance(parsed, list) else [parsed])
            ]
        except Exception:  # They raise all sorts, and the text is then the answer.
            return False
        add_whole(calls, found)
        return bool(found)

    def grammar(self, lark: Lark, tools: Tools, *, single: bool) -> str:
        raise cannot_constrain()


def _as_json(arguments: Any, parameters: schemas.Schema) -> str:
    """Some of the parsers make a number of any text that could be one."""
    for key, (schema, _) in schemas.properties(parameters, parameters).items():
        is_text = schemas.possible_types(schema, parameters) == {"string"}
        if is_text and isinstance(arguments, dict) and type(arguments.get(key)) in (int, float):
            arguments[key] = str(arguments[key])
    return json.dumps(arguments)
