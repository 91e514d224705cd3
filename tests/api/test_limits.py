"""Requests that would crash, bloat or stall the daemon. benchmarks/limits.py has the timings."""

import gc
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from mtplxd.api import limits
from mtplxd.api.daemon import workers
from mtplxd.api.http.bodies import parse_object
from mtplxd.chat.grammar import masks, sandbox
from mtplxd.schema.routes import CHAT
from tests.support.daemon import HELLO, Gate, running_daemon, wait_until
from tests.support.hostile import chain_of_references, following, optional_letters
from tests.support.scripted import TEMPLATE, ScriptedModel

TEXT = "Hello from the script."
ENDLESS = "{% for a in range(n or 0) %}{% for b in range(n) %}{% endfor %}{% endfor %}" + TEMPLATE
BOOLEAN = following({"type": "boolean"})


def zygotes():
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            found += [child] * ("mtplxd.chat.grammar.zygote" in child.cmdline())
    return found


def sandboxes():
    return [sandbox for zygote in zygotes() for sandbox in zygote.children()]


def worker_threads():
    return [thread for thread in threading.enumerate() if thread.name == "mtplxd-worker"]


def answer(daemon, **fields):
    return daemon.client.chat_completion(HELLO, **fields)["choices"][0]["message"]["content"]


def refusal(daemon, **fields):
    reply = daemon.fetch("POST", CHAT, {"messages": HELLO, **fields})
    return reply.status, reply.json["error"]["code"], reply.json["error"]["message"]


@pytest.fixture(autouse=True)
def no_sandbox_is_left():
    gc.collect()
    wait_until(lambda: not sandboxes())
    yield
    wait_until(lambda: not sandboxes())


@pytest.fixture
def unhurried(monkeypatch):
    monkeypatch.setattr(masks, "COMPILE_SECONDS", 3600)
    monkeypatch.setattr(limits, "PREPARE_SECONDS", 3600)


def test_the_zygote_starts_without_the_heavy_packages():
    code = "import sys, mtplxd.chat.grammar.zygote; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "llguidance" in imported
    assert not imported & {"mlx", "numpy", "pydantic", "transformers"}


def test_a_long_chain_of_references_gets_a_reply_or_a_400(daemon):
    body = {"messages": HELLO, "max_tokens": 5, **following(chain_of_references(1000))}
    assert daemon.fetch("POST", CHAT, body).status in (200, 400)
    assert answer(daemon) == TEXT


def test_a_pattern_that_takes_much_memory_is_refused(daemon, unhurried, monkeypatch):
    monkeypatch.setattr(sandbox, "MEMORY_BYTES", 20 * 2**20)
    status, code, message = refusal(daemon, **following(optional_letters(60_000)))
    assert (status, code, "over 20 MiB" in message) == (400, "invalid_schema", True)
    assert answer(daemon, **BOOLEAN) in ("true", "false")


def test_a_pattern_that_takes_long_is_refused(daemon, monkeypatch):
    monkeypatch.setattr(masks, "COMPILE_SECONDS", 0.05)
    status, code, message = refusal(daemon, **following(optional_letters(60_000)))
    assert (status, code, "takes too long" in message) == (400, "invalid_schema", True)


def test_all_of_a_requests_sandboxes_share_its_time(daemon, monkeypatch):
    monkeypatch.setattr(limits, "PREPARE_SECONDS", 0.3)
    monkeypatch.setattr(limits, "PREPARE_SECONDS_A_TOKEN", 0)
    monkeypatch.setattr(masks, "COMPILE_SECONDS", 3600)
    fields = following(optional_letters(10_000))
    assert refusal(daemon, n=16, **fields)[1] in ("invalid_schema", "request_too_complex")


def test_slow_schemas_take_one_core_hold_up_nobody_and_stop_with_their_clients(
    daemon, unhurried, monkeypatch
):
    monkeypatch.setattr(sandbox, "MEMORY_BYTES", 2**30)
    body = {"messages": HELLO, **following(optional_letters(60_000))}
    connections = [daemon.send("POST", CHAT, body) for _ in range(6)]
    wait_until(lambda: [each.status() for each in sandboxes()].count("stopped") == 5)
    assert answer(daemon, **BOOLEAN) in ("true", "false")
    for connection in connections:
        connection.close()
    wait_until(lambda: not sandboxes() and not worker_threads())
    assert answer(daemon) == TEXT


def test_a_stalled_sandbox_fails_its_reply_alone_and_blames_no_schema(daemon, model, monkeypatch):
    answer(daemon, **BOOLEAN)
    monkeypatch.setattr(sandbox, "STALLED_SECONDS", 0.3)
    wait_until(lambda: not sandboxes())
    model.before_pass = lambda tokens: [each.suspend() for each in sandboxes()]
    assert daemon.fetch("POST", CHAT, {"messages": HELLO, **BOOLEAN}).status == 503
    assert answer(daemon) == TEXT


