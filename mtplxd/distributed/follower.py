"""The other ranks: each runs its share of the target as rank 0 says, and decides nothing."""

import signal
import threading
import time

import mlx.core as mx
import mlx.nn as nn
import structlog

from mtplxd.distributed.handshake import Handshake, pressure
from mtplxd.distributed.link import REST_SECONDS, Change, Link, Message
from mtplxd.distributed.splitting import split
from mtplxd.engine.kv import memory
from mtplxd.errors import MtplxError
from mtplxd.host.interrupts import exit_now
from mtplxd.loader.loading import find_checkpoint, read_weights, target_bits
from mtplxd.models import adapters, mlx_lm_loader
from mtplxd.models.backend import current_backend
from mtplxd.models.language_model import build_share
from mtplxd.models.parts import find_parts
from mtplxd.models.protocols import Cache, ForwardBatch, LanguageModel, Span
from mtplxd.settings import Settings

_WATCH_SECONDS = 0.2

log = structlog.get_logger()


def follow(settings: Settings) -> None:
    """Run until rank 0 stops. A collective call cannot be interrupted, so a fault exits."""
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
        target, _ = Handshake(link, settings).load(lambda: _load(link, settings))
        log.info("ready", rank=link.group.rank(), ranks=link.size)
        _Follower(target).serve(link)
    except MtplxError as error:
        link.fail(str(error))
    except Exception as error:
        log.exception("this rank failed")
        link.fail(repr(error))
    finally:
        mx.clear_streams()


def _load(link: Link, settings: Settings) -> tuple[LanguageModel, float]:
    """This rank's share of the target, with no tokenizer, drafter or output matrix."""
    backend = current_backend()
    backend.prepare()
    stored = find_checkpoint(settings)
    model = mlx_lm_loader.open_model(stored, trust_remote_code=settings.trust_remote_code)
    parts = find_parts(model)
    bits = target_bits(settings, backend, parts)

    def cut(model: nn.Module) -> str:
        share = split(model, link.group, settings.split)
        if "lm_head" in (text := adapters.text_model(model)):
            text.lm_head = nn.Identity()
        return share

    read_weights(stored, model, bits, cut=cut)
    target = build_share(model, parts, backend, settings.kv_bits)
    backend.limit_memory()
    return target, pressure(target)


class _Follower:
    """One rank's share of the target, and of each cache."""

    def __init__(self, target: LanguageModel) -> None:
        self._target = target
        self._caches: dict[int, Cache] = {}

    def serve(self, link: Link) -> None:
        is_trimmed = False
        while True:
            with link.exclusive():
                message: Message = link.broadcast()
                for change in message["changes"]:
                    self._change(change)
                if message["action"] == "pass":
                    self._pass(message)
            if message["action"] == "stop":
                return
            if message["action"] == "rest":
                if message["changes"] or not is_trimmed:
                    mx.eval([cache.arrays() for cache in self._caches.values()])
                    memory.return_to_system()
                time.sleep(REST_SECONDS)
            is_trimmed = message["action"] == "rest"

    def _pass(self, message: Message) -> None:
        spans = [Span(self._caches[n], rows, undo) for n, rows, undo in message["spans"]]
        tokens = mx.array(message["tokens"], mx.int32)
        hidden = self._target.forward(ForwardBatch(spans, message["positions"], tokens))
        mx.eval(hidden, [span.cache.arrays() for span in spans])

    def _change(self, change: Change) -> None:
        caches = self._caches
        match change:
            case ["new", number]:
                caches[number] = self._target.new_cache()
            case ["free", number]:
                del caches[number]
            case ["reserve", number, tokens]:
                caches[number].reserve(tokens)
            case ["rollback", number, rows]:
                caches[number].rollback(rows)
            case ["copy", number, twin, length]:
                caches[twin] = caches[number].copy(length)
            case _:
                raise ValueError("rank 0 sent an unknown change")
