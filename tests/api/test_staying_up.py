"""Hang-ups, slow readers, full queues and failures."""

import gc
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import IncompleteRead

import openai
import pytest

from mtplxd.api import limits, server
from mtplxd.api.daemon.collector import OutputCollector
from mtplxd.api.routes import generation
from mtplxd.client import APIError
from mtplxd.engine.request import Request
from mtplxd.errors import ModelError
from mtplxd.host.commands import failure_of
from mtplxd.host.power import KeepAwake
from mtplxd.schema.routes import CHAT, COMPLETIONS, CONTROLS, EVENTS, MODELS
from tests.support.daemon import HELLO, Gate, running_daemon, wait_until
from tests.support.scripted import BYTES_PER_TOKEN

TEXT = "Hello from the script."


def answer(daemon):
    return daemon.client.chat_completion(HELLO)["choices"][0]["message"]["content"]


def ended(daemon):
    return daemon.client.stats().totals.requests


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("prompt", ["a" * 20000, "a"], ids=["prefill", "decode"])
def test_a_hang_up_stops_the_work_within_one_pass(daemon, model, stream, prompt):
    model.reply, model.before_pass = "x" * 500, (gate := Gate(allowed=2))
    connection = daemon.send("POST", COMPLETIONS, {"prompt": prompt, "stream": stream})
    gate.wait_until_held()
    running = daemon.client.stats().running_requests
    assert [r.phase for r in running] == ["prefill" if len(prompt) > 1 else "decode"]
    assert 0 < running[0].prefilled_tokens < 20000
    connection.close()
    wait_until(lambda: not daemon.daemon.collectors)
    gate.open()
    assert wait_until(lambda: ended(daemon)) == {"cancelled": 1}
    assert len(gate.passes) == 3
    model.reply = TEXT
    assert answer(daemon) == TEXT


def test_a_long_prefill_gets_headers_at_once_and_then_keep_alives(daemon, model, monkeypatch):
    assert limits.KEEP_ALIVE_SECONDS + generation.WAIT_SECONDS < 5
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.02)
    monkeypatch.setattr(generation, "WAIT_SECONDS", 0.01)
    model.before_pass = gate = Gate()
    chunks = daemon.openai().chat.completions.create(model="x", messages=HELLO, stream=True)
    raw = daemon.send("POST", COMPLETIONS, {"prompt": "a", "stream": True}).getresponse()
    assert [raw.readline() for _ in range(6)] == [b": ping\n", b"\n"] * 3
    assert daemon.client.health().status == "ready"
    gate.open()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == TEXT


def test_the_first_token_and_the_end_do_not_wait_for_the_timer(daemon, model, monkeypatch):
    monkeypatch.setattr(generation, "WAIT_SECONDS", 3600)
    monkeypatch.setattr(generation, "STREAM_INTERVAL_SECONDS", 3600)
    model.before_pass = gate = Gate()
    chunks = daemon.client.stream_chat_completion(HELLO, draft_block_size=1)
    next(chunks)
    gate.allowed = 1
    assert next(chunks)["choices"][0]["delta"] == {"content": "H"}
    gate.open()
    assert next(chunks)["choices"][0]["delta"] == {"content": TEXT[1:]}


def test_a_reader_that_stalls_holds_up_nobody_and_is_dropped(daemon, model, monkeypatch):
    monkeypatch.setattr(limits, "CLIENT_SECONDS", 0.2)
    model.reply = lambda prompt: TEXT if "Hello" in prompt else "x" * 30000
    model.delay = 0.001
    body = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 20}
    stalled = [daemon.send("POST", CHAT, {**body, "stream": True}), daemon.send("GET", EVENTS)]
    wait_until(lambda: daemon.client.stats().active_requests)
    assert answer(daemon) == TEXT
    wait_until(lambda: ended(daemon) == {"stop": 1, "cancelled": 1})
    for connection in stalled:
        connection.close()


def test_an_unread_reply_keeps_its_slot_until_it_is_dropped(model, monkeypatch):
    monkeypatch.setattr(limits, "OPEN_COMPLETIONS", 1)
    monkeypatch.setattr(limits, "CLIENT_SECONDS", 0.2)
    model.reply = "x" * 1000
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 20, "draft_block_size": 4}
    with running_daemon(model.load) as daemon:
        unread = daemon.send("POST", CHAT, body).getresponse()
        wait_until(lambda: daemon.fetch("POST", CHAT, {**body, "max_tokens": 1}).status == 200)
        with pytest.raises(IncompleteRead):
            unread.read()


