"""One reply's way from the engine's thread to the event loop."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from mtplxd.chat import Delta, Parser
from mtplxd.engine.messages import Outcome, Round, Token
from mtplxd.errors import MtplxError, UnavailableError

# Bounds one chunk's size and the event loop's time on it, when a reader has fallen behind.
BATCH_TOKENS = 128
WAIT_SECONDS = 0.5


class Relay:
    """The engine's listener for one request.

    Waking the event loop takes a core from the kernels. So only the first token and the end wake
    it, and the tokens between are collected on a timer.
    """

    outcome: Outcome  # set once `deltas` has ended

    def __init__(self, parser: Parser) -> None:
        self.parser = parser
        self._loop = asyncio.get_running_loop()
        self._wake = asyncio.Event()
        self._tokens: deque[Token] = deque()
        self._started = False
        self._end: Outcome | MtplxError | None = None

    def on_tokens(self, tokens: Sequence[Token], round: Round | None) -> None:
        self._tokens.extend(tokens)
        if not self._started:
            self._started = True
            self._wake_loop()

    def on_finish(self, outcome: Outcome) -> None:
        cut_short = outcome.finish_reason == "cancelled"
        self._finish(UnavailableError("The engine stopped this reply.") if cut_short else outcome)

    def on_error(self, error: MtplxError) -> None:
        self._finish(error)

    async def deltas(self, interval: float) -> AsyncIterator[list[Delta]]:
        """What is new, possibly nothing, every `interval` seconds. Raises the engine's error."""
        while True:
            end = self._end  # Read first: every token is queued before the end is set.
            count = min(len(self._tokens), BATCH_TOKENS)
            yield self.parser.feed([self._tokens.popleft() for _ in range(count)])
            if count == BATCH_TOKENS:
                await asyncio.sleep(0)
            elif end is None:
                await self._sleep(interval if self._started else WAIT_SECONDS)
            elif isinstance(end, MtplxError):
                raise end
            else:
                self.outcome = end
                yield self.parser.finish(end)
                return

    async def _sleep(self, seconds: float) -> None:
        timer = self._loop.call_later(seconds, self._wake.set)
        try:
            await self._wake.wait()
        finally:
            timer.cancel()
            self._wake.clear()

    def _finish(self, end: Outcome | MtplxError) -> None:
        self._end = self._end or end
        self._wake_loop()

    def _wake_loop(self) -> None:
        with suppress(RuntimeError):  # The loop closes before the engine stops.
            self._loop.call_soon_threadsafe(self._wake.set)
