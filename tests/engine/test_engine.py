"""Sharing the engine, and keeping it up."""

import threading
import time
import weakref
from dataclasses import replace

import pytest

from mtplxd.controller import DepthController
from mtplxd.engine import engine as engine_module
from mtplxd.engine.kv import memory
from mtplxd.engine.pool import lifecycle
from mtplxd.engine.request import BlockingCollector, Request
from mtplxd.errors import BusyError, ModelError, RequestError, UnavailableError
from mtplxd.host.power import KeepAwake
from mtplxd.loader.engines import create_engine
from mtplxd.settings import Settings
from tests.support.scripted import BYTES_PER_TOKEN, ScriptedModel, fresh_controller, running

REPLY = list(range(33, 127))


@pytest.fixture
def model():
    return ScriptedModel(REPLY)


class Gate:
    """Holds the engine inside target pass number `at`, and notes the size of every pass."""

    def __init__(self, model, at=1):
        self.passes, self._at = [], at
        self.reached, self._opened = threading.Event(), threading.Event()
        self.open = self._opened.set
        model.before_pass = self._pass

    def _pass(self, tokens):
        self.passes.append(len(tokens))
        if len(self.passes) == self._at:
            self.reached.set()
            self._opened.wait(30)


def request(name="test", length=3, **fields):
    return Request(name, [65] * length, **fields)


def start(engine, *args, **fields):
    collector = BlockingCollector()
    collector.cancel = engine.submit(request(*args, **fields), collector).cancel
    return collector


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize(
    ("length", "reply"), [(30_000, REPLY), (3, REPLY * 300)], ids=["prefill", "reply"]
)
def test_a_short_request_is_not_stuck_behind_a_long_one(model, length, reply):
    model.reply, model.delay = reply, 0.002
    gate = Gate(model)
    with running(model, draft_block_size=1) as engine:
        long = start(engine, "long", length)
        gate.reached.wait()
        short = start(engine, "short", 4, max_tokens=5)
        gate.open()
        assert short.result().tokens == REPLY[:5]
        long.cancel()
        assert long.result().outcome.finish_reason == "cancelled"


@pytest.mark.parametrize("length", [3, 5000], ids=["round", "chunk"])
def test_a_cancel_stops_the_work_within_one_step(model, length):
    gate = Gate(model, at=3)
    with running(model) as engine:
        first = start(engine, length=length)
        gate.reached.wait()
        first.cancel()
        gate.open()
        assert first.result().outcome.finish_reason == "cancelled"
        assert len(gate.passes) == 3
        tokens, _, outcome = engine.run(request(length=length))
    assert tokens == REPLY
    assert outcome.usage.prompt_tokens_details.cached_tokens == (3 * 256 if length > 3 else 2)


def test_the_queue_is_bounded_and_a_cancelled_request_leaves_it_unread(model):
    gate = Gate(model)
    with running(model, limits={"max_queued": 2}, max_running_requests=1) as engine:
        first, second, third = (start(engine, str(length), length) for length in (3, 4, 5))
        with pytest.raises(BusyError):
            start(engine, "refused")
        second.cancel()
        gate.open()
        assert second.result().outcome.finish_reason == "cancelled"
        assert (
            first.result().tokens == third.result().tokens == engine.run(request()).tokens == REPLY
        )
    assert model.prompts == ["AAA", "AAAAA", "AAA"]


def test_a_live_change_applies_from_the_next_round(model):
    gate = Gate(model, at=3)
    with running(model, draft_block_size=1) as engine:
        reply = start(engine)
        gate.reached.wait()
        changed = Settings(draft_block_size=3)
        engine.update(changed)
        gate.open()
        tokens, rounds, _ = reply.result()
        assert engine.controller.settings is changed
    assert ([round.depth for round in rounds[:4]], tokens) == ([1, 1, 3, 3], REPLY)


def test_a_failing_listener_fails_alone(model):
    class Broken(BlockingCollector):
        def on_tokens(self, tokens, round):
            raise OSError

        on_error = on_tokens

    with running(model) as engine:
        engine.submit(request("broken"), Broken())
        assert engine.run(request()).tokens == REPLY


def test_a_long_step_is_stuck_and_idleness_is_not(model):
    gate = Gate(model)
    with running(model, limits={"stuck_seconds": 0.02}) as engine:
        time.sleep(0.03)
        assert not engine.stuck()
        reply = start(engine)
        eventually(engine.stuck)
        gate.open()
        reply.result()
        eventually(lambda: not engine.stuck())


def test_stopping_fails_what_is_unfinished_even_if_the_thread_hangs(model):
    gate = Gate(model)
    with running(model) as engine:
        reply = start(engine)
        gate.reached.wait()
        assert not engine.stop(timeout=0.01)
        with pytest.raises(UnavailableError):
            reply.result()
        with pytest.raises(UnavailableError):
            start(engine)
        gate.open()
    assert engine.status == "stopped"


@pytest.mark.parametrize("error", [ModelError("no such model"), ValueError("no such model")])
def test_a_failed_load_is_reported(error):
    def load(settings):
        raise error

    engine = create_engine(Settings(), make_controller=fresh_controller, load=load)
    with pytest.raises(UnavailableError, match="loading"):
        start(engine)
    with pytest.raises(ModelError, match="no such model"), engine:
        pass
    assert engine.status == "failed"
    with pytest.raises(UnavailableError, match="no such model"):
        start(engine)


