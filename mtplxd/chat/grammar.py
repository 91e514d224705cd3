"""Structured output and forced tool calls, as token masks from llguidance."""

import re
import threading
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from mtplxd.chat.lark import Lark, any_of, literal
from mtplxd.chat.reader import Layout
from mtplxd.chat.vocabulary import Vocabulary
from mtplxd.errors import RequestError


class Masks:
    """One reply's place in its grammar. This is the engine's `Grammar`."""

    def __init__(self, matcher: LLMatcher, size: int, eos_tokens: Collection[int]) -> None:
        self._matcher = matcher
        self._size = size
        self._eos_tokens = eos_tokens

    def masks(self, drafts: Sequence[int]) -> NDArray[np.bool_]:
        rows = [self._allowed()]
        for draft in drafts:
            if draft in self._eos_tokens or not rows[-1][draft]:
                break
            self._matcher.consume_token(draft)
            rows.append(self._allowed())
        self._matcher.rollback(len(rows) - 1)
        return np.stack(rows)

    def advance(self, token: int) -> None:
        if token not in self._eos_tokens:
            self._matcher.consume_token(token)

    def _allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            reason = _summary(self._matcher.get_error())
            raise RequestError(f"The schema could not be followed ({reason}); simplify it.")
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)


class Grammars:
    """Compiles grammars for one model, on any thread."""

    def __init__(
        self, vocabulary: Vocabulary, size: int, eos_tokens: Collection[int], markup: str
    ) -> None:
        """`markup` holds every marker of the model's thinking and call syntax."""
        self._vocabulary = vocabulary
        self._size = size
        self._eos_tokens = eos_tokens
        self._markup = markup
        self._building = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def compile(self, layout: Layout) -> Masks | None:
        """None when the reply is free. Raises RequestError for a schema that cannot be enforced."""
        if not layout.must_call and layout.answer is None:
            return None
        if not self._eos_tokens:
            raise RequestError("This model has no end token, so it cannot follow a schema.")
        lark, choices = Lark(), []
        if layout.answer is not None:
            _check(layout.answer, "response_format", "The schema")
            if not layout.must_call:
                choices.append(lark.json(layout.answer, indented=True))
        if layout.syntax:
            for name, parameters in layout.tools.items():
                _check(parameters, "tools", f"The schema of {name}")
            choices.append(layout.syntax.grammar(lark, layout.tools, single=layout.single_call))
        start = any_of(choices)
        if thinking := layout.thinking:
            thought = lark.text_through(thinking.closer) + r" /\n{1,2}/?"
            if thinking.state == "open":
                start = f"{thought} {start}"
            elif thinking.state == "optional":
                start = rf"/\n/? ({literal(thinking.opener)} {thought})? {start}"
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._token_trie(), lark.source(start), log_level=0, limits=limits)
        masks = Masks(matcher, self._size, self._eos_tokens)
        masks.masks(())  # Fail now, while the client can still get a 400.
        return masks

    def _token_trie(self) -> LLTokenizer:
        """Built on first use, as it takes about a second for a large vocabulary."""
        with self._building:
            if self._tokenizer is None:
                tokens = _Tokens(self._vocabulary, self._size, self._eos_tokens, self._markup)
                self._tokenizer = LLTokenizer(
                    TokenizerWrapper(tokens), eos_token=sorted(self._eos_tokens)
                )
            return self._tokenizer


class _Tokens:
    """The vocabulary as llguidance takes it. Markers are plain text, as they are to the reader."""

    bos_token_id = None

    def __init__(
        self, vocabulary: Vocabulary, size: int, eos_tokens: Collection[int], markup: str
    ) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id = min(eos_tokens)
        spellings = [vocabulary.bytes_of(token) for token in range(size)]
        control = {
            token
            for text, token in vocabulary.added.items()
            if text.startswith(("<", "[")) and text not in markup
        }
        # 0xFF, which no text holds, marks the tokens that a grammar never allows as text.
        self.tokens = [
            data if data and token not in control else b"\xff<%d>" % token
            for token, data in enumerate(spellings)
        ]
        self._by_spelling = {data: token for token, data in enumerate(self.tokens)}
        self._longest = max(map(len, spellings))

    def __call__(self, data: bytes) -> list[int]:
        """Tokens for text that the grammar forces, as near as can be to the usual ones."""
        usual = self._vocabulary.encode(data.decode())
        if b"".join(self.tokens[token] for token in usual if token < len(self.tokens)) == data:
            return usual
        # The tokenizer normalised the text, or put a space before it.
        tokens = []
        while data:
            heads = (data[:end] for end in range(min(len(data), self._longest), 0, -1))
            head = next(head for head in heads if head in self._by_spelling)
            tokens.append(self._by_spelling[head])
            data = data[len(head) :]
        return tokens


def _check(schema: Any, param: str, subject: str) -> None:
    lark = Lark()
    failed, messages = LLMatcher.validate_grammar_with_warnings(lark.source(lark.json(schema)))
    if failed:
        raise RequestError(
            f"{subject} is invalid or unsupported: {_summary(messages[0])}.",
            param=param,
            code="invalid_schema",
        )


def _summary(message: str) -> str:
    """The reason alone: llguidance goes on to quote the grammar."""
    first_line = message.strip().partition("\n")[0]
    return re.sub(r"^at \S+: (failed to compile JSON schema: )?", "", first_line)[:300]
