"""The prompt given back before its reply, with the log probabilities that the engine reports."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from mtplxd.chat.deltas import Content, Delta
from mtplxd.chat.logprobs import entry_of
from mtplxd.chat.vocabulary import Vocabulary
from mtplxd.engine.request import Token


class Echo:
    def __init__(
        self, vocabulary: Vocabulary, prompt: Sequence[int], text: str | None, *, scored: bool
    ) -> None:
        """`text` is the prompt as it was given, unless it was given as tokens."""
        self._vocabulary = vocabulary
        if text is None:
            text = b"".join(map(self._spelling, prompt)).decode(errors="replace")
        self._text = text
        self._unmatched = memoryview(text.encode())
        self._tokens = deque([Token(prompt[0])] if scored else [])

    def on_prompt(self, tokens: Sequence[Token]) -> None:
        """Runs on the engine's thread."""
        self._tokens.extend(tokens)

    def take(self, most: int) -> list[Delta]:
        """What is new, for at most this many tokens."""
        deltas: list[Delta] = [Content(self._text)] if self._text else []
        self._text = ""
        for _ in range(min(most, len(self._tokens))):
            token = self._tokens.popleft()
            entry = entry_of(token, self._vocabulary)
            deltas.append(replace(entry, bytes=list(self._match(token.id))))
        return deltas

    def _spelling(self, token: int) -> bytes:
        return self._vocabulary.bytes_of(token) or self._vocabulary.name_of(token).encode()

    def _match(self, token: int) -> bytes:
        """A token's bytes in the text. The tokenizer may have added an opening token or space."""
        spelling = self._spelling(token)
        for data in (spelling, spelling.removeprefix(b" ")):
            if self._unmatched[: len(data)] == data:
                self._unmatched = self._unmatched[len(data) :]
                return data
        return b"" if self._vocabulary.name_of(token) in self._vocabulary.special else spelling
