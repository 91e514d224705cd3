"""A reply in each call format, and the `ReplyFormat` that parses it."""

from mtplxd.chat.output.text_parser import ReplyFormat, ThinkingTags
from mtplxd.chat.tool_calls.detection import detect_format
from mtplxd.chat.tool_calls.harmony import Harmony
from mtplxd.chat.tool_calls.xml_formats import MiniMax3
from tests.support.chat import FAMILIES

_VALUES = {"key": 'a "b"\n<c>', "lines": [1, {"x": None}], "number": 7}
_JSON = '{"key": "a\\u00e9", "lines": [1, {"x": null}]}'
_TAG = MiniMax3.TAG
_PROPERTIES = {"key": {"type": "string"}, "lines": {"type": "array"}, "number": {"type": "integer"}}
_TOOLS = {"CALLED": {"type": "object", "properties": _PROPERTIES}, "now": {"type": "object"}}

# A format is recognised by its call of CALLED.
_CALLS = [
    *(family.calls(("CALLED", _VALUES), ("now", {})) for family in FAMILIES.values()),
    "<|channel|>analysis<|message|>Hm<|end|>"
    f"<|start|>assistant to=functions.CALLED<|message|>{_JSON}",
    f"<|tool_calls_section_begin|><|tool_call_begin|>functions.CALLED:0"
    f"<|tool_call_argument_begin|>{_JSON}<|tool_call_end|><|tool_calls_section_end|>",
    f"[TOOL_CALLS]CALLED[CALL_ID]a1[ARGS]{_JSON}[TOOL_CALLS]now[ARGS]{{}}",
    f'[TOOL_CALLS][{{"name": "CALLED", "arguments": {_JSON}}}]',
    '<calls><invoke name="CALLED"><parameter name="number">7</parameter></invoke></calls>',
    f'{_TAG}tool_call>{_TAG}invoke name="CALLED">{_TAG}lines>{_TAG}item>1{_TAG}/item>{_TAG}/lines>'
    f"{_TAG}/invoke>{_TAG}/tool_call>",
    f'{{"name": "CALLED", "parameters": {_JSON}}}; <function=now>{{}}</function>'
    '<|python_tag|>[CALLED(key="a", lines=[1, {"x": None}], number=-7)]',
]


def _case(calls):
    call_format = detect_format(calls, None)
    assert call_format, calls
    if isinstance(call_format, Harmony):
        return ReplyFormat(channels=True, calls=call_format, tools=_TOOLS), calls
    reply = ReplyFormat(
        thinking=ThinkingTags("<think>", "</think>"), calls=call_format, tools=_TOOLS
    )
    return reply, f"<think>Hm</think>Sure. {calls}"


FORMATS, REPLIES = zip(*map(_case, _CALLS), strict=True)
