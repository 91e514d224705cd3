"""Runs the choices of one request side by side, and gathers what they write."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack
from typing import Self

import structlog

from mtplxd.api import relay
from mtplxd.api.daemon import Daemon
from mtplxd.api.dialects.base import End, Progress
from mtplxd.api.relay import Relay
from mtplxd.api.served import ServedModel
from mtplxd.chat import Prepared
from mtplxd.chat.masks import Masks
from mtplxd.errors import BusyError

# As many as share a pass by default. The rest wait here, and leave the queue to other clients.
AT_ONCE = 16

log = structlog.get_logger()


class Choices:
    """Entering submits the first of them, so that a refusal comes before any reply."""

    def __init__(self, daemon: Daemon, model: ServedModel, prepared: Sequence[Prepared]) -> None:
        self._daemon, self._model = daemon, model
        self._waiting = deque(enumerate(prepared))
        self._running: dict[int, tuple[Relay, ExitStack]] = {}
        self._wake = asyncio.Event()
        self._most = AT_ONCE

    def __enter__(self) -> Self:
        try:
            self._submit()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        for _, held in self._running.values():
            held.close()
        for _, prepared in self._waiting:
            if isinstance(prepared.request.grammar, Masks):
                prepared.request.grammar.close()

    async def progress(self, interval: float) -> AsyncIterator[list[Progress]]:
        """What is new, possibly nothing, every `interval` seconds. Raises the engine's error."""
        while self._running:
            yield [self._take(index) for index in list(self._running)]
            self._submit()
            relays = [each for each, _ in self._running.values()]
            if not relays or any(each.behind for each in relays):
                await asyncio.sleep(0)
            else:
                started = any(each.started for each in relays)
                await self._sleep(interval if started else relay.WAIT_SECONDS)

    def _submit(self) -> None:
        while self._waiting and len(self._running) < self._most:
            index, prepared = self._waiting[0]
            held = ExitStack()
            try:
                running = held.enter_context(self._daemon.generating(self._model, prepared))
            except BusyError:
                # A refusal closes the choice's grammar, so only one without can be tried again.
                if not self._running or prepared.request.grammar:
                    raise
                self._most = len(self._running)
                return
            running.wake = self._wake
            self._running[index] = running, held
            self._waiting.popleft()

    def _take(self, index: int) -> Progress:
        running, held = self._running[index]
        deltas = running.take()
        if (outcome := running.outcome) is None:
            return Progress(index, deltas)
        del self._running[index]
        held.close()
        parser, usage = running.parser, outcome.usage
        reason = parser.finish_reason or outcome.finish_reason
        log.info(
            "request finished",
            model=self._model.id,
            finish_reason=reason,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.prompt_tokens_details.cached_tokens,
            completion_tokens=usage.completion_tokens,
            accepted_draft_tokens=usage.accepted_draft_tokens,
            rejected_draft_tokens=usage.rejected_draft_tokens,
            decode_tokens_per_second=round(outcome.timings.decode_tokens_per_second, 1),
        )
        end = End(reason, parser.stop_string, parser.reasoning_tokens, outcome)
        return Progress(index, deltas, end)

    async def _sleep(self, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(seconds, self._wake.set)
        try:
            await self._wake.wait()
        finally:
            timer.cancel()
            self._wake.clear()
