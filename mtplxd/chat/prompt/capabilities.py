"""A chat template's capabilities, found by rendering sample conversations."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mtplxd.chat.output.text_parser import ThinkingTags
from mtplxd.chat.tool_calls import harmony
from mtplxd.chat.tool_calls.base import CallFormat
from mtplxd.chat.tool_calls.detection import detect_format
from mtplxd.schema.model import Capability

Message = dict[str, Any]
Sample = Callable[..., str]  # renders messages, tools and variables, and gives "" if that fails

EFFORTS = ("low", "medium", "high", "xhigh", "max")

_THINKING = (
    ThinkingTags("<|channel>thought", "<channel|>"),
    ThinkingTags("[THINK]", "[/THINK]"),
    ThinkingTags(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        wrapping=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ),
    ThinkingTags("<think>", "</think>"),
)


def _says(role: str, content: str, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def _tool(key: dict[str, Any]) -> Message:
    parameters = {"type": "object", "properties": {"key": key}, "required": ["key"]}
    function = {"name": "DECLARED", "description": "A sample.", "parameters": parameters}
    return {"type": "function", "function": function}


_SYSTEM, _USER = _says("system", "RULES"), _says("user", "QUESTION")
_REPLY, _AGAIN = _says("assistant", "REPLY"), _says("user", "FOLLOWUP")
_CHAT = [_USER, _REPLY, _AGAIN]
_TOOL = _tool({"type": "integer", "description": "A sample."})


def _exchange(arguments: object, names: Sequence[str] = ("CALLED",), **said: str) -> list[Message]:
    calls = [
        {"id": f"sample12{i}", "type": "function", "function": {"name": n, "arguments": arguments}}
        for i, n in enumerate(names)
    ]
    results = [_says("tool", "RESULT", tool_call_id=call["id"], name="f") for call in calls]
    return [_USER, _says("assistant", "", tool_calls=calls) | said, *results]


@dataclass(frozen=True)
class TemplateCapabilities:
    """What a chat template puts in a prompt, and in which form."""

    system: bool
    later_system: bool
    calls: bool
    results: bool
    arguments_as_object: bool
    several_calls: bool
    text_before_calls: bool
    user_after_result: bool
    tools: bool
    typed_tools: bool  # A parameter's `type` is shown, and not its whole schema.
    nested_tools: bool  # The fields and choices inside a parameter are shown.
    call_format: CallFormat | None
    thinking: ThinkingTags | None
    channels: bool  # gpt-oss's Harmony format
    efforts: Sequence[str]
    reply_prefix: str  # between the end of a prompt and the text of a reply that does not think
    sample_chat: str  # a question, a reply, and a second question
    sample_tool_loop: str  # a question, a call, and its result

    def offered(self) -> list[Capability]:
        return _offered(tools=self.call_format is not None, thinking=self.thinking is not None)


def offered_by_source(source: str) -> list[Capability]:
    """What `offered` will say, judged by the template's text: a tokenizer takes long to load."""
    tags = [tag for each in _THINKING for tag in (each.opener, each.closer)]
    thinking = any(tag in source for tag in (*tags, "<|channel|>", ":think>", "<think:"))
    tools = re.search(r"\btools\b|tool_calls", source) is not None
    return _offered(tools=tools, thinking=thinking) if source else []


def _offered(*, tools: bool, thinking: bool) -> list[Capability]:
    has: dict[Capability, bool] = {"chat": True, "tools": tools, "thinking": thinking}
    return [name for name in has if has[name]]


