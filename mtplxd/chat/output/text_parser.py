"""The parser of a reply's text: thinking first, if any, then content and tool calls."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic_core import from_json

from mtplxd.chat.json_schema import Schema
from mtplxd.chat.output.deltas import Call, Content, Delta, Reasoning
from mtplxd.chat.scanner import Scan, Scanner, unfinished_marker
from mtplxd.chat.tool_calls import harmony
from mtplxd.chat.tool_calls.base import CallFormat
from mtplxd.schema.base import replace_lone_surrogates
from mtplxd.schema.conversation import FREEFORM_KEY, Answer, call_arguments


@dataclass(frozen=True)
class ThinkingTags:
    """The markers around a model's thinking."""

    opener: str
    closer: str
    # What the prompt did: opened the thinking, closed it, or left it to the model.
    state: Literal["open", "closed", "optional"] = "optional"
    # What some models write around the answer itself.
    wrapping: tuple[str, ...] = ()
    gap: str = "\n"  # between the thinking and its closer


@dataclass(frozen=True)
class ReplyFormat:
    """What one reply may hold. The parser and the grammar both follow it."""

    thinking: ThinkingTags | None = None
    channels: bool = False  # The reply is in gpt-oss's Harmony format.
    calls: CallFormat | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)  # parameters by name
    barred: Collection[str] = ()  # the tools that the model knows of, and may not call
    freeform: Collection[str] = ()  # the tools that take free text
    relaxable: Collection[str] = ()  # the tools that are not strict
    must_call: bool = False
    single_call: bool = False
    answer: Answer | None = None

    @property
    def forced(self) -> bool:
        return self.must_call or self.answer is not None


class StopStrings:
    """A filter that passes text on up to the first stop string, or with `keep` through it."""

    def __init__(self, strings: Sequence[str], *, keep: bool = False) -> None:
        self._strings, self._keep = strings, keep
        self._held = ""
        self.found: str | None = None
        self.withheld = 0  # characters, for now or for good

    def push(self, new: str) -> str:
        """Take text, and return what is now certain to be part of the reply."""
        self.withheld += len(new)
        if self.found:
            return ""
        text = self._held + new
        hits = [(at + len(stop), at) for stop in self._strings if (at := text.find(stop)) >= 0]
        if hits:
            after, start = min(hits)
            self.found, end = text[start:after], after if self._keep else start
        else:
            end = unfinished_marker(text, self._strings)
        self._held = "" if hits else text[end:]
        self.withheld -= end
        return text[:end]

    def flush(self) -> str:
        text, self._held = self._held, ""
        self.withheld -= len(text)
        return text


