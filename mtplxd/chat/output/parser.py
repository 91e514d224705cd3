"""A reply's tokens to deltas. What they add up to does not depend on how the tokens are grouped."""

import codecs
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import replace

from mtplxd.chat.output.deltas import Content, Delta, Logprob
from mtplxd.chat.output.text_parser import TextParser
from mtplxd.checkpoints.vocabulary import Vocabulary
from mtplxd.engine.request import Outcome, Token

# OpenAI's stand-in for minus infinity, which JSON cannot hold.
_IMPOSSIBLE = -9999.0


class Detokenizer:
    """An incremental decoder of tokens. It gives only whole characters, even at a reply's end."""

    def __init__(self, vocabulary: Vocabulary, *, opens_text: bool) -> None:
        self.vocabulary = vocabulary
        self.num_characters = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drop_space = opens_text and vocabulary.has_opening_space

    def push(self, token: int) -> str:
        data = self.vocabulary.bytes_of(token)
        if self._drop_space:
            data, self._drop_space = data.removeprefix(b" "), False
        text = self._decoder.decode(data)
        self.num_characters += len(text)
        return text


class ReplyParser:
    """The parser of one reply. The engine's stop rule is a second one, so the two always agree."""

    def __init__(
        self, detokenizer: Detokenizer, text: TextParser, stop_tokens: Collection[int] = ()
    ) -> None:
        self._detokenizer = detokenizer
        self._text = text
        self._stop_tokens = stop_tokens  # besides the end tokens, which the engine knows
        # Each entry waits for its token's first character, which may belong to a stop string.
        self._logprobs: deque[tuple[int, Logprob]] = deque()
        self._reasoning_tokens = 0
        self.finish_reason = ""  # OpenAI's word for it, once `finish` has run

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the reply, if one did."""
        return self._text.stops.found

    def feed(self, tokens: Sequence[Token]) -> list[Delta]:
        parser, deltas, text = self._text, [], ""
        for token in tokens:
            if token.logprob is not None:
                entry = _logprob(token, self._detokenizer.vocabulary)
                self._logprobs.append((self._detokenizer.num_characters, entry))
            text += self._decode(token.id)
            if not parser.answering:
                deltas += parser.feed(text)
                self._reasoning_tokens += parser.thinking
                text = ""
        deltas += parser.feed(text)
        while self._logprobs and self._logprobs[0][0] < parser.released:
            deltas.append(self._logprobs.popleft()[1])
        return deltas

    def finish(self, outcome: Outcome) -> list[Delta]:
        """The last deltas. It also fills in the outcome's count of reasoning tokens."""
        outcome.usage.completion_tokens_details.reasoning_tokens = self._reasoning_tokens
        parser, whole = self._text, self._text.done
        deltas = parser.finish(cut_short=not whole and outcome.finish_reason != "stop")
        stopped = self.stop_string is not None
        deltas += [entry for at, entry in self._logprobs if not stopped or at < parser.released]
        reason = "stop" if stopped else outcome.finish_reason
        ended_itself = whole or (reason == "stop" and not stopped)
        self.finish_reason = "tool_calls" if parser.num_calls and ended_itself else reason
        return deltas

    def hit(self, token: int) -> bool:
        """As a `StopRule`: take a token, and say whether the reply ends with it."""
        self._text.feed(self._decode(token))
        return token in self._stop_tokens or self.stop_string is not None or self._text.done

    def _decode(self, token: int) -> str:
        return "" if token in self._stop_tokens else self._detokenizer.push(token)


class Echo:
    """The deltas of a prompt that is sent back before its reply, with its log probabilities."""

    def __init__(
        self, vocabulary: Vocabulary, prompt: Sequence[int], text: str | None, *, scored: bool
    ) -> None:
        """`text` is the prompt as it was given, unless it was given as tokens."""
        self._vocabulary = vocabulary
        if text is None:
            text = b"".join(map(vocabulary.spelling_of, prompt)).decode(errors="replace")
        self._text = text
        self._unmatched = memoryview(text.encode())
        self.tokens = deque([Token(prompt[0])] if scored else [])  # The engine adds the rest.

    def take(self, most: int) -> list[Delta]:
        """The new deltas, for at most this many tokens."""
        deltas: list[Delta] = [Content(self._text)] if self._text else []
        self._text = ""
        for _ in range(min(most, len(self.tokens))):
            token = self.tokens.popleft()
            entry = _logprob(token, self._vocabulary)
            deltas.append(replace(entry, bytes=list(self._match(token.id))))
        return deltas

    def _match(self, token: int) -> bytes:
        """A token's bytes in the text. The tokenizer may have added an opening token or space."""
        whole = self._vocabulary.spelling_of(token)
        for data in (whole, whole.removeprefix(b" ")):
            if self._unmatched[: len(data)] == data:
                self._unmatched = self._unmatched[len(data) :]
                return data
        return b"" if self._vocabulary.name_of(token) in self._vocabulary.special else whole


def _logprob(token: Token, vocabulary: Vocabulary) -> Logprob:
    data = vocabulary.bytes_of(token.id)
    return Logprob(
        data.decode(errors="replace") or vocabulary.name_of(token.id),
        None if token.logprob is None else max(_IMPOSSIBLE, token.logprob),
        list(data),
        tuple(_logprob(Token(*top), vocabulary) for top in token.top_logprobs),
    )
