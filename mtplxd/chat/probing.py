"""What a chat template can do, found by rendering samples and not from its name."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mtplxd.chat.calls import harmony
from mtplxd.chat.calls.families import find_syntax
from mtplxd.chat.calls.json_arguments import Kimi
from mtplxd.chat.calls.syntax import Syntax
from mtplxd.chat.history import Abilities, Message
from mtplxd.chat.reader import Thinking
from mtplxd.chat.renderer import Renderer

EFFORTS = ("low", "medium", "high", "xhigh", "max")

_THINKING = (
    Thinking("<|channel>thought", "<channel|>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        wrapping=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ),
    Thinking("<think>", "</think>"),
)


def _says(role: str, content: str, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def _tool(key: dict[str, Any]) -> Message:
    parameters = {"type": "object", "properties": {"key": key}, "required": ["key"]}
    function = {"name": "DECLARED", "description": "A sample.", "parameters": parameters}
    return {"type": "function", "function": function}


_SYSTEM, _USER = _says("system", "RULES"), _says("user", "QUESTION")
_REPLY, _AGAIN = _says("assistant", "REPLY"), _says("user", "FOLLOWUP")
_TOOL = _tool({"type": "integer", "description": "A sample."})


def _exchange(arguments: object, names: Sequence[str] = ("CALLED",), **said: str) -> list[Message]:
    calls = [
        {"id": f"sample12{i}", "type": "function", "function": {"name": n, "arguments": arguments}}
        for i, n in enumerate(names)
    ]
    results = [_says("tool", "RESULT", tool_call_id=call["id"], name="f") for call in calls]
    return [_USER, _says("assistant", "", tool_calls=calls) | said, *results]


@dataclass(frozen=True)
class Habits:
    can: Abilities
    syntax: Syntax | None
    shows_tools: bool
    reads_types: bool  # It shows a parameter's `type`, not its whole schema.
    shows_nested: bool  # It shows the fields and choices inside a parameter.
    thinking: Thinking | None
    channels: bool
    efforts: Sequence[str]
    lead: str  # between the end of a prompt and the text of a reply that does not think
    chat: str  # a question, a reply, and a second question
    tool_loop: str  # a question, a call, and its result


def probe(renderer: Renderer, tokenizer: Any, *, replaced: bool) -> Habits:
    """With a `replaced` template, what mlx-lm inferred from the checkpoint's does not hold."""
    sample = renderer.sample
    as_object, as_string = (sample(_exchange(a), [_TOOL]) for a in ({"key": 1}, '{"key": 1}'))
    # A template that expects a string fails on an object, or prints it as Python would.
    takes_object = "CALLED" not in as_string or (
        "CALLED" in as_object and "{'key'" not in as_object
    )
    tool_loop = as_object if takes_object else as_string
    arguments = {"key": 1} if takes_object else json.dumps({"key": 1})

    declaration = sample([_USER], [_TOOL])
    parses = not replaced or (tokenizer.tool_call_start or "\0") in tool_loop
    shown = declaration + (tool_loop or renderer.source)
    syntax = find_syntax(shown, tokenizer if parses else None)
    asked, chat = sample([_USER]) or "\0", sample([_USER, _REPLY, _AGAIN])
    reminded = sample([_SYSTEM, _USER, _REPLY, _says("system", "REMINDER"), _AGAIN])
    spoken = sample(_exchange(arguments, content="SAID", reasoning_content="THOUGHT"), [_TOOL])
    interrupted = sample([*_exchange(arguments), _AGAIN], [_TOOL])
    twice = sample([*_exchange(arguments), *_exchange(arguments)[1:]], [_TOOL])
    opener = syntax.openers[0] if syntax and syntax.openers[0] not in declaration else "CALLED"
    can = Abilities(
        # Mistral Nemo's moves it to the last question, and drops it in a tool loop.
        system="RULES" in sample([_SYSTEM, _USER, _REPLY, _AGAIN]).partition("REPLY")[0],
        # One that gathers system messages at the top would spoil the prefix cache.
        later_system="RULES" in reminded and "REMINDER" in reminded.partition("REPLY")[2],
        # DeepSeek R1's opens only the first turn of calls.
        calls="CALLED" in tool_loop and not 0 < twice.count(opener) == tool_loop.count(opener),
        results="RESULT" in tool_loop,
        arguments_as_object=takes_object,
        several_calls="SECOND" in sample(_exchange(arguments, ("CALLED", "SECOND")), [_TOOL]),
        text_before_calls="SAID" in spoken.partition("CALLED")[0] or not syntax,
        user_after_result=_closes_result(
            interrupted, chat, sample([_USER, _REPLY, _AGAIN], [_TOOL])
        ),
        numbered_ids=isinstance(syntax, Kimi),
    )
    channels = harmony.ANSWER in chat
    union = _tool({"anyOf": [{"const": "OPTION"}, {"type": "null"}]})
    whole_schema = re.search(r'"anyOf".*OPTION', sample([_USER], [union]), re.DOTALL)
    nested = _tool({"type": "object", "properties": {"INNER": {"type": "string"}}})
    efforts = [
        effort
        for effort in (EFFORTS[:3] if channels else EFFORTS)
        if "reasoning_effort" in renderer.source
        and sample([_USER], enable_thinking=True, reasoning_effort=effort)
    ]
    return Habits(
        can=can,
        syntax=syntax,
        shows_tools="DECLARED" in declaration,
        reads_types=not whole_schema,
        shows_nested="INNER" in sample([_USER], [nested]),
        thinking=_find_thinking(renderer.source, tokenizer, channels),
        channels=channels,
        efforts=efforts,
        lead=chat.removeprefix(asked).partition("REPLY")[0] if chat.startswith(asked) else "",
        chat=chat,
        tool_loop=tool_loop,
    )


def _closes_result(interrupted: str, *chats: str) -> bool:
    """Whether a user's turn opens after a result as it does after a reply."""

    def between(text: str, first: str) -> str:
        return text.partition(first)[2].partition("FOLLOWUP")[0].strip()

    after_result = between(interrupted, "RESULT")
    return "FOLLOWUP" in interrupted and any(
        chat and after_result.endswith(between(chat, "REPLY")) for chat in chats
    )


def _find_thinking(source: str, tokenizer: Any, channels: bool) -> Thinking | None:
    if channels:
        return Thinking(harmony.THOUGHT, harmony.NEXT)
    if named := re.search(r"<(\w+:think|think:\w+)>", source):
        return Thinking(named[0], f"</{named[1]}>")
    if tokenizer.has_thinking:
        markers = tuple(tokenizer.structural_markers)
        return Thinking(tokenizer.think_start, tokenizer.think_end, wrapping=markers)
    if found := next((t for t in _THINKING if t.closer in source or t.opener in source), None):
        return found
    # Magistral is told to think by its system prompt, and its template may not say so.
    added = tokenizer.get_added_vocab()
    return next((t for t in _THINKING if t.opener in added and t.closer in added), None)
