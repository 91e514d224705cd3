"""Tools for a model whose template has no place for them: they go into the system message."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mtplxd.chat.calls.json_arguments import Hermes
from mtplxd.chat.calls.schemas import Schema, as_list
from mtplxd.chat.calls.syntax import Tools, Written, one_or_more
from mtplxd.chat.lark import NEWLINE, Lark, any_of, literal

_SPACE = r"/[ \n]{1,9}/?"
_ARGUMENTS_SHOWN = 100  # characters
# SmolLM2 was trained on one round of calls, and left to itself it repeats them for ever. After two
# it follows the pattern more than the words, so those get firmer.
_GO_ON = "Make the next call, or if you have all you need, answer in a sentence."
_CONCLUDE = (
    "Write the final answer as a sentence, without a tool call. "
    "Only if a step is still missing, call the function for it."
)


def describe_tools(declared: Sequence[Mapping[str, Any]], example: str) -> str:
    """`example` is a call of `tool_name`, as the model is to write it."""
    return (
        "You can call functions to answer the user. These are the functions:\n"
        f"<tools>{json.dumps(declared, ensure_ascii=False)}</tools>\n\n"
        "To call a function, reply in exactly this format, with arguments of the right types:\n"
        f"{example}\n"
        "If a call needs the result of another, make only the first call for now.\n"
        "You will then be given the result. When you need no more calls, answer in plain text."
    )


@dataclass(frozen=True)
class Prompted(Hermes):
    """Calls as JSON in `<tool_call>`. SmolLM2 is trained to put a list of them in one tag."""

    listed: bool = False

    def write(self, calls: Written) -> str:
        lines = [json.dumps({"name": n, "arguments": a}, ensure_ascii=False) for n, a in calls]
        if self.listed:
            return f"<tool_call>[{', '.join(lines)}]</tool_call>"
        return "\n".join(f"<tool_call>\n{line}\n</tool_call>" for line in lines)

    def report(self, calls: Written, results: Sequence[str], made: int) -> str:
        """Results in a user's words. `made` counts the calls since the user last spoke."""
        lines = []
        for (name, arguments), result in zip(calls, results, strict=True):
            given = ", ".join(
                f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in arguments.items()
            )
            given = given if len(given) <= _ARGUMENTS_SHOWN else "..."
            lines.append(f"The result of {name}({given}) is: {result}")
        if self.listed:
            lines.append(_GO_ON if made == 1 else _CONCLUDE)
        return "\n\n".join(lines)

    def grammar(self, lark: Lark, tools: Tools, *, single: bool) -> str:
        call = lark.rule(f'"<tool_call>" {self._inside(lark, tools, single, optional=False)}')
        return one_or_more(call, NEWLINE, single=single)

    def free_grammar(self, lark: Lark, tools: Tools, *, single: bool) -> str:
        """Any text, in which each call names a tool and follows its schema."""
        opener = self.openers[0]
        inside = self._inside(lark, tools, single, optional=True)
        return f"({lark.text_through(opener)} {inside})* {lark.text_without(opener)}?"

    def _inside(self, lark: Lark, tools: Tools, single: bool, *, optional: bool) -> str:
        """Models that were not trained on one layout get some room for their own."""
        named = any_of(
            rf'{literal(json.dumps(name))} {_SPACE} "," {_SPACE} "\"arguments\":" {_SPACE} '
            + lark.json(_closed(parameters), indented=True)
            for name, parameters in tools.items()
        )
        call = lark.rule(rf'"{{" {_SPACE} "\"name\":" {_SPACE} {named} {_SPACE} "}}"')
        calls = one_or_more(call, f'"," {_SPACE}', single=single)
        listed = f'"[" {_SPACE} {calls} {_SPACE} "]"' + (' | "[" "]"' if optional else "")
        return lark.rule(f'{_SPACE} ({call} | {listed}) {_SPACE} "</tool_call>"')


def _closed(parameters: Schema) -> Schema:
    """A small model invents arguments, which JSON Schema allows by default and no tool takes."""
    listed, required = parameters.get("properties"), as_list(parameters.get("required"))
    if not isinstance(listed, dict) or parameters.keys() & {"anyOf", "oneOf", "allOf", "$ref"}:
        return parameters
    complete = all(isinstance(name, str) and name in listed for name in required)
    return {"additionalProperties": not complete, **parameters}
