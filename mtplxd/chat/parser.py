"""One reply's tokens to deltas. What they add up to does not depend on where blocks end."""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from mtplxd.chat.deltas import Delta, Logprob
from mtplxd.chat.echo import Echo
from mtplxd.chat.logprobs import entry_of
from mtplxd.chat.reader import Layout, Reader
from mtplxd.chat.text import Stops, TextStream
from mtplxd.chat.vocabulary import Vocabulary
from mtplxd.engine.request import Outcome, Token

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True)
class Ending:
    """What ends a reply, beside the end tokens that the engine knows."""

    strings: Sequence[str] = ()
    keep_string: bool = False
    tokens: Collection[int] = ()


class Parser:
    def __init__(
        self, vocabulary: Vocabulary, layout: Layout, ending: Ending, *, opens_text: bool
    ) -> None:
        self._vocabulary = vocabulary
        self._end_tokens = ending.tokens
        self._text = TextStream(vocabulary, opens_text=opens_text)
        self._stops = Stops(ending.strings, keep=ending.keep_string)
        self._reader = Reader(layout, self._stops)
        # Each entry waits for its token's first character, which may belong to a stop string.
        self._logprobs: deque[tuple[int, Logprob]] = deque()
        self.echo: Echo | None = None
        self.reasoning_tokens = 0
        self.finish_reason: FinishReason | None = None

    @property
    def stop_string(self) -> str | None:
        """The one that ended the reply."""
        return self._stops.found

    def feed(self, tokens: Sequence[Token]) -> list[Delta]:
        reader, deltas, text = self._reader, [], ""
        for token in tokens:
            if token.logprob is not None:
                self._logprobs.append((self._text.decoded, entry_of(token, self._vocabulary)))
            text += self._push(token.id)
            if not reader.answering:
                deltas += reader.read(text)
                self.reasoning_tokens += reader.thinking
                text = ""
        deltas += reader.read(text)
        while self._logprobs and self._logprobs[0][0] < reader.released:
            deltas.append(self._logprobs.popleft()[1])
        return deltas

    def finish(self, outcome: Outcome) -> list[Delta]:
        reader, whole = self._reader, self._reader.done
        deltas = reader.finish(cut_short=not whole and outcome.finish_reason != "stop")
        stopped = self.stop_string is not None
        deltas += [entry for at, entry in self._logprobs if not stopped or at < reader.released]
        reason: FinishReason = "stop" if stopped else outcome.finish_reason
        ended_itself = whole or (reason == "stop" and not stopped)
        self.finish_reason = "tool_calls" if reader.calls and ended_itself else reason
        return deltas

    def hit(self, token: int) -> bool:
        """The engine's stop rule is a second parser, so that the two cannot disagree."""
        self._reader.read(self._push(token))
        return token in self._end_tokens or self.stop_string is not None or self._reader.done

    def _push(self, token: int) -> str:
        return "" if token in self._end_tokens else self._text.push(token)
