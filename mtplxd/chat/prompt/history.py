"""A conversation's turns as `messages`, reshaped so that a template neither refuses nor drops any.

What a turn becomes does not depend on later replies, so a growing history keeps its cached prefix.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from mtplxd.chat.escaping import MARK
from mtplxd.chat.prompt.capabilities import Message, TemplateCapabilities
from mtplxd.chat.tool_calls.base import CallFormat, to_json
from mtplxd.chat.tool_calls.json_formats import Kimi
from mtplxd.schema.conversation import PastCall, Turn

# A result in a user's turn, as the models that call in `<tool_call>` are trained to read it.
RESULT = "<tool_response>\n{}\n</tool_response>"
_NO_RESULT = "[The call has no result.]"


def with_name(turn: Turn) -> Turn:
    """The turn with its speaker's name before its text, as few templates have a place for one."""
    named = turn.name and turn.text and turn.role != "tool"
    return replace(turn, text=f"{turn.name}: {turn.text}") if named else turn


def join_replies(turns: Sequence[Turn]) -> list[Turn]:
    """One turn for each reply, though Responses sends its thinking, text and calls as items."""
    joined: list[Turn] = []
    for turn in turns:
        if joined and joined[-1].role == turn.role == "assistant":
            last = joined.pop()
            text, reasoning = (
                "\n\n".join(filter(None, both))
                for both in ((last.text, turn.text), (last.reasoning, turn.reasoning))
            )
            if last.calls and not turn.calls:  # The text came after the calls, and stays there.
                joined += [last, turn]
            else:
                joined.append(Turn("assistant", text, reasoning, last.calls + turn.calls))
        else:
            joined.append(turn)
    return joined


def to_messages(
    turns: Sequence[Turn], can: TemplateCapabilities, writer: CallFormat
) -> tuple[list[Message], list[str]]:
    """A template's `messages`, and the texts before calls that the template would drop or misplace.

    Each such text's call has a name that starts with MARK. Where the template has no place for
    calls at all, `writer` puts them in the assistant's text.
    """
    messages: list[Message] = []
    preambles: list[str] = []
    numbers = count()
    for turn, results in _with_results(turns):
        if turn.calls and can.calls:
            if isinstance(can.call_format, Kimi):
                calls = (replace(c, id=f"functions.{c.name}:{next(numbers)}") for c in turn.calls)
                turn = replace(turn, calls=tuple(calls))
            messages += _call_messages(turn, results, can, preambles)
        elif turn.calls:
            text = "\n".join(filter(None, [turn.text, writer.write(turn.calls)]))
            messages.append(_assistant(replace(turn, text=text)))
            messages += _result_messages(turn.calls, results, can)
        elif turn.role == "assistant":
            messages.append(_assistant(turn))
        elif turn.role == "system" and [m["role"] for m in messages[:2]] == ["system"]:
            messages[0]["content"] += "\n\n" + turn.text
        elif turn.role == "system" and (can.later_system if messages else can.system):
            _add(messages, {"role": "system", "content": turn.text}, can)
        elif turn.role == "tool":
            _add(messages, _as_user([f"{turn.name}: {turn.text}" if turn.name else turn.text]), can)
        else:
            _add(messages, {"role": "user", "content": turn.text}, can)
    return messages, preambles


def _with_results(turns: Sequence[Turn]) -> Iterator[tuple[Turn, list[str]]]:
    """Each turn, with one result for each of its calls, in their order. Other results stay put."""
    taken: set[int] = set()
    for index, turn in enumerate(turns):
        if index in taken:
            continue
        results: dict[int, str] = {}
        places: dict[str, list[int]] = {}
        for place, call in reversed(list(enumerate(turn.calls))):
            places.setdefault(call.id, []).append(place)
        unmatched, adjacent = [], True
        for at in range(index + 1, len(turns) if turn.calls else 0):
            later = turns[at]
            if later.calls:
                break
            adjacent = adjacent and later.role == "tool"
            if later.role == "tool" and places.get(later.call_id) and (adjacent or later.call_id):
                results[places[later.call_id].pop()] = later.text
                taken.add(at)
            elif adjacent:
                unmatched.append(at)
        unanswered = [place for place in range(len(turn.calls)) if place not in results]
        for place, at in zip(unanswered, unmatched, strict=False):
            results[place] = turns[at].text
            taken.add(at)
        yield turn, [results.get(place, _NO_RESULT) for place in range(len(turn.calls))]


def _add(messages: list[Message], message: Message, can: TemplateCapabilities) -> None:
    if messages and messages[-1]["role"] == "tool" and not can.user_after_result:
        messages.append({"role": "assistant", "content": ""})
    messages.append(message)


def _call_messages(
    turn: Turn, results: list[str], can: TemplateCapabilities, preambles: list[str]
) -> Iterator[Message]:
    size = len(turn.calls) if can.several_calls else 1
    for start in range(0, len(turn.calls), size):
        calls, answers = turn.calls[start : start + size], results[start : start + size]
        said = turn if start == 0 else Turn("assistant")
        written = [_call(call, can.arguments_as_object) for call in calls]
        if said.text and not can.text_before_calls:
            preambles.append(said.text)
            written[0]["function"]["name"] = f"{MARK}{len(preambles)}{MARK}{calls[0].name}"
            said = replace(said, text="")
        yield _assistant(said) | {"tool_calls": written}
        yield from _result_messages(calls, answers, can)


def _result_messages(
    calls: Sequence[PastCall], results: Sequence[str], can: TemplateCapabilities
) -> list[Message]:
    if not can.results:
        return [_as_user(results)]
    return [
        {"role": "tool", "content": text, "tool_call_id": call.id, "name": call.name}
        for call, text in zip(calls, results, strict=True)
    ]


def _assistant(turn: Turn) -> Message:
    message: Message = {"role": "assistant", "content": turn.text}
    return message | {"reasoning_content": turn.reasoning} if turn.reasoning else message


def _call(call: PastCall, as_object: bool) -> Message:
    arguments = call.arguments if as_object else to_json(call.arguments)
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _as_user(results: Sequence[str]) -> Message:
    return {"role": "user", "content": "\n".join(map(RESULT.format, results))}


def strict_messages(messages: Sequence[Message]) -> list[Message]:
    """Messages for the strictest templates: the user first, no role twice, and no empty reply."""
    fitted: list[Message] = []
    for index, original in enumerate(messages):
        message = _with_short_ids(original)
        if message["role"] == "system" and index > 0:
            message["role"] = "user"
        if message["role"] == "assistant" and not (message["content"] or "tool_calls" in message):
            message["content"] = "..."
        last = fitted[-1] if fitted else {"role": "system"}
        if last["role"] == "system" and message["role"] == "assistant":
            fitted.append({"role": "user", "content": ""})
        if fitted and last["role"] == message["role"] != "tool" and "tool_calls" not in last:
            last |= message | {"content": f"{last['content']}\n\n{message['content']}"}
        else:
            fitted.append(message)
    if fitted[-1]["role"] == "system":
        fitted.append({"role": "user", "content": ""})
    return fitted


def _with_short_ids(message: Message) -> Message:
    """A copy whose call ids are nine letters or digits, as Mistral's templates require."""

    def short(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    message = dict(message)
    if "tool_call_id" in message:
        message["tool_call_id"] = short(message["tool_call_id"])
    if "tool_calls" in message:
        message["tool_calls"] = [call | {"id": short(call["id"])} for call in message["tool_calls"]]
    return message
