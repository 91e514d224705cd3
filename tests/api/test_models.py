"""Several models in one daemon: choosing, loading on demand, one budget, and `use`."""

import gc
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from structlog.testing import capture_logs

from mtplxd.client import APIError, MTPLXClient
from mtplxd.engine.pool.memory_budget import MemoryBudget
from mtplxd.errors import ModelError
from mtplxd.models.backend import Backend
from mtplxd.schema import routes
from tests.support.daemon import HELLO, Gate, running_daemon, wait_until
from tests.support.hub import local_hub
from tests.support.models import tiny_model
from tests.support.scripted import BYTES_PER_TOKEN
from tests.support.shelf import WEIGHTS, Shelf

ROOM_FOR_CACHES = 4000 * BYTES_PER_TOKEN


@pytest.fixture
def shelf():
    return Shelf("a", "b", "c")


def answer(daemon, model=None, **fields):
    reply = daemon.client.chat_completion(HELLO, model=model, **fields)
    return reply["model"], reply["choices"][0]["message"]["content"]


def states(daemon):
    return {model.id: model.status for model in daemon.client.stats().models}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two real models, and the text that each gives alone."""
    dense = tiny_model(tmp_path_factory.mktemp("dense"), head=True)
    names = [str(dense.folder), str(tiny_model(tmp_path_factory.mktemp("other"), seed=7).folder)]
    alone = {}
    for name, head in zip(names, (str(dense.head), None), strict=True):
        with running_daemon(model=name, head=head) as daemon:
            alone |= {(name, seed): write(daemon, name, seed) for seed in range(4)}
    assert len(set(alone.values())) == len(alone)
    return {"model": names[0], "head": str(dense.head), "models": names[1]}, alone


def write(daemon, name, seed):
    fields = {"max_tokens": 40, "temperature": 1, "seed": seed, "ignore_eos": True}
    reply = daemon.client.completion(f"Story {seed}", model=name, **fields)
    assert reply["model"] == name
    return reply["choices"][0]["text"]


@pytest.mark.parametrize("room_for", [2, 1])
def test_two_models_answer_interleaved_requests_with_the_text_that_each_gives_alone(pair, room_for):
    flags, alone = pair
    budget = MemoryBudget()
    with running_daemon(engine_options={"budget": budget}, **flags) as daemon:
        if room_for == 1:
            budget.total = daemon.daemon.engine.info.weight_bytes
        asked = sorted(alone, key=lambda each: each[1])
        with ThreadPoolExecutor(3) as pool:
            texts = list(pool.map(lambda each: write(daemon, *each), asked))
        models = daemon.client.stats().models
    assert texts == [alone[each] for each in asked]
    assert [model.head for model in models] == [flags["head"], None]
    assert sum(model.status == "ready" for model in models) == room_for
    assert (sum(model.loads for model in models) > 2) == (room_for == 1)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (routes.CHAT, {"messages": HELLO}),
        (routes.COMPLETIONS, {"prompt": "Hi"}),
        (routes.MESSAGES, {"messages": HELLO, "max_tokens": 50}),
        (routes.RESPONSES, {"input": "Hi"}),
    ],
)
def test_every_dialect_chooses_a_listed_model_and_any_other_name_gets_the_default(
    shelf, path, body
):
    with shelf.serving("a", "b") as daemon:
        for name, expected in {"b": "b", "a": "a", "c": "a", "B": "b", "": "a"}.items():
            reply = daemon.fetch("POST", path, {**body, "model": name})
            assert (reply.json["model"], f"I am {expected}." in reply.text) == (expected, True)
        for name in ("/tmp", "org/b", "../b", "/" * 10**6):
            reply = daemon.fetch("POST", path, {**body, "model": name})
            assert (reply.status, reply.json["error"]["code"]) == (404, "model_not_found")
            assert len(reply.text) < 500
    assert shelf.loaded == ["a", "b"]


def test_each_model_has_its_own_template_sampling_and_controller(shelf, tmp_path):
    (template := tmp_path / "own.jinja").write_text("OWN {{ messages[0].content }}")
    shelf["b"].generation_config = {"temperature": 0.25, "do_sample": True}
    with shelf.serving("a", "b", chat_template=template, head="a-head") as daemon:
        assert [answer(daemon, name)[0] for name in "ab"] == ["a", "b"]
        counts = [
            daemon.fetch("POST", routes.COUNT_TOKENS, {"messages": HELLO, "model": name}).json
            for name in "ab"
        ]
        a, b = daemon.daemon.models
        assert a.engine.controller is not b.engine.controller
        assert [each.chat._defaults["temperature"] for each in (a, b)] == [1, 0.25]
        daemon.client.update_settings(draft_block_size=3)
        assert daemon.client.model_controls("b").draft_control.value == 3
    assert (shelf["a"].prompts, "OWN" in shelf["b"].prompts[0]) == (["OWN Hello"], False)
    assert [count["input_tokens"] for count in counts] == [
        len(shelf[name].encode(shelf[name].prompts[0])) for name in "ab"
    ]
    assert (shelf.settings["a"].head, shelf.settings["b"].head) == ("a-head", None)


def test_the_least_recently_used_idle_model_is_evicted(shelf):
    with shelf.serving("a", "b", "c", total=2 * WEIGHTS + 2 * ROOM_FOR_CACHES) as daemon:
        for name in "bac":
            answer(daemon, name)
        assert states(daemon) == {"a": "ready", "b": "unloaded", "c": "ready"}
        answer(daemon, "b")
        assert states(daemon) == {"a": "unloaded", "b": "ready", "c": "ready"}
        assert daemon.fetch("GET", routes.HEALTH).status == 200


def test_a_request_waits_for_a_busy_model_and_goes_before_newer_ones(shelf):
    shelf["a"].before_pass = gate = Gate(allowed=1)
    with shelf.serving("a", "b", total=WEIGHTS + ROOM_FOR_CACHES) as daemon:
        with ThreadPoolExecutor() as pool:
            replies = [pool.submit(answer, daemon, "a", draft_block_size=1)]
            gate.wait_until_held()
            replies.append(pool.submit(answer, daemon, "b"))
            wait_until(lambda: states(daemon)["b"] == "waiting")
            replies.append(pool.submit(answer, daemon, "a"))
            wait_until(lambda: daemon.client.stats().queued_requests)
            gate.open()
        assert [reply.result()[1] for reply in replies] == ["I am a.", "I am b.", "I am a."]
    assert shelf.loaded == ["a", "b", "a"]


def test_a_request_that_leaves_the_line_unloads_nothing(shelf):
    shelf["a"].before_pass = gate = Gate(allowed=1)
    with shelf.serving("a", "b", total=WEIGHTS + ROOM_FOR_CACHES) as daemon:
        running = daemon.send("POST", routes.CHAT, {"messages": HELLO})
        gate.wait_until_held()
        leaving = daemon.send("POST", routes.CHAT, {"messages": HELLO, "model": "b"})
        wait_until(lambda: states(daemon)["b"] == "waiting")
        leaving.close()
        wait_until(lambda: states(daemon)["b"] == "unloaded")
        gate.open()
        assert (running.getresponse().status, answer(daemon)) == (200, ("a", "I am a."))
    assert shelf.loaded == ["a"]


def test_a_load_stops_no_reply_and_one_that_fails_fails_only_its_own_requests(shelf):
    failing = threading.Event()

    def fail():
        failing.wait(30)
        raise ModelError("its files are damaged")

    shelf.before_load["b"] = fail
    with shelf.serving("a", "b") as daemon, ThreadPoolExecutor() as pool:
        doomed = pool.submit(answer, daemon, "b")
        wait_until(lambda: states(daemon)["b"] == "loading")
        assert answer(daemon) == ("a", "I am a.")
        failing.set()
        with pytest.raises(APIError, match="damaged") as refusal:
            doomed.result()
        failed = daemon.client.stats().models[1]
        assert (refusal.value.status, failed.status) == (404, "failed")
        assert (failed.failure, daemon.client.health().status) == ("its files are damaged", "ready")
        del shelf.before_load["b"]
        assert answer(daemon, "b") == ("b", "I am b.")


def test_no_request_starts_a_download(pair, tmp_path):
    flags, _ = pair
    with local_hub(tmp_path) as hub, running_daemon(**flags | {"models": "org/far"}) as daemon:
        hub.repositories["org/far"] = tmp_path
        with pytest.raises(APIError, match="mtplxd models pull org/far"):
            answer(daemon, "org/far")
        with pytest.raises(APIError, match="mtplxd models pull org/other"):
            daemon.client.use("org/other")
        assert len(daemon.client.models()["data"]) == 1
        assert hub.requests == 0


@pytest.mark.parametrize("fault", ["absent", "unknown type", "no tensors"])
def test_a_listed_model_that_cannot_run_is_not_offered_until_it_is_mended(pair, tmp_path, fault):
    good, folder = Path(pair[0]["models"]), tmp_path / "listed"
    if fault != "absent":
        shutil.copytree(good, folder)
    if fault == "unknown type":
        (folder / "config.json").write_text('{"model_type": "unheard_of"}')
    if fault == "no tensors":
        (folder / "model.safetensors").write_bytes(b"\2" + bytes(7) + b"{}")
    with capture_logs() as logs, running_daemon(**pair[0] | {"models": str(folder)}) as daemon:
        wait_until(lambda: "a listed model cannot be served" in str(logs))
        assert [card["id"] for card in daemon.client.models()["data"]] == [pair[0]["model"]]
        for path in (routes.CHAT, routes.MESSAGES):
            reply = daemon.fetch("POST", path, {"model": str(folder), "messages": HELLO})
            assert (reply.status, reply.json["error"]["code"]) == (404, "model_not_found")
        shutil.copytree(good, folder, dirs_exist_ok=True)
        assert daemon.client.models()["data"][1]["id"] == str(folder)
        assert write(daemon, str(folder), 0) == pair[1][str(good), 0]


def test_the_context_that_is_advertised_is_served_before_and_after_a_load(tmp_path, monkeypatch):
    def contexts():
        return [card["context_length"] for card in daemon.client.models()["data"]]

    monkeypatch.setattr(Backend, "capacity", lambda self: 2**21)
    one, two = (str(tiny_model(tmp_path / n, max_position_embeddings=10**6).folder) for n in "12")
    with running_daemon(model=one, models=two) as daemon:
        most, estimate = contexts()
        assert most / 3 < estimate <= most < 10**4
        reply = daemon.client.completion([7] * (most - 2), model=two, ignore_eos=True)
        assert (reply["usage"]["total_tokens"], contexts()) == (most, [most, most])


def test_twenty_uses_leave_no_threads_processes_or_arrays(pair):
    def held():
        wait_until(lambda: not daemon.daemon.models._retiring)
        gc.collect()
        ours = sum(each.name.startswith("asyncio") for each in threading.enumerate())
        return process.num_threads() - ours, len(process.children()), mx.get_active_memory()

    def switch(times):
        for name in [flags["models"], flags["model"]] * (times // 2):
            daemon.client.use(name)
            daemon.client.chat_completion(HELLO, max_tokens=1, response_format=schema)

    flags, process, schema = pair[0], psutil.Process(), {"type": "json_object"}
    with running_daemon(model=flags["model"], prefix_cache_bytes=0) as daemon:
        switch(4)
        before = held()
        switch(20)
        # An engine may start before the last has ended, and so need one more pair of threads.
        spare = (2, 0, 0)
        wait_until(
            lambda: all(a <= b + c for a, b, c in zip(held(), before, spare, strict=True)), 5
        )


def test_a_model_whose_files_went_while_it_was_unloaded_is_not_downloaded_again(pair, tmp_path):
    with local_hub(cache := tmp_path / "cache") as hub:
        hub.repositories["org/near"] = Path(pair[0]["models"])
        with running_daemon(model="org/near", idle_unload_seconds=0.01) as daemon:
            wait_until(lambda: daemon.client.health().status == "unloaded")
            shutil.rmtree(cache)
            hub.requests = 0
            with pytest.raises(APIError, match="mtplxd models pull org/near"):
                answer(daemon)
    assert hub.requests == 0


def test_a_model_is_listed_with_its_context_before_it_has_loaded(pair):
    flags, _ = pair
    with running_daemon(**flags, context_length=99) as daemon:
        cards = daemon.openai().models.list().data
        assert [(c.id, c.context_length) for c in cards] == [
            (flags["model"], 99),
            (flags["models"], 99),
        ]
        assert daemon.openai().models.retrieve(flags["models"]).id == flags["models"]
        assert list(states(daemon).values()) == ["ready", "unloaded"]


def test_the_released_figures_describe_the_default_and_new_ones_every_model(shelf):
    with shelf.serving("a", "b") as daemon:
        events = daemon.client.events("b")
        assert (next(events).stats.about, daemon.client.stats("b").model) == ("b", None)
        for name in "abb":
            answer(daemon, name)
        finished = (event for event in events if event.type == "request_finished")
        followed = [next(finished).id for _ in range(2)]
        default, other = daemon.client.stats(), daemon.client.stats("b")
        text = daemon.fetch("GET", "/metrics").text
    assert (default.model.id, default.totals.requests) == ("a", {"stop": 1})
    assert [request.id for request in other.recent_requests] == followed
    assert [(m.id, m.default, m.totals.requests["stop"]) for m in other.models] == [
        ("a", True, 1),
        ("b", False, 2),
    ]
    values = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert values["mtplxd_requests_total", "stop"] == 1
    assert values["mtplxd_model_requests_total", "stop", "b"] == 2
    assert values["mtplxd_model_weight_bytes", "b"] == WEIGHTS


@pytest.mark.parametrize("room_for", [2, 1])
def test_use_switches_with_no_failed_request(shelf, room_for):
    switched = threading.Event()

    def keep_asking():
        answers = [answer(daemon, "a")]
        while not switched.is_set():
            answers.append(answer(daemon, "a"))
        return [*answers, answer(daemon, "a")]

    with shelf.serving("a", total=room_for * (WEIGHTS + ROOM_FOR_CACHES)) as daemon:
        old, events = daemon.daemon.engine, daemon.client.events()
        next(events)
        with ThreadPoolExecutor() as pool:
            clients = [pool.submit(keep_asking) for _ in range(3)]
            wait_until(lambda: daemon.client.stats().totals.requests)
            try:
                change = daemon.client.use("b")
            finally:
                switched.set()
        for client in clients:
            assert set(client.result()) <= {("a", "I am a."), ("b", "I am b.")}
            assert client.result()[-1][0] == "b"
        assert (change.previous, change.model.id, daemon.client.health().model) == ("a", "b", "b")
        wait_until(lambda: old.status == "stopped" and states(daemon) == {"b": "ready"})
        assert any(event.type == "stats" and event.stats.about == "b" for event in events)


def test_use_brings_back_the_configured_head_with_its_model(shelf):
    def in_force():
        applied = daemon.client.settings()
        return applied.values()["model"], applied.values()["head"], applied.sources["head"]

    with shelf.serving("a", head="a-head") as daemon:
        daemon.client.use("b")
        assert (in_force(), shelf.settings["b"].head) == (("b", None, "live"), None)
        daemon.client.use("a")
        assert (in_force(), shelf.settings["a"].head) == (("a", "a-head", "flag"), "a-head")


def test_use_leaves_the_default_if_the_new_model_will_not_load(shelf):
    shelf.before_load["b"] = lambda: 1 / 0
    with shelf.serving("a", total=WEIGHTS + ROOM_FOR_CACHES) as daemon:
        with pytest.raises(APIError, match="did not load"):
            daemon.client.use("b")
        assert (answer(daemon, "b"), states(daemon)) == (("a", "I am a."), {"a": "ready"})


def test_use_is_for_the_socket_alone_and_needs_a_name(shelf):
    with shelf.serving("a", port=0, api_key="secret") as daemon:
        with pytest.raises(APIError, match="Unix socket") as refusal:
            MTPLXClient(url=daemon.url, api_key="secret").use("b")
        assert refusal.value.status == 403
        for body in ({}, {"model": 3}, {"model": "a\n\0b"}):
            assert daemon.fetch("POST", routes.DEFAULT_MODEL, json.dumps(body)).status == 400
    assert shelf.loaded == ["a"]


def test_a_shutdown_tells_a_request_that_waits_for_its_model(shelf):
    loading = threading.Event()
    shelf.before_load["b"] = lambda: loading.wait(30)
    with shelf.serving("a", "b") as daemon:
        waiting = daemon.send("POST", routes.CHAT, {"messages": HELLO, "model": "b"})
        wait_until(lambda: states(daemon)["b"] == "loading")
    reply = waiting.getresponse()
    loading.set()
    assert (reply.status, b"shutting down" in reply.read()) == (503, True)
