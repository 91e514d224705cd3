"""Several engines within one budget, on one device."""

import random
import threading
import time
from contextlib import ExitStack, contextmanager
from itertools import pairwise

import pytest

from mtplxd.engine import engine as engine_module
from mtplxd.engine.kv import memory
from mtplxd.engine.pool import lifecycle, time_slices
from mtplxd.engine.request import BlockingCollector, Request
from mtplxd.loader.engines import create_engine
from mtplxd.settings import Settings
from mtplxd.telemetry import Telemetry
from tests.support.daemon import wait_until
from tests.support.scripted import BYTES_PER_TOKEN, fresh_controller
from tests.support.shelf import WEIGHTS, Shelf

REPLY = list(range(33, 127)) * 3


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(memory, "_RESERVED_TOKENS", 20)
    monkeypatch.setattr(lifecycle.gc, "collect", lambda: None)
    # A wake-up that is missed must hang the test, and not merely slow it.
    monkeypatch.setattr(engine_module, "_IDLE_POLL_SECONDS", 3600)


@contextmanager
def engines(shelf, models_that_fit, tokens):
    options = shelf.options(models_that_fit * WEIGHTS + tokens * BYTES_PER_TOKEN)
    settings = [Settings(model=name, context_drafts=False) for name in shelf]
    for model in shelf.values():
        # One that gave way for memory reads its reply so far as part of its prompt.
        model.reply = lambda prompt: REPLY[len(prompt.lstrip()) :]
    with ExitStack() as stack:
        first = create_engine(
            settings[0], make_controller=fresh_controller, load=shelf.load, **options
        )
        every = [stack.enter_context(first)]
        for own in settings[1:]:
            every.append(sibling := first.sibling(own, Telemetry()))
            stack.callback(sibling.stop)
            with sibling.expect() as loaded:
                loaded.result(30)
        yield every, options["budget"]


def start(engine, length, max_tokens, name="test"):
    collector = BlockingCollector()
    collector.stop = engine.submit(Request(name, [32] * length, max_tokens), collector).cancel
    return collector


def finished(collector):
    return collector.result(timeout=30)


def meet(shelf):
    """Keep every model's reply from ending before all have begun."""
    begun = set()

    def before_pass(name):
        begun.add(name)
        time.sleep(0 if len(begun) == len(shelf) else 0.01)

    for name, model in shelf.items():
        model.before_pass = lambda tokens, name=name: before_pass(name)


@pytest.mark.parametrize("seed", range(2))
def test_weights_and_caches_stay_within_the_budget_and_every_request_ends(seed):
    shelf, dice, excess = Shelf("a", "b", "c"), random.Random(seed), []

    def check(tokens):
        with budget.lock:
            excess.append(sum(share.held for share in budget.reservations) - budget.total)
        schedulers = [engine.lifecycle.scheduler for engine in every]
        used = sum(WEIGHTS + each.queues.demand()[0] for each in schedulers if each)
        excess.append(used - budget.total)

    with engines(shelf, 2, 400) as (every, budget):
        for model in shelf.values():
            model.before_pass = check
        asked = []
        for number in range(30):
            length, most = dice.randint(3, 120), dice.randint(1, 60)
            asked.append((start(dice.choice(every), length, most, str(number)), most))
            if dice.random() < 0.15:
                dice.choice(asked)[0].stop()
            if dice.random() < 0.3:
                finished(dice.choice(asked)[0])
        for collector, most in asked:
            tokens, _, outcome = finished(collector)
            assert tokens == REPLY[: len(tokens) if outcome.finish_reason == "cancelled" else most]
    assert max(excess) <= 0
    assert len(shelf.loaded) > 4


def test_a_reply_that_grows_takes_an_idle_models_cache_and_then_its_weights():
    with engines(Shelf("a", "b"), 2, 200) as ((a, b), _):
        finished(start(b, 60, 1))
        assert wait_until(lambda: b.lifecycle.scheduler.queues.kv.prefixes.nbytes)
        assert finished(start(a, 10, 170)).tokens == REPLY[:170]
        assert (b.status, b.lifecycle.scheduler.queues.kv.prefixes.nbytes) == ("ready", 0)
        assert finished(start(a, 10, 250)).tokens == REPLY[:250]
        assert b.status == "unloaded"


def test_of_two_replies_that_each_wait_for_the_others_memory_one_is_cut_short():
    shelf = Shelf("a", "b")
    meet(shelf)
    with engines(shelf, 2, 200) as (every, _):
        replies = [finished(each) for each in [start(engine, 10, 250) for engine in every]]
    short, whole = sorted(replies, key=lambda reply: len(reply.tokens))
    assert (whole.tokens, short.outcome.finish_reason) == (REPLY[:250], "length")
    assert short.tokens == REPLY[: len(short.tokens)] != whole.tokens


def test_busy_engines_take_turns_so_that_neither_times_the_others_pass(monkeypatch):
    monkeypatch.setattr(time_slices, "_SLICE_SECONDS", 0.002)
    shelf, device, order, overlaps = Shelf("a", "b"), threading.Lock(), [], []

    def occupy(name):
        overlaps.append(device.locked())
        with device:
            order.append(name)
            time.sleep(0.001)

    with engines(shelf, 2, 2000) as (every, _):
        for name, model in shelf.items():
            model.before_pass = lambda tokens, name=name: occupy(name)
        for collector in [start(engine, 10, 250) for engine in every]:
            assert finished(collector).tokens == REPLY[:250]
    assert not any(overlaps)
    assert sum(one != other for one, other in pairwise(order)) > 2
