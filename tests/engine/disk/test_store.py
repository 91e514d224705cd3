import fcntl
import os
import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtplxd.engine.kv.disk import store as store_module
from mtplxd.engine.kv.disk.records import DamagedError, Index, Record, chain, digest, rows, spell
from mtplxd.engine.kv.disk.store import Store
from mtplxd.engine.kv.prefix_cache import shared_length

PIECE = {"rows": np.arange(2400, dtype=np.uint32).reshape(10, 240)}  # a file of about 10 kB


def record(text, start, stop, key="a1"):
    tokens = np.asarray(text, np.int32)
    return Record(key, "target", start, stop, digest(tokens[:start], ""), spell(tokens[start:stop]))


def add(store, token, pieces=3):
    text, used = [token] * 100, time.time_ns()
    wanted = [record(text, 10 * n, 10 * n + 10, store.key) for n in range(pieces)]
    return [store.add(each, PIECE, used) for each in wanted]


def stored(store, token):
    store.refresh()
    return rows(chain(store.index.along(np.full(100, token, np.int32), ""), "target", 100))


def size(folder):
    return sum(file.stat().st_size for file in folder.glob("*.piece"))


TEXTS = st.lists(st.integers(0, 1), max_size=12)


@given(st.lists(st.tuples(TEXTS, st.integers(1, 5)), max_size=6), TEXTS)
def test_a_chain_gives_the_longest_shared_prefix_and_no_row_is_stored_twice(saves, prompt):
    index, origin = Index(), {}
    for text, step in saves:
        have = rows(chain(index.along(np.asarray(text, np.int32), ""), "target", len(text)))
        for start in range(have, len(text), step):
            index.add(new := record(text, start, min(start + step, len(text))))
            origin[new] = text
    prefixes = {tuple(text[: n + 1]) for text, _ in saves for n in range(len(text))}
    assert sum(each.stop - each.start for each in origin) == len(prefixes)

    links, reached = chain(index.along(np.asarray(prompt, np.int32), ""), "target", 99), 0
    for link in links:
        assert link.record.start <= reached < link.stop <= link.record.stop
        assert origin[link.record][: link.stop] == prompt[: link.stop]
        reached = link.stop
    shared = [shared_length(np.asarray(text), np.asarray(prompt)) for text, _ in saves]
    assert reached == max(shared, default=0)


def test_the_least_recently_used_text_goes_first_and_from_its_end(tmp_path):
    store = Store(tmp_path, "a1", 75_000)
    add(store, 1), add(store, 2)
    store.touch([record([1] * 30, n, n + 10) for n in (0, 10, 20)], time.time_ns())
    add(store, 3)
    assert [stored(store, token) for token in (1, 2, 3)] == [30, 10, 30]
    assert add(store, 4, pieces=9) == [True] * 7 + [False] * 2  # It never evicts its own start.
    assert stored(Store(tmp_path, "a1", 25_000), 4) == 20


def test_models_and_daemons_share_one_budget(tmp_path):
    def write(key):
        store, sizes = Store(tmp_path, key, 55_000), []
        for token in range(15):
            add(store, token)
            with store._locked():
                sizes.append(size(tmp_path))
        return sizes

    with ThreadPoolExecutor() as pool:
        sizes = [each for own in pool.map(write, ["a1", "a1", "b2"]) for each in own]
    assert 45_000 < max(sizes) <= 55_000


def test_only_the_owner_can_read_it_and_other_files_are_left_alone(tmp_path):
    (folder := tmp_path / "prefixes").mkdir(mode=0o755)
    (notes := folder / "notes.txt").write_text("x" * 50_000)
    add(Store(folder, "a1", 25_000), 1)
    modes = {stat.S_IMODE(each.stat().st_mode) for each in folder.iterdir() if each != notes}
    assert (stat.S_IMODE(folder.stat().st_mode), modes, notes.exists()) == (0o700, {0o600}, True)


def test_no_changed_or_missing_byte_goes_unnoticed(tmp_path):
    store, wanted = Store(tmp_path, "a1", 10**6), record([1, 2], 0, 2)
    piece = {"a": np.arange(6, dtype=np.uint16).reshape(2, 3), "b": np.zeros((0, 2), np.uint8)}
    store.add(wanted, piece, 1)
    assert repr(store.read(wanted)) == repr(piece)
    whole = (file := tmp_path / wanted.name).read_bytes()
    for n in range(len(whole)):
        for content in (whole[:n], whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :]):
            file.write_bytes(content)
            with pytest.raises(DamagedError):
                store.read(wanted)
            Store(tmp_path, "a1", 10**6).refresh()


def test_a_file_under_anothers_name_is_not_believed(tmp_path):
    store = Store(tmp_path, "a1", 10**6)
    add(store, 1, 1), add(store, 2, 1)
    one, two = (record([token] * 10, 0, 10) for token in (1, 2))
    shutil.copy(tmp_path / one.name, tmp_path / two.name)
    shutil.copy(tmp_path / one.name, tmp_path / one.name.replace("a1-", "b2-"))
    with pytest.raises(DamagedError):
        store.read(two)
    assert [stored(Store(tmp_path, key, 10**6), n) for key, n in [("a1", 2), ("b2", 1)]] == [0, 0]


def test_the_folder_may_be_deleted_at_any_time(tmp_path):
    store = Store(tmp_path / "prefixes", "a1", 35_000)
    add(store, 1)
    shutil.rmtree(store.folder)
    assert (stored(store, 1), add(store, 2), stored(store, 2)) == (0, [True] * 3, 30)


def test_a_time_in_the_future_does_not_keep_a_file_for_ever(tmp_path):
    add(Store(tmp_path, "a1", 35_000), 1)
    for file in tmp_path.iterdir():
        os.utime(file, (2**33, 2**33))
    assert add(Store(tmp_path, "a1", 35_000), 2) == [True] * 3


def test_a_disk_that_is_nearly_full_is_not_filled(tmp_path, monkeypatch):
    def usage(folder):
        return SimpleNamespace(free=store_module.LEFT_FREE_BYTES + 35_000 - size(folder))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    store = Store(tmp_path, "a1", 10**9)
    add(store, 1)
    with pytest.raises(OSError, match="nearly full"):
        add(store, 2, pieces=4)
    assert (stored(store, 1), stored(store, 2)) == (0, 30)


def test_a_suspended_daemon_does_not_hang_another(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "_LOCK_SECONDS", 0.01)
    with (tmp_path / "lock").open("w") as lock, pytest.raises(OSError, match="locked"):
        fcntl.flock(lock, fcntl.LOCK_EX)
        add(Store(tmp_path, "a1", 10**6), 1)
