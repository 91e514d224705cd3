"""Tool calling by prompt, for a model whose chat template has no place for tools."""

from collections.abc import Mapping, Sequence
from typing import Any

from mtplxd.chat.lark import Lark, literal
from mtplxd.chat.tool_calls.base import Tools, to_json
from mtplxd.chat.tool_calls.json_formats import Hermes


def describe_tools(declared: Sequence[Mapping[str, Any]], example: str) -> str:
    """The system message that lists the tools. `example` is a call in the format to use."""
    return (
        "You can call functions to answer the user. These are the functions:\n"
        f"<tools>{to_json(declared)}</tools>\n\n"
        "To call a function, reply in exactly this format, with arguments of the right types:\n"
        f"{example}\n"
        "If a call needs the result of another, make only the first call for now.\n"
        "You will then be given the result. When you need no more calls, answer in plain text."
    )


class Prompted(Hermes):
    """Calls as JSON in `<tool_call>`, which the system message teaches to the model."""

    def _call_grammar(self, lark: Lark, tools: Tools, single: bool) -> str:
        return lark.rule(f"{literal(self.openers[0])} {self._inside(lark, tools, single)}")
