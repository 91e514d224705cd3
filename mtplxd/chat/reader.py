"""The parts of a reply: thinking first, if any, then text and tool calls."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from mtplxd.chat.calls.schemas import Schema
from mtplxd.chat.calls.syntax import Syntax
from mtplxd.chat.deltas import Call, Content, Delta, Reasoning
from mtplxd.chat.scanner import Scanner, Step


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str
    # What the prompt did: opened the thinking, closed it, or left it to the model.
    state: Literal["open", "closed", "optional"] = "optional"


@dataclass(frozen=True)
class Layout:
    """What one reply may hold. The reader and the grammar both follow it."""

    thinking: Thinking | None = None
    syntax: Syntax | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)  # parameters by name
    must_call: bool = False
    single_call: bool = False
    answer: Schema | None = None


class Reader:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._scanner = Scanner()
        self._deltas: list[Delta] = []
        self._reading = self._reply()
        self.calls = 0
        self.done = False

    def read(self, text: str) -> list[Delta]:
        self._scanner.text += text
        self.done = next(self._reading, True) is True
        deltas, self._deltas = self._deltas, []
        return deltas

    def finish(self, text: str, *, cut_short: bool) -> list[Delta]:
        self._scanner.ended, self._scanner.cut_short = True, cut_short
        return self.read(text)

    def begin_call(self, name: str) -> None:
        self._deltas.append(Call(self.calls, id=f"call_{secrets.token_hex(12)}", name=name))
        self.calls += 1
        self._scanner.in_call = True

    def add_arguments(self, text: str) -> None:
        self._deltas.append(Call(self.calls - 1, text))

    def _content(self, text: str) -> None:
        self._deltas.append(Content(text))

    def _reasoning(self, text: str) -> None:
        self._deltas.append(Reasoning(text))

    def _reply(self) -> Step[None]:
        layout, scanner = self._layout, self._scanner
        if thinking := layout.thinking:
            opened = yield from scanner.take_spaced(thinking.opener)
            if opened or thinking.state != "optional":
                yield from scanner.run(r"\n")
            if opened or thinking.state == "open":
                yield from self._thought(thinking.closer)
        if layout.syntax:
            yield from self._text_and_calls(layout.syntax)
        else:
            yield from scanner.until(self._content)

    def _thought(self, closer: str) -> Step[None]:
        scanner, syntax = self._scanner, self._layout.syntax
        openers = syntax.openers if syntax else ()
        marker = yield from scanner.until(self._reasoning, closer, *openers, trim=True)
        if syntax and marker in openers:
            # Models sometimes forget to stop thinking before a call. It counts if it ends the turn.
            start, rest = scanner.at, list[str]()
            closed = yield from scanner.until(rest.append, closer)
            scanner.at = start
            if not (closed or scanner.cut_short) and "".join(rest).rstrip().endswith(syntax.closer):
                return
            yield from scanner.until(self._reasoning, closer, trim=True)
        yield from scanner.take_spaced(closer)
        yield from scanner.run(r"\n")

    def _text_and_calls(self, syntax: Syntax) -> Step[None]:
        layout, scanner = self._layout, self._scanner
        if layout.answer is not None:
            start = scanner.at
            is_call = yield from scanner.take_spaced(*syntax.openers)
            scanner.at = start
            if not is_call:
                # Call syntax inside one of the answer's strings is part of the answer.
                yield from scanner.until(self._content)
        while opener := (yield from scanner.until(self._content, *syntax.openers, trim=True)):
            start = scanner.at
            space = yield from scanner.run(r"\s")
            if not (yield from syntax.read(scanner, self, layout.tools)):
                scanner.at = start + len(space + opener)
                self._content(space + opener)
            elif layout.single_call:
                return
            else:
                scanner.in_call = False
                yield from scanner.run(r"\n")
