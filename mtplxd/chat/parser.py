"""One reply's tokens to deltas. It reads token by token, so blocks may end anywhere."""

from collections import deque
from collections.abc import Sequence
from typing import Literal

from mtplxd.chat.deltas import Content, Delta, Logprob
from mtplxd.chat.text import TextStream
from mtplxd.chat.vocabulary import Vocabulary
from mtplxd.engine.messages import Outcome, Token

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]

# OpenAI's stand-in for minus infinity, which JSON cannot hold.
_IMPOSSIBLE = -9999.0


class Parser:
    def __init__(self, vocabulary: Vocabulary, text: TextStream) -> None:
        self._vocabulary = vocabulary
        self._text = text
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
        deltas: list[Delta] = [Content(text)] if text else []
        while self._logprobs and self._logprobs[0][0] < self._text.released:
            deltas.append(self._logprobs.popleft()[1])
        return deltas

    def finish(self, outcome: Outcome) -> list[Delta]:
        text = self._text.flush()
        deltas: list[Delta] = [Content(text)] if text else []
        if not self._text.stopped:
            deltas += [entry for _, entry in self._logprobs]
        self.finish_reason = "stop" if self._text.stopped else outcome.finish_reason
        return deltas

    def _entry(self, token: int, logprob: float, top: tuple[Logprob, ...] = ()) -> Logprob:
        data = self._vocabulary.bytes_of(token)
        return Logprob(data.decode(errors="replace"), max(_IMPOSSIBLE, logprob), list(data), top)