def test_a_full_queue_answers_429_with_retry_after(model):
    model.before_pass = gate = Gate()
    options = {"max_queued": 1}
    with (
        running_daemon(model.load, engine_options=options, max_running_requests=1) as daemon,
        ThreadPoolExecutor() as pool,
    ):
        answers = [pool.submit(answer, daemon) for _ in range(2)]
        gate.wait_until_held()
        wait_until(lambda: daemon.client.stats().queued_requests == 1)
        assert daemon.client.stats().active_requests == 1
        with pytest.raises(openai.RateLimitError) as refusal:
            daemon.openai().chat.completions.create(model="x", messages=HELLO, stream=True)
        assert int(refusal.value.response.headers["Retry-After"]) > 0
        gate.open()
        assert [future.result() for future in answers] == [TEXT, TEXT]


def test_a_prompt_whose_cache_cannot_fit_is_refused_before_prefill(model):
    options = {"cache_bytes": 2000 * BYTES_PER_TOKEN}
    with running_daemon(model.load, engine_options=options) as daemon:
        model.before_pass = gate = Gate(allowed=1000)
        with pytest.raises(APIError, match="maximum context length is 2000") as refusal:
            daemon.client.completion("a" * 5000)
        assert (refusal.value.status, gate.passes) == (400, [])
        assert answer(daemon) == TEXT


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_model_that_raises_fails_that_request_alone(daemon, model, stream):
    passes = iter(range(1000))
    model.before_pass = lambda tokens: 1 / (next(passes) - 2)
    with pytest.raises(openai.APIError, match="ZeroDivisionError") as failure:
        list(daemon.openai().chat.completions.create(model="x", messages=HELLO, stream=stream))
    assert failure.value.type == "server_error"
    assert answer(daemon) == TEXT
    assert ended(daemon) == {"error": 1, "stop": 1}


def test_a_request_that_comes_during_the_load_waits_for_it(model):
    loaded = threading.Event()
    with running_daemon(lambda _: loaded.wait() and model.load(), wait=False) as daemon:
        early = [daemon.send("GET", MODELS), daemon.send("GET", CONTROLS)]
        early.append(daemon.send("POST", CHAT, {"messages": HELLO}))
        wait_until(lambda: daemon.daemon.completion_slots._free < limits.OPEN_COMPLETIONS)
        loaded.set()
        replies = [connection.getresponse() for connection in early]
        assert [reply.status for reply in replies] == [200] * 3
        assert TEXT.encode() in replies[-1].read()


def test_a_request_that_waits_for_a_load_that_fails_is_told(monkeypatch):
    monkeypatch.setattr(limits, "LOAD_SECONDS", 3600)
    failed = threading.Event()
    with running_daemon(lambda _: failed.wait() and 1 / 0, wait=False) as daemon:
        early = daemon.send("POST", CHAT, {"messages": HELLO})
        wait_until(lambda: daemon.daemon.completion_slots._free < limits.OPEN_COMPLETIONS)
        failed.set()
        reply = early.getresponse()
        assert (reply.status, b"shutting down" in reply.read()) == (503, True)


def test_health_is_503_while_loading_and_settings_already_work(model, monkeypatch):
    monkeypatch.setattr(limits, "LOAD_SECONDS", 0.01)
    loaded = threading.Event()
    with running_daemon(lambda _: loaded.wait() and model.load(), wait=False) as daemon:
        health = daemon.fetch("GET", "/health")
        assert (health.status, health.json["status"]) == (503, "loading")
        early = daemon.fetch("POST", CHAT, {"messages": HELLO})
        assert (early.status, early.headers["Retry-After"]) == (503, "1")
        assert daemon.client.stats().model is None
        assert "mtplxd_ready 0" in daemon.fetch("GET", "/metrics").text
        assert daemon.client.update_settings(adaptive_ev_base_depth=1).draft_control is None
        loaded.set()
        wait_until(lambda: daemon.fetch("GET", "/health").status == 200)
        wait_until(lambda: daemon.client.model_controls().draft_control.default == 1)


