"""Rank 0: loads the model for the engine, with a target that the other ranks keep in step with."""

import hashlib
import threading
from collections import deque
from contextlib import suppress
from dataclasses import replace
from itertools import count
from time import monotonic
from typing import Self

import mlx.core as mx
import mlx.nn as nn
import structlog

from mtplxd.distributed.handshake import Handshake, pressure
from mtplxd.distributed.link import REST_SECONDS, Change, Link, Message
from mtplxd.distributed.splitting import split
from mtplxd.errors import MtplxError
from mtplxd.host.interrupts import exit_now
from mtplxd.loader.loading import load_model
from mtplxd.models.protocols import Cache, ForwardBatch, LanguageModel, LoadedModel
from mtplxd.models.rows import to_ints
from mtplxd.settings import Settings

_IDLE_SECONDS = 0.5  # since the last pass, after which the followers may sleep
_FAREWELL_SECONDS = 1.0

log = structlog.get_logger()


class Leader:
    """Rank 0's end of the link, for the life of the daemon."""

    def __init__(self) -> None:
        self._link = Link()
        self._changes: deque[Change] = deque()
        self.numbers = count()  # of the caches
        self._last_pass = 0.0
        self._stopping = threading.Event()
        self._pulse = threading.Thread(target=self._beat, name="mtplxd-pulse", daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Let the followers go. If they cannot be told, a normal exit could hang in a call."""
        self._stopping.set()
        if self._pulse.is_alive():
            self._pulse.join(_FAREWELL_SECONDS)
        if self._pulse.is_alive() or (self.failure and error):
            log.error(str(error or "the other ranks could not be told to stop"))
            exit_now(1)

    @property
    def size(self) -> int:
        return self._link.size

    @property
    def failure(self) -> str | None:
        return self._link.failure

    def load(self, settings: Settings) -> LoadedModel:
        """Load rank 0's share, as `load_model` loads a whole model."""
        share = ""

        def cut(model: nn.Module) -> str:
            nonlocal share
            share = split(model, self._link.group, settings.split)
            return share

        def load_share() -> tuple[LoadedModel, float]:
            model = load_model(settings, cut)
            return model, pressure(model.target)

        model, pressures = Handshake(self._link, settings).load(load_share)
        self._pulse.start()
        log.info("all ranks have loaded", share=share)
        # Costs differ from one machine's, so profiles and what was learned are kept apart.
        fingerprint = hashlib.sha256(f"{model.info.fingerprint} {share}".encode()).hexdigest()[:16]
        return replace(
            model,
            info=model.info.model_copy(update={"fingerprint": fingerprint}),
            target=_Target(model.target, self, max(pressures) / pressures[0]),
        )

    def note(self, *change: str | int | None) -> None:
        """A change to a cache. It travels with the next message, so it costs no call of its own."""
        self._changes.append(list(change))

    def run(self, model: LanguageModel, batch: ForwardBatch) -> mx.array:
        """Run one pass on all ranks. Graphs that differed would hang, so nothing is left lazy."""
        spans, positions, tokens, embeddings, *_ = batch
        assert tokens is not None and embeddings is None  # Ranks take no images.
        message = Message(
            action="pass",
            spans=[(cache.number, rows, reversible) for cache, rows, reversible in spans],
            positions=list(positions),
            tokens=to_ints(tokens),
        )
        own = [span._replace(cache=span.cache.own) for span in spans]
        with self._link.exclusive():
            self._send(message)
            hidden = model.forward(ForwardBatch(own, positions, tokens))
            mx.eval(hidden)
            self._last_pass = monotonic()
        return hidden

    def _send(self, message: Message) -> None:
        message["changes"] = [self._changes.popleft() for _ in range(len(self._changes))]
        self._link.broadcast(message)

    def _beat(self) -> None:
        """While the engine makes no pass, this shows each side that the other is alive."""
        with suppress(MtplxError):  # The link has the reason.
            while not self._stopping.wait(REST_SECONDS):
                with self._link.exclusive():
                    if monotonic() - self._last_pass > _IDLE_SECONDS:
                        self._send(Message(action="rest"))
            with self._link.exclusive():
                self._send(Message(action="stop"))
                self._link.fail("The daemon is shutting down.")
        mx.clear_streams()


class _Target:
    """The target on all ranks. `scale` makes caches count as on the rank shortest of memory."""

    def __init__(self, own: LanguageModel, leader: Leader, scale: float) -> None:
        self.leader, self.scale, self._own, self.path = leader, scale, own, own.path
        self.logits, self.capture, self.cache_format = own.logits, own.capture, own.cache_format

    def new_cache(self) -> Cache:
        cache = _Cache(self._own.new_cache(), self)
        self.leader.note("new", cache.number)
        return cache

    def forward(self, batch: ForwardBatch) -> mx.array:
        return self.leader.run(self._own, batch)

    def cache_bytes(self, tokens: int) -> int:
        return int(self._own.cache_bytes(tokens) * self.scale)


class _Cache:
    """Rank 0's part of a cache. The followers know theirs by its number."""

    def __init__(self, own: Cache, target: _Target) -> None:
        self.own, self.number = own, next(target.leader.numbers)
        self.is_trimmable, self.arrays = own.is_trimmable, own.arrays
        # These reach this rank's part alone, which is why `disk_cache_bytes` is refused.
        self.export_rows, self.export_rest = own.export_rows, own.export_rest
        self.restore_rows, self.restore_rest = own.restore_rows, own.restore_rest
        self._target, self._note = target, target.leader.note

    def __del__(self) -> None:
        self._note("free", self.number)

    @property
    def offset(self) -> int:
        return self.own.offset

    @property
    def nbytes(self) -> int:
        return int(self.own.nbytes * self._target.scale)

    def reserve(self, tokens: int) -> None:
        self.own.reserve(tokens)
        self._note("reserve", self.number, tokens)

    def rollback(self, rows: int) -> None:
        self.own.rollback(rows)
        self._note("rollback", self.number, rows)

    def shared_blocks(self, *, writing: bool = False) -> dict[int, int]:
        blocks = self.own.shared_blocks(writing=writing)
        return {address: int(size * self._target.scale) for address, size in blocks.items()}

    def copy(self, length: int | None = None) -> Cache:
        twin = _Cache(self.own.copy(length), self._target)
        self._note("copy", self.number, twin.number, length)
        return twin
