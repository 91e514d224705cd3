"""One reply's tokens to deltas. What they add up to does not depend on where blocks end."""

from collections import deque
from collections.abc import Sequence
from typing import Literal

from mtplxd.chat.deltas import Delta, Logprob
from mtplxd.chat.reader import Layout, Reader
from mtplxd.chat.text import TextStream
from mtplxd.chat.vocabulary import Vocabulary
from mtplxd.engine.messages import Outcome, Token

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]

# OpenAI's stand-in for minus infinity, which JSON cannot hold.
_IMPOSSIBLE = -9999.0


class Parser:
    def __init__(
        self, vocabulary: Vocabulary, layout: Layout, stops: Sequence[str], *, opens_text: bool
    ) -> None:
        self._vocabulary = vocabulary
        self._text = TextStream(vocabulary, stops, opens_text=opens_text)
        self._reader = Reader(layout)
        # Each entry waits for its token's first character, which may belong to a stop string.
        self._logprobs: deque[tuple[int, Logprob]] = deque()
        self.finish_reason: FinishReason | None = None

    def feed(self, tokens: Sequence[Token]) -> list[Delta]:
        text = ""
        for token in tokens:
            if token.logprob is not None:
                top = tuple(self._entry(*rival) for rival in token.top_logprobs)
                entry = self._entry(token.id, token.logprob, top)
                self._logprobs.append((self._text.decoded, entry))
            text += self._text.push(token.id)
        deltas = self._reader.read(text)
        while self._logprobs and self._logprobs[0][0] < self._text.released:
            deltas.append(self._logprobs.popleft()[1])
        return deltas

    def finish(self, outcome: Outcome) -> list[Delta]:
        reason: FinishReason = "stop" if self._text.stopped else outcome.finish_reason
        cut_short = not self._reader.done and (self._text.stopped or reason != "stop")
        deltas = self._reader.finish(self._text.flush(), cut_short=cut_short)
        if not self._text.stopped:
            deltas += [entry for _, entry in self._logprobs]
        self.finish_reason = "tool_calls" if self._reader.calls and not cut_short else reason
        return deltas

    def hit(self, token: int) -> bool:
        """The engine's stop rule is a second parser, so that the two cannot disagree."""
        self._reader.read(self._text.push(token))
        return self._text.stopped or self._reader.done

    def _entry(self, token: int, logprob: float, top: tuple[Logprob, ...] = ()) -> Logprob:
        data = self._vocabulary.bytes_of(token)
        return Logprob(data.decode(errors="replace"), max(_IMPOSSIBLE, logprob), list(data), top)