def probe(sample: Sample, source: str, tokenizer: Any, *, replaced: bool) -> TemplateCapabilities:
    """If the template was `replaced`, what mlx-lm inferred from the checkpoint's does not hold."""
    as_object, as_string = (sample(_exchange(a), [_TOOL]) for a in ({"key": 1}, '{"key": 1}'))
    # A template that expects a string fails on an object, or prints it as Python would.
    takes_object = "CALLED" not in as_string or (
        "CALLED" in as_object and "{'key'" not in as_object
    )
    tool_loop = as_object if takes_object else as_string
    arguments = {"key": 1} if takes_object else '{"key": 1}'

    declaration = sample([_USER], [_TOOL])
    parses = not replaced or (tokenizer.tool_call_start or "\0") in tool_loop
    shown = declaration + (tool_loop or source)
    calls = detect_format(shown, tokenizer if parses else None)
    asked, chat = sample([_USER]) or "\0", sample(_CHAT)
    reminded = sample([_SYSTEM, _USER, _REPLY, _says("system", "REMINDER"), _AGAIN])
    spoken = sample(_exchange(arguments, content="SAID", reasoning_content="THOUGHT"), [_TOOL])
    interrupted = sample([*_exchange(arguments), _AGAIN], [_TOOL])
    twice = sample([*_exchange(arguments), *_exchange(arguments)[1:]], [_TOOL])
    as_user = [*_exchange(arguments)[:2], _says("user", "RESULT")]
    opener = calls.openers[0] if calls and calls.openers[0] not in declaration else "CALLED"
    channels = harmony.ANSWER in chat
    union = _tool({"anyOf": [{"const": "OPTION"}, {"type": "null"}]})
    nested = _tool({"type": "object", "properties": {"INNER": {"type": "string"}}})
    efforts = (EFFORTS[:3] if channels else EFFORTS) if "reasoning_effort" in source else ()
    thinking = _find_thinking(source, tokenizer, channels)
    thought = spoken + sample([_USER, _REPLY | {"reasoning_content": "THOUGHT"}])
    if thinking and (channels or f"THOUGHT{thinking.closer}" in thought):
        thinking = replace(thinking, gap="")
    return TemplateCapabilities(
        # Mistral Nemo's moves the system message to the last question, and drops it in a tool loop.
        system="RULES" in sample([_SYSTEM, *_CHAT]).partition("REPLY")[0],
        # A template that gathers system messages at the top would spoil the prefix cache.
        later_system="RULES" in reminded and "REMINDER" in reminded.partition("REPLY")[2],
        # DeepSeek R1's writes the opener only for the first turn of calls.
        calls="CALLED" in tool_loop and not 0 < twice.count(opener) == tool_loop.count(opener),
        # SmolLM3's writes a result just as it would a user's words.
        results="RESULT" in tool_loop and tool_loop != sample(as_user, [_TOOL]),
        arguments_as_object=takes_object,
        several_calls="SECOND" in sample(_exchange(arguments, ("CALLED", "SECOND")), [_TOOL]),
        text_before_calls="SAID" in spoken.partition("CALLED")[0] or not calls,
        user_after_result=_closes_result(interrupted, chat, sample(_CHAT, [_TOOL])),
        tools="DECLARED" in declaration,
        typed_tools=not re.search(r'"anyOf".*OPTION', sample([_USER], [union]), re.DOTALL),
        nested_tools="INNER" in sample([_USER], [nested]),
        call_format=calls,
        thinking=thinking,
        channels=channels,
        efforts=[e for e in efforts if sample([_USER], enable_thinking=True, reasoning_effort=e)],
        reply_prefix=chat[len(asked) :].partition("REPLY")[0] if chat.startswith(asked) else "",
        sample_chat=chat,
        sample_tool_loop=tool_loop,
    )


def _closes_result(interrupted: str, *chats: str) -> bool:
    """Whether a user's turn opens after a result as it does after a reply."""

    def between(text: str, first: str) -> str:
        return text.partition(first)[2].partition("FOLLOWUP")[0].strip()

    after_result = between(interrupted, "RESULT")
    return "FOLLOWUP" in interrupted and any(
        chat and after_result.endswith(between(chat, "REPLY")) for chat in chats
    )


def _find_thinking(source: str, tokenizer: Any, channels: bool) -> ThinkingTags | None:
    if channels:
        return ThinkingTags(harmony.THOUGHT, harmony.NEXT)
    if named := re.search(r"<(\w+:think|think:\w+)>", source):
        return ThinkingTags(named[0], f"</{named[1]}>")
    if tokenizer.has_thinking:
        markers = tuple(tokenizer.structural_markers)
        return ThinkingTags(tokenizer.think_start, tokenizer.think_end, wrapping=markers)
    if found := next((t for t in _THINKING if t.closer in source or t.opener in source), None):
        return found
    # Magistral is told to think by its system prompt, and its template may not say so.
    added = tokenizer.get_added_vocab()
    return next((t for t in _THINKING if t.opener in added and t.closer in added), None)
