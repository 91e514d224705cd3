"""The zygote process, which forks the sandboxes, and the llguidance matcher that each one runs.

The zygote has one thread, so unlike the daemon it is safe to fork. Each sandbox comes with two
sockets: one for calls, and a lifeline. The zygote kills a sandbox whose lifeline closes, so none
outlives its request or the daemon, however they end.
"""

import gc
import os
import pickle
import resource
import selectors
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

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
        self._start = LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
        self._matchers = {0: self._start.deep_copy()}
        return self.masks(0, {0}, (), ())

    def masks(
        self, choice: int, unfinished: set[int], committed: Sequence[int], drafts: Sequence[int]
    ) -> list[bytes] | str:
        """Each choice of a request has a matcher, from its first mask until it has finished."""
        self._matchers = {key: self._matchers[key] for key in unfinished & self._matchers.keys()}
        matcher = self._matchers[choice] = self._matchers.get(choice) or self._start.deep_copy()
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


def main() -> None:
    """The vocabulary comes on standard input, and standard output is the daemon's socket."""
    os.setsid()  # Ctrl-C is for the daemon.
    os.chdir("/")
    os.closerange(3, max(map(int, os.listdir("/dev/fd"))) + 1)  # noqa: PTH208
    control = socket.socket(fileno=os.dup(1))
    os.dup2(2, 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file would hold a client's input.
    matcher = Matcher(*pickle.load(sys.stdin.buffer))  # built once, and shared by every sandbox
    gc.freeze()  # or a sandbox's first collection would copy every page
    with control, selectors.PollSelector() as selector:
        selector.register(control, selectors.EVENT_READ)
        try:
            _serve(control, selector, matcher)
        finally:
            for key in list(selector.get_map().values()):
                if key.data:
                    _kill(selector, key)


def _serve(control: socket.socket, selector: selectors.BaseSelector, matcher: Matcher) -> None:
    """Fork a sandbox for each pair of sockets. A lifeline's key has its sandbox's process id."""
    while True:
        for key, _ in selector.select():
            if key.data:
                _kill(selector, key)
                continue
            asked, descriptors, *_ = socket.recv_fds(control, 1, 2)
            if not asked:
                return
            calls, lifeline = descriptors
            pid = _fork(matcher, calls, [lifeline, *(k.fd for k in selector.get_map().values())])
            os.close(calls)
            with suppress(OSError):  # The request has ended already.
                os.write(lifeline, pid.to_bytes(4))
            if pid:
                selector.register(lifeline, selectors.EVENT_READ, pid)
            else:
                os.close(lifeline)


def _fork(matcher: Matcher, calls: int, others: list[int]) -> int:
    """The sandbox's process id, or 0 if the system allows no more processes."""
    try:
        if pid := os.fork():
            return pid
    except OSError:
        return 0
    try:
        for descriptor in others:
            os.close(descriptor)
        with suppress(OSError):  # When Linux runs out of memory, it should end a sandbox first.
            Path("/proc/self/oom_score_adj").write_text("1000")
        matcher.serve(Connection(calls))
    finally:
        os._exit(0)


def _kill(selector: selectors.BaseSelector, key: selectors.SelectorKey) -> None:
    selector.unregister(key.fd)
    os.close(key.fd)
    os.kill(key.data, signal.SIGKILL)
    os.waitpid(key.data, 0)


if __name__ == "__main__":
    main()
