"""Engines that start where an earlier one stopped."""

import errno
import gc
import os
import random
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from unittest.mock import Mock

import mlx.core as mx
import pytest

from mtplxd import cpu
from mtplxd.engine.kv.disk import cache as disk_cache
from mtplxd.engine.kv.disk import layout, records, saving
from mtplxd.engine.kv.disk.store import Store
from mtplxd.engine.pool.memory_budget import MemoryBudget
from mtplxd.engine.request import BlockingCollector, Request, SamplingParams
from mtplxd.loader.loading import load_model
from mtplxd.telemetry import Telemetry
from tests.engine.test_draft_model import KINDS, pair
from tests.support import killed_writer
from tests.support.daemon import wait_until
from tests.support.engines import WatchedTarget, engine_for, together
from tests.support.models import PUBLISHED, edit_json, golden_copy, tiny_head, tiny_model

TEXT = random.Random(1).choices(range(3, 250), k=600)
OPENING, FIRST = 70, 150
NUMBERS = count()


def request(prompt, boundaries=(), tokens=6):
    sampling = SamplingParams(temperature=0.7, seed=1)
    name = str(next(NUMBERS))
    return Request(name, prompt, tokens, sampling, 2, True, top_logprobs=1, boundaries=boundaries)


def cached(completion):
    return completion.outcome.usage.prompt_tokens_details.cached_tokens


def storing(settings, wrap=lambda model: model, **changes):
    return engine_for(settings, wrap, **{"disk_cache_bytes": 10**8} | changes)


def pieces(home, kind=None):
    found = [(records.read_record(path), path) for path in home.glob("prefixes/[!.]*.piece")]
    found.sort(key=lambda each: each[0].start)
    return [path for record, path in found if kind in (None, record.kind)]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(layout, "_MOST_ROWS", 40)


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(saving, "_QUIET_SECONDS", 0)


@pytest.fixture(scope="module")
def dense(checkpoints):
    return checkpoints["dense"]


def check_restart(settings):
    """Drafts are compared too: a wrong drafter's cache shows only in them."""
    first = request(TEXT[: FIRST + 5], [OPENING, FIRST])
    with storing(settings, context_drafts=False) as engine:
        reply = engine.run(first).tokens
    asked = [
        request([*TEXT[:OPENING], 1, 2, 1], [OPENING]),  # another conversation
        request([*TEXT[:FIRST], 1, 2, 1], [OPENING, FIRST]),  # the template rewrote the reply
        request([*first.prompt, *reply, 1, 2], [OPENING, FIRST]),
    ]
    with storing(settings, context_drafts=False, prefix_cache_bytes=1) as engine:
        restored = [engine.run(each) for each in asked]
        engine.update(engine.settings.with_changes({"prefix_cache_bytes": 0}))
        cold = [engine.run(each) for each in asked]
    assert list(map(cached, cold)) == [0, 0, 0]
    for warm, expected, least in zip(restored, cold, [OPENING, FIRST, FIRST], strict=True):
        assert cached(warm) >= least - 1
        assert warm.tokens == expected.tokens
        assert [each.drafts for each in warm.rounds] == [each.drafts for each in expected.rounds]


@pytest.mark.parametrize("kind", ["dense", "hybrid", "window"])
def test_a_restart_keeps_every_kind_of_cache_with_its_head(checkpoints, kind):
    check_restart(checkpoints[kind])


@pytest.mark.parametrize("case", PUBLISHED)
def test_a_restart_keeps_a_published_drafters_cache(tmp_path, home, case):
    check_restart(golden_copy(case, tmp_path, dtype=mx.float32))
    assert pieces(home, "drafter")


@pytest.mark.parametrize(("native", "kv_bits"), [(False, None), (False, 8), (True, 8)])
def test_a_restart_keeps_each_format_of_keys_and_values(dense, monkeypatch, native, kv_bits):
    if not native:
        monkeypatch.setattr(cpu, "active", lambda: False)
    check_restart(dense.model_copy(update={"kv_bits": kv_bits}))


@pytest.mark.parametrize("kind", ["fused", "hybrid", "fallback"])
def test_a_restart_keeps_a_draft_models_cache(tmp_path, home, kind):
    check_restart(pair(tmp_path, **KINDS[kind]))
    assert pieces(home, "drafter")


@pytest.mark.parametrize("kind", ["fused", "hybrid"])
def test_a_draft_model_reads_again_what_is_missing(tmp_path, home, kind):
    settings = pair(tmp_path, **KINDS[kind])
    with storing(settings) as engine:
        wanted = request([*TEXT[:FIRST], *engine.run(request(TEXT[:FIRST])).tokens, 1])
    with engine_for(settings, head="none") as engine:
        expected = engine.run(wanted).tokens
    pieces(home, "drafter")[1].unlink()
    with storing(settings) as engine:
        again = engine.run(wanted)
    assert (again.tokens, cached(again) > FIRST) == (expected, True)