def test_an_idle_model_is_freed_and_comes_back_with_what_was_learned(model):
    loaded = []

    def load(settings):
        fresh = model.load()
        loaded.append(weakref.ref(fresh))
        return fresh

    with create_engine(Settings(), make_controller=fresh_controller, load=load) as engine:
        engine.run(request())
        controller = engine.controller
        engine.update(Settings(idle_unload_seconds=0.05))
        eventually(lambda: engine.status == "unloaded")
        assert loaded[0]() is None
        assert engine.run(request()).tokens == REPLY
        assert (len(loaded), engine.controller) == (2, controller)


def test_freed_memory_goes_back_to_the_system_once_after_work(model, monkeypatch):
    trims = []
    monkeypatch.setattr(engine_module, "_IDLE_POLL_SECONDS", 0.001)
    monkeypatch.setattr(lifecycle, "_TRIM_AFTER_SECONDS", 0.0)
    monkeypatch.setattr(memory, "return_to_system", lambda: trims.append(True))
    with running(model) as engine:
        eventually(lambda: trims)
        engine.run(request())
        eventually(lambda: len(trims) > 1)
        time.sleep(0.02)
    assert len(trims) == 2


def test_a_model_that_changed_while_unloaded_is_not_served(model):
    with running(model, idle_unload_seconds=0.01) as engine:
        eventually(lambda: engine.status == "unloaded")
        model.info = model.info.model_copy(update={"fingerprint": "other"})
        with pytest.raises(UnavailableError, match="changed"):
            engine.run(request())
        assert engine.status == "unloaded"


def test_a_reload_keeps_its_head_though_a_better_one_has_come(model):
    found = ["first"]

    def load(settings):
        model.info = model.info.model_copy(update={"head": settings.head or found[-1]})
        return model.load()

    with create_engine(
        Settings(idle_unload_seconds=0.01), make_controller=fresh_controller, load=load
    ) as engine:
        eventually(lambda: engine.status == "unloaded")
        found.append("better")
        assert engine.run(request()).tokens == REPLY
        assert engine.info.head == "first"


def test_a_model_that_does_not_load_again_fails_requests_and_not_the_engine(model):
    away = threading.Event()

    def load(settings):
        if away.is_set():
            raise ModelError("the folder is gone")
        return model.load()

    with create_engine(
        Settings(idle_unload_seconds=0.01), make_controller=fresh_controller, load=load
    ) as engine:
        eventually(lambda: engine.status == "unloaded")
        away.set()
        with pytest.raises(UnavailableError, match="the folder is gone"):
            engine.run(request())
        away.clear()
        assert engine.run(request()).tokens == REPLY


def test_a_reload_that_hangs_is_stuck(model):
    loads = threading.Semaphore(1)

    def load(settings):
        loads.acquire(timeout=30)
        return model.load()

    settings = Settings(idle_unload_seconds=0.01)
    with create_engine(
        settings, make_controller=fresh_controller, load=load, stuck_seconds=0.02
    ) as engine:
        eventually(lambda: engine.status == "unloaded")
        reply = start(engine)
        eventually(engine.stuck)
        loads.release()
        assert reply.result().tokens == REPLY


def test_what_was_learned_is_saved_at_the_end_and_warm_up_teaches_nothing(model, monkeypatch):
    saved = []
    monkeypatch.setattr(DepthController, "save", lambda self: saved.append(self))
    with running(model) as engine:
        assert engine.controller.steps == 0
        engine.run(request())
    assert len(saved) == 1


def test_the_machine_is_kept_awake_only_while_a_request_runs(model, monkeypatch):
    held = threading.Event()
    monkeypatch.setattr(KeepAwake, "hold", lambda self: held.set())
    monkeypatch.setattr(KeepAwake, "release", lambda self: held.clear())
    during = set()
    with running(model) as engine:
        assert not held.is_set()
        engine.run(request(), lambda tokens, round: during.add(held.is_set()))
        eventually(lambda: not held.is_set())
    assert during == {True}


def small(tokens):
    return {"cache_bytes": tokens * BYTES_PER_TOKEN}


def test_a_prompt_too_large_for_memory_is_refused_before_prefill(model):
    gate = Gate(model, at=0)
    with running(model, limits=small(200)) as engine:
        with pytest.raises(RequestError, match="memory for 200") as refusal:
            start(engine, length=200)
        assert (refusal.value.code, gate.passes) == ("context_length_exceeded", [])
        assert engine.run(request()).tokens == REPLY
        assert engine.run(request(length=190)).tokens == REPLY[:10]


def test_a_request_waits_for_the_memory_that_another_holds(model):
    gate = Gate(model)
    with running(model, limits=small(300), draft_block_size=0, prefix_cache_bytes=0) as engine:
        replies = [start(engine, name, 150, max_tokens=20) for name in "ab"]
        gate.open()
        assert [reply.result().tokens for reply in replies] == [REPLY[:20]] * 2
    assert gate.passes == [150, *[1] * 19] * 2


def test_the_prefix_cache_gives_way_to_requests_and_to_the_machine(model, monkeypatch):
    def cached(token, length):
        done = engine.run(replace(request(max_tokens=1), prompt=[token] * length))
        return done.outcome.usage.prompt_tokens_details.cached_tokens

    with running(model, limits=small(300)) as engine:
        assert [cached(65, 100), cached(66, 100), cached(65, 100)] == [0, 0, 99]
        assert [cached(67, 250), cached(65, 100), cached(65, 100)] == [0, 0, 99]
        monkeypatch.setattr(memory, "shortage", lambda: 2**30)
        assert [cached(66, 100), cached(65, 100)] == [0, 0]
