"""The output collector, which carries one choice's tokens from the engine to the event loop."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from mtplxd.chat.output.deltas import Delta
from mtplxd.chat.processor import Prepared
from mtplxd.engine.request import Outcome, Round, Token
from mtplxd.errors import MtplxError, UnavailableError

# Bounds one chunk's size and the event loop's time on it, when a client has fallen behind.
BATCH_TOKENS = 128


class End(NamedTuple):
    """How one choice ended."""

    reason: str
    stop_string: str | None
    outcome: Outcome


class Progress(NamedTuple):
    """What is new in one choice."""

    choice: int  # its index
    deltas: Sequence[Delta]
    end: End | None = None


class OutputCollector:
    """The engine's `Listener` for one choice. The event loop takes the output with `take`.

    Waking the event loop takes a core from the kernels. So only the first token and the end set
    `wake`, and the tokens between are taken on a timer.
    """

    def __init__(self, index: int, choice: Prepared, wake: asyncio.Event) -> None:
        self.choice = choice
        self.started = False
        self.behind = False  # There is more to take at once.
        self._index, self._wake, self._loop = index, wake, asyncio.get_running_loop()
        self._tokens: deque[Token] = deque()
        self._end: Outcome | MtplxError | None = None

    def on_tokens(self, tokens: Sequence[Token], round: Round | None) -> None:
        self._tokens.extend(tokens)
        if not self.started:
            self.started = True
            self._wake_loop()

    def on_finish(self, outcome: Outcome) -> None:
        if outcome.finish_reason == "cancelled":
            return self.on_error(UnavailableError("The engine stopped this reply."))
        self._end = self._end or outcome
        self._wake_loop()

    def on_error(self, error: MtplxError) -> None:
        self._end = self._end or error
        self._wake_loop()

    def take(self) -> Progress:
        """Parse what is new, possibly nothing. An error is raised once all before it is taken."""
        parser, echo = self.choice.parser, self.choice.echo
        # In this order, since the engine adds the prompt's tokens, then the reply's, then the end.
        end, count = self._end, min(len(self._tokens), BATCH_TOKENS)
        if echo and (echoed := echo.take(BATCH_TOKENS)):
            self.behind = True
            return Progress(self._index, echoed)
        deltas = parser.feed([self._tokens.popleft() for _ in range(count)])
        self.behind = count == BATCH_TOKENS or bool(deltas and isinstance(end, MtplxError))
        if self.behind or end is None:
            return Progress(self._index, deltas)
        if isinstance(end, MtplxError):
            raise end
        deltas += parser.finish(end)
        ended = End(parser.finish_reason, parser.stop_string, end)
        return Progress(self._index, deltas, ended)

    def _wake_loop(self) -> None:
        with suppress(RuntimeError):  # The loop closes before the engine stops.
            self._loop.call_soon_threadsafe(self._wake.set)