class TextParser:
    """A streaming parser in two stages, because stop strings apply only after the thinking."""

    def __init__(self, reply: ReplyFormat, stops: StopStrings) -> None:
        self._reply = reply if reply.tools else replace(reply, calls=None)
        self.stops = stops
        self._whole, self._answer = Scanner(), Scanner()
        first_stage = self._harmony_messages if reply.channels else self._thinking_first
        self._stages = (first_stage(), self._content_and_calls())
        self._deltas: list[Delta] = []
        self._held: list[Call] = []  # a call of free text, until it is whole
        self._passed = 0  # characters that the first stage has dealt with
        self.num_calls = 0
        self.thinking = False  # The latest text is thinking.
        self.answering = False  # No more thinking can come.
        self.done = False  # The reply ended with a call, and needs no end token.

    @property
    def released(self) -> int:
        """How many characters are certain to be part of the reply."""
        return self._passed - self.stops.withheld

    @property
    def full(self) -> bool:
        return self._reply.single_call and self.num_calls > 0

    def feed(self, text: str) -> list[Delta]:
        self._whole.text += text
        for stage in self._stages:
            next(stage, None)
        deltas, self._deltas = self._deltas, []
        return deltas

    def finish(self, *, cut_short: bool) -> list[Delta]:
        self._whole.ended, self._whole.cut_short = True, cut_short
        next(self._stages[0], None)
        self._answer.text += self.stops.flush()
        self._answer.ended, self._answer.cut_short = True, cut_short or bool(self.stops.found)
        return self.feed("")

    def begin_call(self, name: str) -> None:
        self._end_call()
        call = Call(self.num_calls, id=f"call_{secrets.token_hex(12)}", name=name)
        (self._held if name in self._reply.freeform else self._deltas).append(call)
        self.num_calls += 1
        (self._whole if self._reply.channels else self._answer).in_call = True

    def add_arguments(self, text: str) -> None:
        (self._held or self._deltas).append(Call(self.num_calls - 1, text))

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
        self._answer.text += self.stops.push(text)

    def _pass_on_rest(self, *dropped: str) -> Scan[None]:
        """Give the second stage all the text from here on, except these markers."""
        self.thinking, self.answering = False, True
        while (yield from self._whole.through(self._pass_on, *dropped)):
            pass

    def _thinking_first(self) -> Scan[None]:
        scanner = self._whole
        if thinking := self._reply.thinking:
            opened = yield from scanner.take_spaced(thinking.opener)
            if opened or thinking.state != "optional":
                yield from scanner.run(r"\n")
            if opened or thinking.state == "open":
                self.thinking = True
                yield from self._through_closer(thinking.closer)
        yield from self._pass_on_rest(*(thinking.wrapping if thinking else ()))

    def _through_closer(self, closer: str) -> Scan[None]:
        scanner, calls = self._whole, self._reply.calls
        openers = calls.openers if calls else ()
        marker = yield from scanner.until(self._reasoning, closer, *openers, trim=True)
        if calls and marker in openers:
            # Models may forget to stop thinking before a call. One that ends the reply counts.
            start = scanner.at
            rest, closed = yield from scanner.gather(closer)
            scanner.at = start
            if not (closed or scanner.cut_short) and rest.rstrip().endswith(calls.closer):
                return
            yield from scanner.until(self._reasoning, closer, trim=True)
        yield from scanner.take_spaced(closer)
        yield from scanner.run(r"\n")

    def _harmony_messages(self) -> Scan[None]:
        scanner, reply = self._whole, self._reply
        header = ("analysis", "") if reply.thinking and reply.thinking.state == "open" else None
        said = set[bool]()  # the values of `thinking` that earlier messages had
        while header := header or (yield from harmony.parse_header(scanner)):
            channel, recipient = header
            name = recipient.removeprefix("functions.")
            is_call = name != recipient or name in reply.tools
            if reply.calls and name and is_call:
                self.thinking = False
                self._answer.text += self.stops.flush()
                next(self._stages[1], None)  # The text before the call goes out before it.
                self.begin_call(name)
                yield from reply.calls.parse(scanner, self, reply.tools)
                self._end_call()
                if self.full or (yield from scanner.peek_spaced(harmony.CALL)):
                    self.done = True
                    return
                yield from scanner.until(lambda _: None, *harmony.ENDS)
            else:
                self.thinking = channel == "analysis" or bool(name)
                emit = self._reasoning if self.thinking else self._pass_on
                if self.thinking in said and not scanner.exhausted:
                    emit("\n\n")
                said.add(self.thinking)
                yield from scanner.until(emit, *harmony.ENDS)
            yield from scanner.take(*harmony.ENDS[:-1])
            header = None
        yield from self._pass_on_rest(*harmony.ENDS)

    def _content_and_calls(self) -> Scan[None]:
        reply, scanner, calls = self._reply, self._answer, self._reply.calls
        # A call's markers inside one of a JSON answer's strings are part of the answer.
        if (
            calls is None
            or reply.channels
            or (reply.answer and not (yield from scanner.peek_spaced(*calls.openers)))
        ):
            yield from scanner.until(self._content)
            return
        while opener := (yield from scanner.until(self._content, *calls.openers, trim=True)):
            start = scanner.at
            space = yield from scanner.run(r"\s")
            is_call = yield from calls.parse(scanner, self, reply.tools)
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
