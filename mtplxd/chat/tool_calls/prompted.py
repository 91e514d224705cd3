"""Tool calling by prompt, for a model whose chat template has no place for tools."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from mtplxd.chat.json_schema import Schema, as_list
from mtplxd.chat.lark import Lark, any_of, literal
from mtplxd.chat.tool_calls.base import Tools, repeated, to_json
from mtplxd.chat.tool_calls.json_formats import Hermes
from mtplxd.schema.conversation import PastCall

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

    def __init__(self, *, listed: bool) -> None:
        super().__init__()
        self._listed = listed  # SmolLM2 is trained to put a list of calls in one tag.

    def write(self, calls: Sequence[PastCall]) -> str:
        lines = [to_json({"name": call.name, "arguments": call.arguments}) for call in calls]
        if self._listed:
            return f"<tool_call>[{', '.join(lines)}]</tool_call>"
        return "\n".join(f"<tool_call>\n{line}\n</tool_call>" for line in lines)

    def write_results(self, calls: Sequence[PastCall], results: Sequence[str], made: int) -> str:
        """Tool results as a user's message. `made` counts the calls since the user last spoke."""
        lines = []
        for call, result in zip(calls, results, strict=True):
            given = ", ".join(f"{key}={to_json(value)}" for key, value in call.arguments.items())
            given = given if len(given) <= _ARGUMENTS_SHOWN else "..."
            lines.append(f"The result of {call.name}({given}) is: {result}")
        if self._listed:
            lines.append(_GO_ON if made == 1 else _CONCLUDE)
        return "\n\n".join(lines)

    def _call_grammar(self, lark: Lark, tools: Tools, single: bool) -> str:
        return lark.rule(f'"<tool_call>" {self._inside(lark, tools, single, optional=False)}')

    def free_grammar(self, lark: Lark, tools: Tools, *, single: bool) -> str:
        """A Lark expression for any text whose calls each name a tool and follow its schema."""
        opener = self.openers[0]
        inside = self._inside(lark, tools, single, optional=True)
        return f"({lark.text_through(opener)} {inside})* {lark.text_without(opener)}?"

    def _inside(self, lark: Lark, tools: Tools, single: bool, *, optional: bool) -> str:
        """What follows the opening tag. Spacing is free, as no one form was trained."""
        named = any_of(
            rf'{literal(json.dumps(name))} {_SPACE} "," {_SPACE} "\"arguments\":" {_SPACE} '
            + lark.json(_closed(parameters), indented=True)
            for name, parameters in tools.items()
        )
        call = lark.rule(rf'"{{" {_SPACE} "\"name\":" {_SPACE} {named} {_SPACE} "}}"')
        calls = repeated(call, f'"," {_SPACE}', single=single)
        listed = f'"[" {_SPACE} {calls} {_SPACE} "]"' + (' | "[" "]"' if optional else "")
        return lark.rule(f'{_SPACE} ({call} | {listed}) {_SPACE} "</tool_call>"')


def _closed(parameters: Schema) -> Schema:
    """The schema without unlisted arguments, which small models invent and no tool takes."""
    listed, required = parameters.get("properties"), as_list(parameters.get("required"))
    if not isinstance(listed, dict) or parameters.keys() & {"anyOf", "oneOf", "allOf", "$ref"}:
        return parameters
    complete = all(isinstance(name, str) and name in listed for name in required)
    return {"additionalProperties": not complete, **parameters}
