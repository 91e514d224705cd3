"""Rank 0: loads the model for the engine, with a trunk that the other ranks keep in step with."""

import hashlib
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from time import monotonic
from typing import Self

import mlx.core as mx
import mlx.nn as nn
import structlog

from mtplxd.distributed.link import REST_SECONDS, Link
from mtplxd.distributed.orders import Change, Order
from mtplxd.distributed.roll_call import RollCall, pressure
from mtplxd.distributed.splitting import split
from mtplxd.errors import MtplxError
from mtplxd.host.interrupts import exit_now
from mtplxd.models.loading import load_model
from mtplxd.models.protocols import Cache, LoadedModel, Span, Trunk
from mtplxd.models.rows import to_ints
from mtplxd.settings import Settings

_IDLE_SECONDS = 0.5  # since the last pass, after which the followers may sleep
_FAREWELL_SECONDS = 1.0

log = structlog.get_logger()


class Leader:
    def __init__(self) -> None:
        self._link = Link()
        self._changes: deque[Change] = deque()
        self._numbers = count()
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
        """In place of `load_model`."""
        share = ""

        def cut(model: nn.Module) -> str:
            nonlocal share
            share = split(model, self._link.group, settings.split)
            return share

        def load_share() -> tuple[LoadedModel, float]:
            model = load_model(settings, cut)
            return model, pressure(model.trunk)

        model, pressures = RollCall(self._link, settings).load(load_share)
        self._pulse.start()
        log.info("all ranks have loaded", share=share)
        # Costs differ from one machine's, so profiles and what was learned are kept apart.
        fingerprint = hashlib.sha256(f"{model.info.fingerprint} {share}".encode()).hexdigest()[:16]
        return replace(
            model,
            info=model.info.model_copy(update={"fingerprint": fingerprint}),
            trunk=_Trunk(model.trunk, self, max(pressures) / pressures[0]),
        )

    def new_number(self) -> int:
        return next(self._numbers)

    def note(self, *change: str | int | None) -> None:
        """A change to a cache. It travels with the next order, so it costs no call of its own."""
        self._changes.append(list(change))

    def run(self, trunk: Trunk, tokens: mx.array, spans: Sequence[Span]) -> mx.array:
        """Ranks whose graphs differ would hang, so nothing of a pass is left lazy."""
        order = Order(
            action="pass",
            tokens=to_ints(tokens),
            spans=[(cache.number, rows, reversible) for cache, rows, reversible in spans],
        )
        with self._link.turn():
            self._send(order)
            hidden = trunk.forward(tokens, [span._replace(cache=span.cache.own) for span in spans])
            mx.eval(hidden)
            self._last_pass = monotonic()
        return hidden

    def _send(self, order: Order) -> None:
        order["changes"] = [self._changes.popleft() for _ in range(len(self._changes))]
        self._link.broadcast(order)

    def _beat(self) -> None:
        """While the engine makes no pass, this shows each side that the other is alive."""
        with suppress(MtplxError):  # The link has the reason.
            while not self._stopping.wait(REST_SECONDS):
                with self._link.turn():
                    if monotonic() - self._last_pass > _IDLE_SECONDS:
                        self._send(Order(action="rest"))
            with self._link.turn():
                self._send(Order(action="stop"))
                self._link.fail("The daemon is shutting down.")
        mx.clear_streams()


class _Trunk:
    """`scale` makes caches count as on the rank that is shortest of memory."""

    def __init__(self, own: Trunk, leader: Leader, scale: float) -> None:
        self.leader, self.scale, self._own = leader, scale, own
        self.logits, self.tap, self.cache_format = own.logits, own.tap, own.cache_format

    def new_cache(self) -> Cache:
        cache = _Cache(self._own.new_cache(), self)
        self.leader.note("new", cache.number)
        return cache

    def forward(self, tokens: mx.array, spans: Sequence[Span]) -> mx.array:
        return self.leader.run(self._own, tokens, spans)

    def cache_bytes(self, tokens: int) -> int:
        return int(self._own.cache_bytes(tokens) * self.scale)


class _Cache:
    """Rank 0's part of a cache. The followers know theirs by its number."""

    def __init__(self, own: Cache, trunk: _Trunk) -> None:
        self.own, self.number = own, trunk.leader.new_number()
        self.can_cut, self.arrays = own.can_cut, own.arrays
        # These reach this rank's part alone, which is why `disk_cache_bytes` is refused.
        self.export_rows, self.export_rest = own.export_rows, own.export_rest
        self.restore_rows, self.restore_rest = own.restore_rows, own.restore_rest
        self._trunk, self._note = trunk, trunk.leader.note

    def __del__(self) -> None:
        self._note("free", self.number)

    @property
    def offset(self) -> int:
        return self.own.offset

    @property
    def nbytes(self) -> int:
        return int(self.own.nbytes * self._trunk.scale)

    def reserve(self, tokens: int) -> None:
        self.own.reserve(tokens)
        self._note("reserve", self.number, tokens)

    def rollback(self, rows: int) -> None:
        self.own.rollback(rows)
        self._note("rollback", self.number, rows)

    def copy(self, length: int | None = None, room: int = 0, *, consume: bool = False) -> Cache:
        twin = _Cache(self.own.copy(length, room, consume=consume), self._trunk)
        self._note("copy", self.number, twin.number, length, room, consume)
        return twin
