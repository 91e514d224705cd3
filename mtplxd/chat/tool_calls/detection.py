"""Detection of a model's call format, with mlx-lm's parsers for the families not listed here."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mtplxd.chat import json_schema
from mtplxd.chat.scanner import Scan, Scanner
from mtplxd.chat.tool_calls.base import CallFormat, Calls, Tools, add_whole, to_json
from mtplxd.chat.tool_calls.gemma import Gemma
from mtplxd.chat.tool_calls.harmony import Harmony
from mtplxd.chat.tool_calls.json_formats import DeepSeek, Hermes, Kimi, Llama, Mistral
from mtplxd.chat.tool_calls.xml_formats import Glm, Invoke, MiniMax3, QwenXml
from mtplxd.schema.conversation import PastCall

_DSML = "\uff5cDSML\uff5c"


def detect_format(sample: str, tokenizer: Any) -> CallFormat | None:
    """The format of `sample`: a conversation with a call to CALLED, in the model's template."""
    if "<|tool_call>call:" in sample:
        return Gemma()
    if "to=functions.CALLED" in sample:
        return Harmony()
    if DeepSeek.openers[0] in sample:
        return DeepSeek(fenced="```json" in sample)
    if Kimi.openers[0] in sample:
        return Kimi()
    if "[TOOL_CALLS]" in sample:
        return Mistral(sample)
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
        return MlxLmFormat(tokenizer)
    # Some templates ask for this format and never write a past call.
    return Hermes() if re.search(r'<tool_call>\s*\{"name"', sample) else None


class MlxLmFormat(CallFormat):
    """A format that mlx-lm parses. It takes whole calls, so each is sent only once complete."""

    def __init__(self, tokenizer: Any) -> None:
        self.openers = (tokenizer.tool_call_start,)
        self.closer = tokenizer.tool_call_end  # empty if calls run to the end of the reply
        self._parse = tokenizer.tool_parser

    def write(self, calls: Sequence[PastCall]) -> str:
        """Calls in Python's form or else in JSON, whichever the model's parser reads."""
        opener, python = self.openers[0], f"[{', '.join(map(_as_python, calls))}]"
        with suppress(Exception):
            if self._parse("[f(a=1)]", [])["arguments"] == {"a": 1}:
                return opener + python + self.closer
        lines = (to_json({"name": call.name, "arguments": call.arguments}) for call in calls)
        return "\n".join(opener + line + self.closer for line in lines)

    def parse(self, scanner: Scanner, calls: Calls, tools: Tools) -> Scan[bool]:
        yield from scanner.take(*self.openers)
        text, closed = yield from scanner.gather(*filter(None, [self.closer]))
        if not closed and scanner.cut_short:
            return False
        declared = [{"function": {"name": name, "parameters": tools[name]}} for name in tools]
        try:
            parsed = self._parse(text, declared)
            found = [
                (str(call["name"]), _as_json(call["arguments"], tools.get(call["name"], {})))
                for call in (parsed if isinstance(parsed, list) else [parsed])
            ]
        except Exception:  # The parsers raise anything. The text is then content.
            return False
        return add_whole(calls, found)


def _as_python(call: PastCall) -> str:
    arguments = (
        f"{k}={to_json(v) if isinstance(v, str) else v}" for k, v in call.arguments.items()
    )
    return f"{call.name}({', '.join(arguments)})"


def _as_json(arguments: Any, parameters: json_schema.Schema) -> str:
    """A call's arguments. Some of mlx-lm's parsers make a number of any text that could be one."""
    for key, (schema, _) in json_schema.properties(parameters, parameters).items():
        is_text = json_schema.possible_types(schema, parameters) == {"string"}
        if is_text and isinstance(arguments, dict) and type(arguments.get(key)) in (int, float):
            arguments[key] = str(arguments[key])
    return json.dumps(arguments)
