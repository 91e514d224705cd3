"""Messages as agents send them, reshaped so that a chat template neither refuses nor drops any."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mtplxd.schema.requests import Message, ToolCall

Turn = dict[str, Any]


@dataclass(frozen=True)
class Abilities:
    """What a template puts in the prompt."""

    system: bool
    later_system: bool
    calls: bool
    results: bool
    arguments_as_object: bool


def fit(messages: Sequence[Message], can: Abilities) -> list[Turn]:
    """Each turn depends only on those before it, so a growing history keeps its cached prefix."""
    turns: list[Turn] = []
    called: dict[str, str] | None = None  # names by id, while results may follow
    for message in messages:
        text = "\n".join(part.text for part in message.content)
        if message.role in ("tool", "function"):
            turns.append(_result(message, text, called if can.results else None))
            continue
        called = None
        if message.role == "assistant":
            turns.append(_assistant(message, text, can))
            if message.tool_calls:
                called = {call.id: call.function.name for call in message.tool_calls}
        elif message.role == "user":
            turns.append({"role": "user", "content": text})
        elif len(turns) == 1 and turns[0]["role"] == "system":
            turns[0]["content"] += "\n\n" + text
        else:
            shown = can.later_system if turns else can.system
            turns.append({"role": "system" if shown else "user", "content": text})
    return turns


def strictly(turns: Sequence[Turn]) -> list[Turn]:
    """For the strictest templates: the user speaks first, and nobody twice in a row."""
    fitted: list[Turn] = []
    for index, original in enumerate(turns):
        turn = _with_short_ids(original)
        if turn["role"] == "system" and index > 0:
            turn["role"] = "user"
        last = fitted[-1] if fitted else {"role": "system"}
        if last["role"] == "system" and turn["role"] == "assistant":
            fitted.append({"role": "user", "content": ""})
        if fitted and last["role"] == turn["role"] != "tool" and "tool_calls" not in last:
            last |= turn | {"content": f"{last['content']}\n\n{turn['content']}"}
        else:
            fitted.append(turn)
    if fitted[-1]["role"] == "system":
        fitted.append({"role": "user", "content": ""})
    return fitted


def _assistant(message: Message, text: str, can: Abilities) -> Turn:
    turn: Turn = {"role": "assistant", "content": text}
    if message.reasoning_content:
        turn["reasoning_content"] = message.reasoning_content
    calls = [_call(call, can.arguments_as_object) for call in message.tool_calls]
    if calls and can.calls:
        turn["tool_calls"] = calls
    elif calls:
        lines = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
        turn["content"] = "\n".join(filter(None, [text, *lines]))
    return turn


def _call(call: ToolCall, as_object: bool) -> Turn:
    arguments = call.function.arguments
    if isinstance(arguments, str):
        # A call that was cut short or malformed is shown as it stands.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments or "{}")
    if not isinstance(arguments, dict):
        arguments = {} if arguments is None else {"arguments": arguments}
    function = {
        "name": call.function.name,
        "arguments": arguments if as_object else json.dumps(arguments, ensure_ascii=False),
    }
    return {"id": call.id, "type": "function", "function": function}


def _result(message: Message, text: str, called: dict[str, str] | None) -> Turn:
    if called is None:
        return {"role": "user", "content": f"Tool result:\n{text}"}
    name = called.get(message.tool_call_id, message.name)
    return {"role": "tool", "content": text, "tool_call_id": message.tool_call_id, "name": name}


def _with_short_ids(turn: Turn) -> Turn:
    """Mistral's templates want nine letters or digits."""

    def short(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    turn = dict(turn)
    if "tool_call_id" in turn:
        turn["tool_call_id"] = short(turn["tool_call_id"])
    if "tool_calls" in turn:
        turn["tool_calls"] = [call | {"id": short(call["id"])} for call in turn["tool_calls"]]
    return turn