def test_masks_may_not_spend_more_than_their_rows_earn(daemon, model, monkeypatch):
    monkeypatch.setattr(masks, "ROW_SECONDS", 0)
    monkeypatch.setattr(masks, "SAVED_SECONDS", 0.001)
    model.reply = json.dumps("x" * 2000)
    assert "takes too long" in refusal(daemon, **following({"type": "string"}))[2]


@pytest.mark.parametrize("victims", [sandboxes, lambda: [*sandboxes(), *zygotes()]])
def test_a_crash_in_a_reply_fails_that_reply_alone(daemon, model, victims):
    before = {*sandboxes(), *zygotes()}
    model.before_pass = gate = Gate()
    with ThreadPoolExecutor() as pool:
        failure = pool.submit(refusal, daemon, **BOOLEAN)
        gate.wait_until_held()
        for victim in set(victims()) - before:
            victim.kill()
            wait_until(lambda v=victim: v.status() == "zombie" if v.is_running() else True)
        gate.open()
    assert "crashed" in failure.result()[2]
    assert answer(daemon, **BOOLEAN) in ("true", "false")


@pytest.mark.parametrize(("limit", "value"), [("MOST_AT_ONCE", 0), ("MEMORY_BYTES_IN_ALL", -1)])
def test_all_sandboxes_together_are_bounded(daemon, monkeypatch, limit, value):
    monkeypatch.setattr(sandbox, limit, value)
    assert refusal(daemon, **BOOLEAN)[:2] == (429, "queue_full")
    assert answer(daemon) == TEXT


def test_a_hang_up_in_a_reply_with_a_schema_is_no_error(daemon, model):
    model.reply, model.before_pass = json.dumps("x" * 500), (gate := Gate(allowed=2))
    connection = daemon.send("POST", CHAT, {"messages": HELLO, **following({"type": "string"})})
    gate.wait_until_held()
    connection.close()
    wait_until(lambda: not sandboxes())
    gate.open()
    assert wait_until(lambda: daemon.client.stats().totals.requests) == {"cancelled": 1}


def test_a_template_that_runs_on_is_stopped(monkeypatch):
    monkeypatch.setattr(limits, "PREPARE_SECONDS", 0.05)
    with running_daemon(ScriptedModel(template=ENDLESS, context_length=999).load) as daemon:
        assert refusal(daemon, chat_template_kwargs={"n": 99_999})[:2] == (
            400,
            "request_too_complex",
        )
        wait_until(lambda: not worker_threads())
        assert answer(daemon) == TEXT


def test_endless_work_holds_up_no_small_request_and_stops_with_its_client(unhurried):
    body = {"messages": HELLO, "chat_template_kwargs": {"n": 99_999}}
    large = body | {"padding": "x" * limits.LARGE_BODY_BYTES}
    with running_daemon(ScriptedModel(template=ENDLESS).load) as daemon:
        connections = [daemon.send("POST", CHAT, each) for each in (body, *[large] * 4)]
        wait_until(lambda: len(worker_threads()) == 1 + limits.LARGE_BODIES_AT_ONCE)
        assert answer(daemon) == TEXT
        for connection in connections:
            connection.close()
        wait_until(lambda: not worker_threads())


def test_other_threads_run_while_a_huge_logit_bias_is_parsed():
    body = json.dumps({"logit_bias": dict.fromkeys(range(300_000), 0.5)}).encode()
    inside, done = [], threading.Event()

    def parse():
        assert len(parse_object(body)["logit_bias"]) == 300_000
        done.set()

    thread = threading.Thread(target=parse)
    thread.start()
    while not done.wait(0.001):
        frame = sys._current_frames().get(thread.ident)
        inside += [frame] * bool(frame and frame.f_back.f_code.co_name == "raw_decode")
    assert inside


def test_a_bias_on_every_token_is_served_and_one_on_more_is_refused(daemon, model):
    every = dict.fromkeys(range(model.info.vocab_size), 0.5)
    assert answer(daemon, logit_bias=every) == TEXT
    assert refusal(daemon, logit_bias=dict.fromkeys(range(50_000), 1))[0] == 400


def test_memory_is_given_back_after_large_bodies_and_not_after_small_ones(daemon, monkeypatch):
    calls = []
    monkeypatch.setattr(workers, "_TRIM_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(workers.heap, "_call", lambda name, *values: calls.append((name, values)))
    assert daemon.fetch("POST", CHAT, {"messages": 1}).status == 400
    assert not [call for call in calls if call[0] == "mallopt"]
    assert daemon.fetch("POST", CHAT, {"messages": "x" * 2**21}).status == 400
    wait_until(lambda: calls[-1] == ("mallopt", (-1, 2**26)))
    assert {("mallopt", (-1, 2**18)), ("malloc_trim", (0,))} <= set(calls)
