"""The code that runs in a sandbox: llguidance, behind the methods that `Masks` calls."""

import resource
import sys
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

# Only the first token of forced text is used at each step, so the rest may be cut up anyhow.
_ENCODED_CHARACTERS = 1024


class _Tokenizer:
    """The model's vocabulary, in the shape that llguidance takes."""

    bos_token_id = None
    daemon: Connection | None = None  # Only the daemon has the real tokenizer.

    def __init__(self, token_bytes: Sequence[bytes], eos_tokens: list[int]) -> None:
        self.tokens = token_bytes
        self.eos_token_id = min(eos_tokens)
        self._by_bytes = {data: token for token, data in enumerate(token_bytes)}
        self._longest = max(map(len, token_bytes))

    def __call__(self, data: bytes) -> list[int]:
        """Tokens for text that the grammar forces, as near as can be to the real tokenizer's."""
        start = data.decode()[:_ENCODED_CHARACTERS]
        tokens, at = list[int](), len(start.encode())
        if self.daemon:
            self.daemon.send(start)
            tokens = self.daemon.recv()
        if b"".join(self.tokens[t] for t in tokens if t < len(self.tokens)) != data[:at]:
            tokens, at = [], 0  # The tokenizer normalised the text, or put a space before it.
        while at < len(data):
            prefixes = (data[at : at + length] for length in range(self._longest, 0, -1))
            prefix = next(prefix for prefix in prefixes if prefix in self._by_bytes)
            tokens.append(self._by_bytes[prefix])
            at += len(prefix)
        return tokens


class Matcher:
    """One grammar's state. A method that returns text in place of masks says why there are none."""

    def __init__(self, token_bytes: Sequence[bytes], eos_tokens: list[int]) -> None:
        self._vocabulary = _Tokenizer(token_bytes, eos_tokens)
        self._tokenizer = LLTokenizer(TokenizerWrapper(self._vocabulary), eos_token=eos_tokens)
        self._eos_tokens = eos_tokens

    def serve(self, daemon: Connection) -> None:
        """Answer calls until EOFError, each with the CPU time so far and the growth in memory."""
        self._vocabulary.daemon, at_start = daemon, _peak_bytes()
        while True:
            method, arguments = daemon.recv()
            value = getattr(self, method)(*arguments)
            daemon.send((value, time.process_time(), _peak_bytes() - at_start))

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
            if token not in self._eos_tokens:
                matcher.consume_token(token)
        rows = [matcher.compute_bitmask()]
        for draft in drafts:
            if draft in self._eos_tokens or not rows[-1][draft >> 3] >> (draft & 7) & 1:
                break
            matcher.consume_token(draft)
            rows.append(matcher.compute_bitmask())
        matcher.rollback(len(rows) - 1)
        return matcher.get_error() if matcher.is_error() else rows


def _peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
