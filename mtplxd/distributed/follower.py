"""The other ranks: each runs its share of the trunk as rank 0 orders, and decides nothing."""

import signal
import threading
import time
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import structlog

from mtplxd.distributed.link import REST_SECONDS, Link
from mtplxd.distributed.orders import Change, Order
from mtplxd.distributed.roll_call import RollCall, pressure
from mtplxd.distributed.splitting import split
from mtplxd.engine import memory
from mtplxd.errors import MtplxError
from mtplxd.host.interrupts import exit_now
from mtplxd.models import adapters, stock
from mtplxd.models.anatomy import dissect
from mtplxd.models.backend import current_backend
from mtplxd.models.loading import find_trunk, read_weights, share_kv_bits, trunk_bits
from mtplxd.models.protocols import Cache, Span, Trunk
from mtplxd.models.trunk import build_trunk
from mtplxd.settings import Settings

_WATCH_SECONDS = 0.2

log = structlog.get_logger()


def follow(settings: Settings) -> None:
    """Until rank 0 stops. A collective call cannot be interrupted, so a fault ends the process."""
    link = Link()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: exit_now(0))
    thread = threading.Thread(target=_live, args=(link, settings), name="mtplxd-rank", daemon=True)
    thread.start()
    while thread.is_alive() and not link.failure:
        thread.join(_WATCH_SECONDS)
    if link.failure:
        log.error(link.failure)
        exit_now(1)
    log.info("stopped")


def _live(link: Link, settings: Settings) -> None:
    try:
        trunk, _ = RollCall(link, settings).load(lambda: _load(link, settings))
        log.info("ready", rank=link.group.rank(), ranks=link.size)
        _Follower(trunk).serve(link)
    except MtplxError as error:
        link.fail(str(error))
    except Exception as error:
        log.exception("this rank failed")
        link.fail(repr(error))
    finally:
        mx.clear_streams()


def _load(link: Link, settings: Settings) -> tuple[Trunk, float]:
    """Its share of the trunk, with no tokenizer, drafter or output matrix."""
    backend = current_backend()
    backend.prepare()
    stored = find_trunk(settings)
    model = stock.open_model(stored, trust_remote_code=settings.trust_remote_code)
    anatomy = dissect(model)
    bits = trunk_bits(settings, backend, anatomy)

    def cut(model: nn.Module) -> str:
        share = split(model, link.group, settings.split)
        adapters.text_model(model).pop("lm_head", None)
        return share

    quantization, _ = read_weights(stored, model, bits, cut=cut)
    kv_bits = share_kv_bits(settings, backend, quantization)
    trunk = build_trunk(model, replace(anatomy, projection=anatomy.embedding), backend, kv_bits)
    backend.limit_memory()
    return trunk, pressure(trunk)


class _Follower:
    def __init__(self, trunk: Trunk) -> None:
        self._trunk = trunk
        self._caches: dict[int, Cache] = {}

    def serve(self, link: Link) -> None:
        is_tidy = False
        while True:
            with link.turn():
                order: Order = link.broadcast()
                for change in order["changes"]:
                    self._change(change)
                if order["action"] == "pass":
                    self._pass(order)
            if order["action"] == "stop":
                return
            if order["action"] == "rest":
                if order["changes"] or not is_tidy:
                    mx.eval([cache.arrays() for cache in self._caches.values()])
                    memory.return_to_system()
                time.sleep(REST_SECONDS)
            is_tidy = order["action"] == "rest"

    def _pass(self, order: Order) -> None:
        spans = [Span(self._caches[n], rows, reversible) for n, rows, reversible in order["spans"]]
        hidden = self._trunk.forward(mx.array(order["tokens"], mx.int32), spans)
        mx.eval(hidden, [span.cache.arrays() for span in spans])

    def _change(self, change: Change) -> None:
        caches = self._caches
        match change:
            case ["new", number]:
                caches[number] = self._trunk.new_cache()
            case ["free", number]:
                del caches[number]
            case ["reserve", number, tokens]:
                caches[number].reserve(tokens)
            case ["rollback", number, rows]:
                caches[number].rollback(rows)
            case ["copy", number, twin, length, room, consume]:
                caches[twin] = caches[number].copy(length, room, consume=consume)
            case _:
                raise ValueError("rank 0 sent an unknown change")
