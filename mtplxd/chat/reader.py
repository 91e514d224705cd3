"""The parts of a reply: thinking first, if any, then text and tool calls."""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic_core import from_json

from mtplxd.chat.calls import harmony
from mtplxd.chat.calls.schemas import Schema
from mtplxd.chat.calls.syntax import Syntax
from mtplxd.chat.deltas import Call, Content, Delta, Reasoning
from mtplxd.chat.scanner import Scanner, Step
from mtplxd.chat.text import Stops
from mtplxd.schema.conversation import FREEFORM_KEY, call_arguments
from mtplxd.schema.shapes import replace_lone_surrogates


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str
    # What the prompt did: opened the thinking, closed it, or left it to the model.
    state: Literal["open", "closed", "optional"] = "optional"
    # What some models write around the answer itself.
    wrapping: tuple[str, ...] = ()


@dataclass(frozen=True)
class Layout:
    """What one reply may hold. The reader and the grammar both follow it."""

    thinking: Thinking | None = None
    channels: bool = False  # The reply is gpt-oss's messages.
    syntax: Syntax | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)  # parameters by name
    freeform: Collection[str] = ()  # the tools that take free text
    must_call: bool = False
    single_call: bool = False
    answer: Schema | None = None

    @property
    def forced(self) -> bool:
        return self.must_call or self.answer is not None


class Reader:
    """Reads in two stages, because stop strings apply only to what follows the thinking."""

    def __init__(self, layout: Layout, stops: Stops) -> None:
        self._layout = layout
        self._stops = stops
        self._whole, self._answer = Scanner(), Scanner()
        self._stages = (self._channels() if layout.channels else self._thought(), self._rest())
        self._deltas: list[Delta] = []
        self._held: list[Call] = []  # a call of free text, until it is whole
        self._passed = 0
        self.calls = 0
        self.thinking = False
        self.answering = False
        self.done = False  # The reply ended with a call, and needs no end token.

    @property
    def released(self) -> int:
        """How many characters are certain to be part of the reply."""
        return self._passed - self._stops.withheld

    @property
    def full(self) -> bool:
        return self._layout.single_call and self.calls > 0

    def read(self, text: str) -> list[Delta]:
        self._whole.text += text
        for stage in self._stages:
            next(stage, None)
        deltas, self._deltas = self._deltas, []
        return deltas

    def finish(self, *, cut_short: bool) -> list[Delta]:
        self._whole.ended, self._whole.cut_short = True, cut_short
        next(self._stages[0], None)
        self._answer.text += self._stops.flush()
        self._answer.ended, self._answer.cut_short = True, cut_short or bool(self._stops.found)
        return self.read("")

    def begin_call(self, name: str) -> None:
        self._end_call()
        call = Call(self.calls, id=f"call_{secrets.token_hex(12)}", name=name)
        (self._held if name in self._layout.freeform else self._deltas).append(call)
        self.calls += 1
        (self._whole if self._layout.channels else self._answer).in_call = True

    def add_arguments(self, text: str) -> None:
        (self._held or self._deltas).append(Call(self.calls - 1, text))

    def _end_call(self) -> None:
        self._whole.in_call = self._answer.in_call = False
        if self._held:
            text = _free_text("".join(piece.arguments for piece in self._held))
            self._deltas.append(replace(self._held[0], arguments=text, freeform=True))
            self._held = []

    def _content(self, text: str) -> None:
        self._deltas.append(Content(text))

    def _reasoning(self, text: str) -> None:
        self._passed = self._whole.at
        self._deltas.append(Reasoning(text))

    def _pass_on(self, text: str) -> None:
        self._passed = self._whole.at
        self._answer.text += self._stops.push(text)

    def _thought(self) -> Step[None]:
        scanner = self._whole
        if thinking := self._layout.thinking:
            opened = yield from scanner.take_spaced(thinking.opener)
            if opened or thinking.state != "optional":
                yield from scanner.run(r"\n")
            if opened or thinking.state == "open":
                self.thinking = True
                yield from self._through_closer(thinking.closer)
        self.thinking, self.answering = False, True
        while (yield from scanner.through(self._pass_on, *(thinking.wrapping if thinking else ()))):
            pass

    def _through_closer(self, closer: str) -> Step[None]:
        scanner, syntax = self._whole, self._layout.syntax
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

    def _channels(self) -> Step[None]:
        scanner, layout = self._whole, self._layout
        header = harmony.Header("analysis", "") if self._starts_in_thought else None
        said = set[bool]()
        while header := header or (yield from harmony.read_header(scanner)):
            name = header.recipient.removeprefix("functions.")
            is_call = name != header.recipient or name in layout.tools
            if layout.syntax and name and is_call:
                self.thinking = False
                self._answer.text += self._stops.flush()
                next(self._stages[1], None)  # The text before the call goes out before it.
                self.begin_call(name)
                yield from layout.syntax.read(scanner, self, layout.tools)
                self._end_call()
                if self.full or (yield from scanner.peek_spaced(harmony.CALL)):
                    self.done = True
                    return
                yield from scanner.until(lambda _: None, *harmony.ENDS)
            else:
                self.thinking = header.channel == "analysis" or bool(name)
                emit = self._reasoning if self.thinking else self._pass_on
                if self.thinking in said and not scanner.exhausted:
                    emit("\n\n")
                said.add(self.thinking)
                yield from scanner.until(emit, *harmony.ENDS)
            yield from scanner.take(*harmony.ENDS[:-1])
            header = None
        self.thinking, self.answering = False, True
        while (yield from scanner.through(self._pass_on, *harmony.ENDS)):
            pass

    @property
    def _starts_in_thought(self) -> bool:
        return self._layout.thinking is not None and self._layout.thinking.state == "open"

    def _rest(self) -> Step[None]:
        layout, scanner, syntax = self._layout, self._answer, self._layout.syntax
        # Call syntax inside one of a JSON answer's strings is part of the answer.
        if (
            syntax is None
            or layout.channels
            or (layout.answer is not None and not (yield from scanner.peek_spaced(*syntax.openers)))
        ):
            yield from scanner.until(self._content)
            return
        while opener := (yield from scanner.until(self._content, *syntax.openers, trim=True)):
            start = scanner.at
            space = yield from scanner.run(r"\s")
            is_call = yield from syntax.read(scanner, self, layout.tools)
            self._end_call()
            if not is_call:
                scanner.at = start + len(space + opener)
                self._content(space + opener)
            elif self.full:
                self.done = True
                return
            else:
                yield from scanner.run(r"\n")


def _free_text(arguments: str) -> str:
    """The one string in a call's JSON, or as much of it as was written."""
    try:
        value = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        value = call_arguments(arguments)
    if not isinstance(value, dict):
        return arguments
    text = value.get(FREEFORM_KEY, next(iter(value.values()), ""))
    return replace_lone_surrogates(text) if isinstance(text, str) else arguments
