"""A listener for callers that wait for the whole reply."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mtplxd.engine.request import Outcome, Round, Token
from mtplxd.errors import MtplxError

OnTokens = Callable[[Sequence[Token], Round | None], None]


class Completion(NamedTuple):
    """A whole reply."""

    tokens: list[int]
    rounds: list[Round]
    outcome: Outcome


class BlockingCollector:
    """A `Listener` that gathers a reply until `wait` returns it."""

    def __init__(self, on_tokens: OnTokens | None = None) -> None:
        self._forward = on_tokens
        self._tokens: list[int] = []
        self._rounds: list[Round] = []
        self._result: Outcome | Exception | None = None
        self._done = threading.Event()

    def on_tokens(self, tokens: Sequence[Token], round: Round | None) -> None:
        self._tokens += [token.id for token in tokens]
        if round:
            self._rounds.append(round)
        if self._forward and self._result is None:
            try:
                self._forward(tokens, round)
            except Exception as error:  # the caller's own, so it is raised on the caller's thread
                self._end(error)

    def on_finish(self, outcome: Outcome) -> None:
        self._end(outcome)

    def on_error(self, error: MtplxError) -> None:
        self._end(error)

    def wait(self) -> Completion:
        self._done.wait()
        if isinstance(self._result, Exception):
            raise self._result
        assert self._result
        return Completion(self._tokens, self._rounds, self._result)

    def _end(self, result: Outcome | Exception) -> None:
        self._result = self._result or result
        self._done.set()
