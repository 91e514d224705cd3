"""gpt-oss writes a reply as messages. Each one's header names a channel, or a tool to call."""

import re
from dataclasses import dataclass

from mtplxd.chat.calls.json_arguments import read_json
from mtplxd.chat.calls.syntax import NAME_CHARACTER, Calls, Tools
from mtplxd.chat.lark import Lark, any_of, literal
from mtplxd.chat.scanner import Scanner, Step

START, BODY, END, CALL = "<|start|>", "<|message|>", "<|end|>", "<|call|>"
ENDS = (END, CALL, "<|return|>", START)
NEXT = f"{END}{START}assistant"
THOUGHT, PREAMBLE, ANSWER = (f"<|channel|>{c}{BODY}" for c in ("analysis", "commentary", "final"))
MARKUP = f"{NEXT}{THOUGHT}<|constrain|>"


@dataclass(frozen=True)
class Header:
    channel: str
    recipient: str


def read_header(scanner: Scanner) -> Step[Header | None]:
    """None if no header comes next."""
    if not (yield from scanner.peek_spaced(START, "<|channel|>", "to=", BODY)):
        return None
    pieces: list[str] = []
    complete = yield from scanner.through(pieces.append, BODY)
    header = "".join(pieces)
    channel = re.search(r"<\|channel\|>(\w+)", header)
    recipient = re.search(f"to=({NAME_CHARACTER}+)", header) if complete else None
    return Header(channel[1] if channel else "final", recipient[1] if recipient else "")


def answer_grammar(answer: str) -> str:
    return f'"<|channel|>final" " <|constrain|>json"? {literal(BODY)} {answer}'


class Harmony:
    """The reader follows the headers, so this starts at a call's arguments."""

    openers = (" to=",)
    closer = CALL
    markup = MARKUP

    def read(self, scanner: Scanner, calls: Calls, tools: Tools) -> Step[bool]:
        yield from read_json(scanner, calls.add_arguments, *ENDS)
        return True

    def grammar(self, lark: Lark, tools: Tools, *, single: bool) -> str:
        """Always a single call, which ends the turn."""
        named = any_of(
            f"{literal(f'{name} <|constrain|>json{BODY}')} {lark.json(parameters)}"
            for name, parameters in tools.items()
        )
        return f'"<|channel|>commentary to=functions." {named}'
