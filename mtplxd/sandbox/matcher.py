"""llguidance, as a sandbox runs it. The daemon's side is `mtplxd.chat.masks`."""

from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from mtplxd.sandbox import zygote
from mtplxd.sandbox.calls import answer_calls, ask_back

# Only the first token of forced text is used at each step, so the rest may be cut up anyhow.
_USUAL_CHARACTERS = 1024


class _Tokens:
    """The vocabulary as llguidance takes it."""

    bos_token_id = None

    def __init__(self, spellings: Sequence[bytes], eos_tokens: Sequence[int]) -> None:
        self.tokens = spellings
        self.eos_token_id = min(eos_tokens)
        self.encode: Callable[[str], list[int]] = lambda text: []
        self._by_spelling = {data: token for token, data in enumerate(spellings)}
        self._longest = max(map(len, spellings))

    def __call__(self, data: bytes) -> list[int]:
        """Tokens for text that the grammar forces, as near as can be to the usual ones."""
        start = data.decode()[:_USUAL_CHARACTERS]
        tokens, at = self.encode(start), len(start.encode())
        if b"".join(self.tokens[t] for t in tokens if t < len(self.tokens)) != data[:at]:
            tokens, at = [], 0  # The tokenizer normalised the text, or put a space before it.
        while at < len(data):
            heads = (data[at : at + length] for length in range(self._longest, 0, -1))
            head = next(head for head in heads if head in self._by_spelling)
            tokens.append(self._by_spelling[head])
            at += len(head)
        return tokens


class _Matcher:
    """The calls that one sandbox answers. A text in place of masks is why there are none."""

    def __init__(self, tokenizer: LLTokenizer, eos_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._eos_tokens = eos_tokens

    def problems(self, sources: Sequence[str]) -> list[str | None]:
        results = map(LLMatcher.validate_grammar_with_warnings, sources)
        return [messages[0] if failed else None for failed, messages in results]

    def compile(self, source: str) -> list[bytes] | str:
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
        return self.masks((), ())

    def masks(self, committed: Sequence[int], drafts: Sequence[int]) -> list[bytes] | str:
        matcher = self._matcher
        for token in committed:
            matcher.consume_token(token)
        rows = [matcher.compute_bitmask()]
        for draft in drafts:
            if draft in self._eos_tokens or not rows[-1][draft >> 3] >> (draft & 7) & 1:
                break
            matcher.consume_token(draft)
            rows.append(matcher.compute_bitmask())
        matcher.rollback(len(rows) - 1)
        return matcher.get_error() if matcher.is_error() else rows


def _prepare(setup: Any) -> zygote.Work:
    spellings, eos_tokens = setup
    tokens = _Tokens(spellings, eos_tokens)
    tokenizer = LLTokenizer(TokenizerWrapper(tokens), eos_token=eos_tokens)

    def work(line: Connection) -> None:
        tokens.encode = partial(ask_back, line)
        answer_calls(line, _Matcher(tokenizer, eos_tokens))

    return work


if __name__ == "__main__":
    zygote.main(_prepare)