def test_an_engine_that_stops_frees_its_states_on_its_own_thread(dense):
    """A cycle would keep them until a collection, after that thread's streams are gone."""
    gc.disable()
    try:
        with storing(dense) as engine:
            engine.run(request(TEXT[:FIRST]))
            states = weakref.ref(engine.lifecycle.scheduler._runner.caches)
        assert states() is None
    finally:
        gc.enable()


def test_nothing_is_written_by_default(dense, home):
    with engine_for(dense) as engine:
        engine.run(request(TEXT))
    assert not (home / "prefixes").exists()


def test_each_turn_writes_only_its_own_rows_when_the_engine_is_idle(dense, home, at_once):
    def rows_stored():
        return sum(
            each.stop - each.start for each in map(records.read_record, pieces(home, "target"))
        )

    prompt, inodes = TEXT[:FIRST], {}
    with storing(dense) as engine:
        for _ in range(3):
            prompt = [*prompt, 1, 2, 3]
            prompt += engine.run(request(prompt)).tokens
            wait_until(lambda: rows_stored() == len(prompt) - 1)  # noqa: B023
            assert all(path.stat().st_ino == inode for path, inode in inodes.items())
            inodes = {path: path.stat().st_ino for path in pieces(home)}


def test_a_long_conversation_on_a_hybrid_writes_few_snapshots(checkpoints, home, at_once):
    ends = range(OPENING, 600, 100)
    with storing(checkpoints["hybrid"]) as engine:
        for turn, end in enumerate(ends[1:], 2):
            engine.run(request([*TEXT[:end], 1], ends[:turn]))
            wait_until(lambda: pieces(home, "opening"))
        assert not pieces(home, "turn")
    assert [records.read_record(path).stop for path in pieces(home, "turn")] == list(ends[-2:])


def test_an_idle_unload_keeps_the_conversation(dense):
    with storing(dense, idle_unload_seconds=0.01) as engine:
        engine.run(request(TEXT[:FIRST]))
        wait_until(lambda: engine.status == "unloaded")
        assert cached(engine.run(request(TEXT[:FIRST]))) == FIRST - 1


def test_a_model_that_gives_way_to_another_keeps_its_conversation(checkpoints):
    wanted, hybrid = request(TEXT[:FIRST]), checkpoints["hybrid"]
    with storing(
        hybrid, limits={"budget": MemoryBudget(1)}
    ) as engine:  # so that each must run alone
        expected = engine.run(wanted).tokens
        other = engine.sibling(checkpoints["dense"], Telemetry())
        try:
            with other.expect() as loaded:
                loaded.result(30)
            again = engine.run(wanted)
        finally:
            other.stop()
    assert (again.tokens, cached(again), engine.lifecycle.loads) == (expected, FIRST - 1, 2)


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (ThreadPoolExecutor, "submit", RuntimeError("can't start new thread")),
        (disk_cache, "unpack", MemoryError()),
    ],
)
def test_a_restore_that_the_machine_fails_costs_neither_the_reply_nor_the_files(
    dense, home, monkeypatch, owner, name, error
):
    with storing(dense) as engine:
        expected = engine.run(request(TEXT[:FIRST])).tokens
    stored = pieces(home)
    with storing(dense, prefix_cache_bytes=1) as engine:
        monkeypatch.setattr(owner, name, Mock(side_effect=error))
        assert engine.run(request(TEXT[:FIRST])).tokens == expected
    assert pieces(home) == stored


def test_a_reply_that_a_shutdown_cuts_off_is_kept(dense):
    began = threading.Event()
    with storing(dense) as engine:
        endless = replace(request(TEXT[:FIRST], tokens=10_000), draft_block_size=0)
        engine.submit(endless, BlockingCollector(lambda *_: began.set()))
        assert began.wait(30)
    with storing(dense) as engine:
        assert cached(engine.run(request(TEXT[:FIRST]))) == FIRST - 1


def test_a_request_does_not_wait_for_a_write(dense, home, at_once, monkeypatch):
    writing, may_finish, add = threading.Event(), threading.Event(), Store.add

    def slow_add(*arguments):
        writing.set()
        assert may_finish.wait(30)
        return add(*arguments)

    monkeypatch.setattr(Store, "add", slow_add)
    with storing(dense) as engine:
        engine.run(request(TEXT[:FIRST]))
        assert writing.wait(30)
        engine.run(request(TEXT[FIRST:300]))
        assert not pieces(home)
        may_finish.set()
    assert len(pieces(home, "target")) == 8