def test_a_model_that_does_not_load_ends_the_server_with_its_error():
    def load(settings):
        raise ModelError("There is no such model.")

    with pytest.raises(ModelError, match="no such model"), running_daemon(load):
        pytest.fail("it served")


def test_an_idle_model_is_unloaded_stays_healthy_and_comes_back(daemon, model):
    daemon.client.update_settings(idle_unload_seconds=0.01)
    wait_until(lambda: daemon.client.health().status == "unloaded")
    assert daemon.fetch("GET", "/health").status == 200
    assert (answer(daemon), model.loads) == (TEXT, 2)


def test_a_stuck_engine_fails_health(model, monkeypatch):
    monkeypatch.setattr(server, "WATCH_SECONDS", 3600)
    model.before_pass = gate = Gate()
    with running_daemon(model.load, engine_options={"stuck_seconds": 0.01}) as daemon:
        wait_until(lambda: daemon.client.health().status == "ready")
        connection = daemon.send("POST", CHAT, {"messages": HELLO})
        wait_until(lambda: daemon.client.health().status == "stuck")
        assert daemon.fetch("GET", "/health").status == 503
        connection.close()
        gate.open()


def test_a_dead_engine_ends_the_server_with_an_error(model, monkeypatch):
    def die(tokens):
        raise SystemExit("the thread dies")

    monkeypatch.setattr(server, "WATCH_SECONDS", 0.01)
    with running_daemon(model.load) as daemon:
        model.before_pass = die
        assert daemon.fetch("POST", CHAT, {"messages": HELLO}).status == 503
        assert "died" in str(wait_until(lambda: daemon.error))


@pytest.mark.parametrize("during", ["a pass", "a load"])
def test_a_gpu_that_takes_no_more_work_ends_the_server(model, monkeypatch, during):
    def refuse(*_):
        raise RuntimeError(
            "[METAL] Command buffer execution failed: Ignored (for causing prior/excessive GPU "
            "errors) (00000004:kIOGPUCommandBufferCallbackErrorSubmissionsIgnored)"
        )

    monkeypatch.setattr(server, "WATCH_SECONDS", 0.01)
    with running_daemon(lambda _: refuse() if model.loads else model.load()) as daemon:
        if during == "a load":
            daemon.client.update_settings(idle_unload_seconds=0.01)
            wait_until(lambda: daemon.client.health().status == "unloaded")
        model.before_pass = refuse
        assert daemon.fetch("POST", CHAT, {"messages": HELLO}).status == 503
        assert "SubmissionsIgnored" in str(wait_until(lambda: daemon.error))


def test_no_helper_process_is_forked(model, monkeypatch):
    monkeypatch.setattr(subprocess, "_fork_exec", lambda *_: pytest.fail("it forked"))
    assert failure_of("false", seconds=5) == "exit status 1"
    model.reply = "{}"
    with running_daemon(model.load) as daemon:
        engine, armed = daemon.daemon.engine, []
        engine._awake = awake = KeepAwake(shutil.which("true"))
        awake.hold = lambda: (armed.append(engine._watchdog._step), KeepAwake.hold(awake))
        reply = daemon.client.chat_completion(HELLO, response_format={"type": "json_object"})
    assert (reply["choices"][0]["message"]["content"], {*map(bool, armed)}) == ("{}", {True})


def test_requests_leave_nothing_behind_however_they_end(daemon, model):
    def alive():
        gc.collect()
        return sum(type(thing) in (OutputCollector, Request) for thing in gc.get_objects())

    before = alive()
    model.reply, model.delay = "x" * 30000, 0.001
    for stream in (False, True):
        body = {"prompt": "a", "stream": stream}
        assert daemon.fetch("POST", COMPLETIONS, {**body, "max_tokens": 3}).status == 200
        connection = daemon.send("POST", COMPLETIONS, body)
        wait_until(lambda: daemon.client.stats().active_requests)
        connection.close()
        wait_until(lambda: not daemon.client.stats().running_requests)
    model.before_pass = lambda tokens: 1 / 0
    assert daemon.fetch("POST", COMPLETIONS, {"prompt": "b"}).status == 500
    wait_until(lambda: alive() <= before, seconds=5)
