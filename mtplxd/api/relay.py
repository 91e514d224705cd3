"""One reply's way from the engine's thread to the event loop."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from mtplxd.chat import Delta, Parser
from mtplxd.engine.request import Outcome, Round, Token
from mtplxd.errors import MtplxError, UnavailableError

# Bounds one chunk's size and the event loop's time on it, when a reader has fallen behind.
BATCH_TOKENS = 128
WAIT_SECONDS = 0.5


class Relay:
    """The engine's listener for one request.

    Waking the event loop takes a core from the kernels. So only the first token and the end wake
    it, and the tokens between are collected on a timer.
    """

    def __init__(self, parser: Parser) -> None:
        self.parser = parser
        self.wake = asyncio.Event()  # Several relays may be given one.
        self.started = False
        self.behind = False  # There is more to take at once.
        self.outcome: Outcome | None = None
        self._loop = asyncio.get_running_loop()
        self._tokens: deque[Token] = deque()
        self._end: Outcome | MtplxError | None = None

    def on_tokens(self, tokens: Sequence[Token], round: Round | None) -> None:
        self._tokens.extend(tokens)
        if not self.started:
            self.started = True
            self._wake_loop()

    def on_finish(self, outcome: Outcome) -> None:
        cut_short = outcome.finish_reason == "cancelled"
        self._finish(UnavailableError("The engine stopped this reply.") if cut_short else outcome)

    def on_error(self, error: MtplxError) -> None:
        self._finish(error)

    def take(self) -> list[Delta]:
        """What is new, possibly nothing. It sets `outcome` at the end, or raises the error."""
        end = self._end  # Read first: every token is queued before the end is set.
        count = min(len(self._tokens), BATCH_TOKENS)  # and the prompt's before the reply's
        self.behind = count == BATCH_TOKENS
        if self.parser.echo and (echoed := self.parser.echo.take(BATCH_TOKENS)):
            self.behind = True
            return echoed
        deltas = self.parser.feed([self._tokens.popleft() for _ in range(count)])
        if self.behind or end is None:
            return deltas
        if isinstance(end, Outcome):
            self.outcome = end
            return deltas + self.parser.finish(end)
        if not deltas:
            raise end
        self.behind = True
        return deltas

    def _finish(self, end: Outcome | MtplxError) -> None:
        self._end = self._end or end
        self._wake_loop()

    def _wake_loop(self) -> None:
        with suppress(RuntimeError):  # The loop closes before the engine stops.
            self._loop.call_soon_threadsafe(lambda: self.wake.set())