def test_replies_go_on_during_a_restore_and_twins_share_it(dense, monkeypatch):
    with storing(dense) as engine:
        expected = engine.run(request(TEXT)).tokens
    may_read, reads, read = threading.Event(), [], Store.read

    def slow_read(store, record):
        assert may_read.wait(30)
        reads.append(record)
        return read(store, record)

    monkeypatch.setattr(Store, "read", slow_read)
    target = WatchedTarget()
    with storing(dense, target.install) as engine:
        asked = [request(TEXT), request(TEXT), request(TEXT[:99:-1]), request(TEXT[:300])]
        one, twin, other, cancelled = together(engine, asked)
        cancelled.cancel()
        assert len(other.result().tokens) == 6
        assert cancelled.result().outcome.finish_reason == "cancelled"
        may_read.set()
        assert [(each.tokens, cached(each)) for each in (one.result(), twin.result())] == [
            (expected, len(TEXT) - 1)
        ] * 2
    assert len(reads) == len(set(reads))


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_a_damaged_file_costs_the_rows_from_there_on_and_is_written_again(checkpoints, home, kind):
    wanted = request(TEXT[: FIRST + 1], [OPENING, FIRST])
    with storing(checkpoints[kind]) as engine:
        expected = engine.run(wanted).tokens
    victim = next(
        path for path in pieces(home, "target") if records.read_record(path).start > OPENING
    )
    start, content = records.read_record(victim).start, bytearray(victim.read_bytes())
    content[-500] ^= 0x40
    victim.write_bytes(content)
    for length in (start if kind == "dense" else OPENING, FIRST):
        with storing(checkpoints[kind]) as engine:
            again = engine.run(wanted)
        assert (again.tokens, cached(again)) == (expected, length)


def test_a_disk_that_fails_costs_only_the_cache(dense, home, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "utime", full)
        with storing(dense) as engine:
            expected = engine.run(request(TEXT[:FIRST])).tokens
    assert (engine.status, {each.name for each in home.glob("prefixes/*")}) == (
        "stopped",
        {"lock", "mark"},
    )
    shutil.rmtree(home / "prefixes")
    (home / "prefixes").write_text("not a folder")
    with storing(dense) as engine:
        assert engine.run(request(TEXT[:FIRST])).tokens == expected
    assert engine.status == "stopped"


def test_a_budget_too_small_for_a_text_keeps_its_start(dense, home):
    with storing(dense, disk_cache_bytes=200_000) as engine:
        expected = engine.run(request(TEXT)).tokens
    assert sum(path.stat().st_size for path in pieces(home)) <= 200_000
    with storing(dense) as engine:
        again = engine.run(request(TEXT))
    assert again.tokens == expected
    assert 40 <= cached(again) < 300


def test_the_key_changes_with_all_that_changes_a_cache(tmp_path, monkeypatch):
    tiny, keys = tiny_model(tmp_path, head=True), []

    def key(**changes):
        return load_model(tiny.settings(disk_cache_bytes=1, **changes)).cache_key

    def edit_in_place(file):
        before = file.stat()
        with file.open("r+b") as weights:
            weights.seek(-1, os.SEEK_END)
            weights.write(b"\x01")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    other_head = str(tiny_head(tiny.folder, tmp_path / "other", seed=5))
    keys += [key(), key(quantize="8"), key(kv_bits=8), key(head="none"), key(head=other_head)]
    assert key(temperature=1.0, context_length=99) == keys[0]
    for change in (
        lambda: edit_in_place(tiny.head / "model.safetensors"),
        lambda: edit_in_place(tiny.folder / "model.safetensors"),
        lambda: edit_json(tiny.folder / "config.json", rope_theta=500.0),
    ):
        change()
        keys.append(key(head="none") + key())
    assert len(set(keys)) == len(keys)
    if cpu.active():
        native = key()
        monkeypatch.setattr(cpu, "active", lambda: False)
        assert key() != native


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_sigkill_during_a_write_never_gives_a_wrong_token(checkpoints, home, tmp_path, kind):
    settings, folder, moments = checkpoints[kind], home / "prefixes", random.Random(kind)
    asked = [request(TEXT[n : n + FIRST], [OPENING], tokens=3) for n in (0, 200)]
    with storing(settings) as engine:
        expected = [engine.run(each).tokens for each in asked]
    budget = sum(path.stat().st_size for path in pieces(home)) * 3 // 4  # so that it evicts too
    source = shutil.move(folder, tmp_path / "source")
    command = [sys.executable, killed_writer.__file__, source, folder, str(budget)]
    in_mid_file = restored = 0
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        for kill in range(300):
            if kill >= 30 and in_mid_file:
                break
            os.write(writer.stdin.fileno(), b"%f\n" % moments.uniform(0, 0.02))
            in_mid_file += {b"True\n": 1, b"False\n": 0}[writer.stdout.readline()]
            for path in pieces(home):
                records.read_piece(path, records.read_record(path))
            assert sum(path.stat().st_size for path in pieces(home)) <= budget
            if kill % 15 == 14:
                with storing(settings, disk_cache_bytes=budget) as engine:
                    replies = [engine.run(each) for each in asked]
                assert [each.tokens for each in replies] == expected
                restored += sum(map(cached, replies))
    assert in_mid_file and restored


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_what_one_client_stored_serves_no_other(checkpoints, kind):
    def ask(engine, client, length):
        return cached(engine.run(replace(request(TEXT[:length], [FIRST]), client=client)))

    with storing(checkpoints[kind]) as engine:
        ask(engine, "ann", FIRST + 5)
    with storing(checkpoints[kind]) as engine:
        assert ask(engine, "bob", FIRST + 20) == 0
        assert ask(engine, "ann", FIRST + 20) >= FIRST
