"""gpt-oss's Harmony format: a reply is messages, whose headers name a channel or a tool to call."""

import re
from collections.abc import Sequence

from mtplxd.chat.scanner import Scan, Scanner
from mtplxd.chat.tool_calls.base import NAME_CHARACTER, CallFormat, Calls, Tools
from mtplxd.chat.tool_calls.json_formats import parse_json

START, BODY, END, CALL = "<|start|>", "<|message|>", "<|end|>", "<|call|>"
ENDS = (END, CALL, "<|return|>", START)
NEXT = f"{END}{START}assistant"
THOUGHT, PREAMBLE, ANSWER = (f"<|channel|>{c}{BODY}" for c in ("analysis", "commentary", "final"))
# A Lark expression for the header of an answer that follows a schema.
JSON_HEADER = f'"<|channel|>final" " <|constrain|>json"? "{BODY}"'


def parse_header(scanner: Scanner) -> Scan[tuple[str, str] | None]:
    """The next message's channel and recipient, or None if no header comes next."""
    if not (yield from scanner.peek_spaced(START, "<|channel|>", "to=", BODY)):
        return None
    header, complete = yield from scanner.gather(BODY)
    channel = re.search(r"<\|channel\|>(\w+)", header)
    recipient = re.search(f"to=({NAME_CHARACTER}+)", header) if complete else None
    return channel[1] if channel else "final", recipient[1] if recipient else ""


class Harmony(CallFormat):
    """gpt-oss's calls. `TextParser` takes the header, so parsing starts at the arguments."""

    openers = (" to=",)
    closer = CALL
    markup = f"{NEXT}{THOUGHT}<|constrain|>"
    frame = ("<|channel|>commentary to=functions.", "", "")
    # The recipient may also come before the channel, as the template writes it.
    label = f'"<|channel|>commentary"? " " "<|constrain|>"? "json{BODY}"'
    separator = None

    def _triggers(self) -> Sequence[str]:
        return ("to=functions.",)

    def parse(self, scanner: Scanner, calls: Calls, tools: Tools) -> Scan[bool]:
        yield from parse_json(scanner, calls.add_arguments, *ENDS)
        return True
