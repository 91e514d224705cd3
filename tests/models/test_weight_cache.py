"""Weights that were quantized at load, kept on disk."""

import gc
import os
from pathlib import Path

import mlx.core as mx
import pytest
from structlog.testing import capture_logs

from mtplxd import cpu
from mtplxd.engine.kv import memory
from mtplxd.engine.request import Request
from mtplxd.loader import weight_cache
from mtplxd.loader.loading import load_model
from mtplxd.models.trial import Trial
from tests.support.daemon import wait_until
from tests.support.driver import Driver
from tests.support.engines import engine_for
from tests.support.models import rewrite, tiny_model


@pytest.fixture(autouse=True)
def tiny_models_too(monkeypatch):
    monkeypatch.setattr(weight_cache, "LEAST_BYTES", 0)


@pytest.fixture(autouse=True, params=["tiles", "safetensors"])
def kind(request, monkeypatch):
    """A GPU's entries are safetensors, which the native kernels can read too."""
    if request.param == "safetensors":
        monkeypatch.setattr(weight_cache, "MappedEntry", weight_cache.Entry)
    elif not cpu.active():
        pytest.skip("the native CPU kernels are not in use")
    return request.param


only_mapped = pytest.mark.parametrize("kind", ["tiles"], indirect=True)


def start(tiny, bits="8"):
    """The model's logits, and what the log said."""
    with capture_logs() as lines:
        logits = Driver(load_model(tiny.settings(quantize=bits, head="none")), [1, 2, 3]).logits
    return logits.tolist(), " ".join(line["event"] for line in lines)


def entries(home):
    return sorted(each for each in (home / "weights").iterdir() if each.suffix)


def test_only_the_first_start_quantizes(tmp_path, home):
    tiny = tiny_model(tmp_path)
    (first, said), (second, said_again) = start(tiny), start(tiny)
    assert first == second
    assert "quantizing" in said and "quantizing" not in said_again
    assert len(entries(home)) == 1


def test_other_bits_weights_or_formats_never_get_an_old_entry(tmp_path, monkeypatch):
    tiny = tiny_model(tmp_path)
    before, _ = start(tiny)
    assert "quantizing" in start(tiny, "4")[1]

    def change_one_weight(stored):
        stored["lm_head.weight"][0, 0] = 9.0  # where the fingerprint does not look
        return stored

    rewrite(tiny.folder / "model.safetensors", change_one_weight)
    assert start(tiny)[0] != before
    monkeypatch.setattr(weight_cache, "FORMAT_VERSION", 99)
    assert "quantizing" in start(tiny)[1]


def test_weights_of_one_size_and_time_that_differ_in_one_row_are_told_apart(tmp_path):
    def change_and_start(tiny, weight):
        def change(stored):
            stored["lm_head.weight"][0, 0] = weight  # where the fingerprint does not look
            return stored

        rewrite(tiny.folder / "model.safetensors", change)
        os.utime(tiny.folder / "model.safetensors", (1, 1))
        return start(tiny)[0][0][0]

    one, other = tiny_model(tmp_path / "one"), tiny_model(tmp_path / "other")
    assert len({change_and_start(*each) for each in [(one, 3), (other, 6), (one, 9)]}) == 3


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:-99] + b"?" + data[-98:]],
    ids=["empty", "cut", "one byte"],
)
def test_a_damaged_entry_is_rebuilt(tmp_path, home, damage):
    tiny = tiny_model(tmp_path)
    expected, _ = start(tiny)
    (entry,) = entries(home)
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    logits, said = start(tiny)
    assert (logits, "damaged" in said) == (expected, True)
    assert [each.read_bytes() for each in entries(home)] == [whole]


def test_the_least_recently_used_and_abandoned_files_make_room(tmp_path, home, monkeypatch):
    models = [tiny_model(tmp_path / str(seed), seed=seed) for seed in range(3)]
    start(models[0])
    (first,) = entries(home)
    monkeypatch.setattr(weight_cache, "MOST_BYTES", int(2.5 * first.stat().st_size))
    (abandoned := home / "weights/.1.tag-key.tiles").touch()
    start(models[1])
    for old in entries(home):
        os.utime(old, (1, 1))
    start(models[0])
    start(models[2])
    assert len(entries(home)) == 2 and first.exists() and not abandoned.exists()


def test_a_folder_that_cannot_be_written_costs_only_time(tmp_path, home):
    (home / "weights").touch()
    logits, said = start(tiny_model(tmp_path))
    assert mx.isfinite(mx.array(logits)).all()
    assert "quantize again" in said


def test_an_earlier_releases_entry_goes_when_a_new_one_is_written(tmp_path, home):
    (home / "weights").mkdir()
    (old := home / "weights" / f"{'a' * 32}-{'b' * 16}.safetensors").touch()
    start(tiny_model(tmp_path))
    assert len(entries(home)) == 1 and not old.exists()


@pytest.mark.parametrize("bits", ["4", "8"])
def test_stored_weights_give_the_logits_of_unstored_ones(tmp_path, monkeypatch, bits):
    tiny = tiny_model(tmp_path)
    stored = [start(tiny, bits)[0] for _ in range(2)]
    monkeypatch.setattr(weight_cache, "FORMAT_VERSION", 99)
    monkeypatch.setattr(weight_cache, "LEAST_BYTES", 10**9)
    assert stored == [start(tiny, bits)[0]] * 2


@only_mapped
def test_a_trial_is_repeated_only_when_its_result_may_have_changed(tmp_path, home, monkeypatch):
    def path_and_trials(**settings):
        trials.clear()
        model = load_model(tiny.settings(quantize="8", head="none", **settings))
        return model.info.path, len(trials)

    tiny, trials, record = tiny_model(tmp_path), [], Trial.__init__
    monkeypatch.setattr(Trial, "__init__", lambda *given: trials.append(record(*given)))
    assert [path_and_trials() for _ in range(2)] == [("fused", 1), ("fused", 0)]
    (verdict,) = (home / "weights").glob("*-verdict")
    verdict.write_bytes(b"\xff fused")
    assert path_and_trials() == path_and_trials(kv_bits=8) == ("fused", 1)
    monkeypatch.setattr(weight_cache, "code_digest", lambda: "with a fault in the fused stack")
    monkeypatch.setattr(Trial, "fused_error", lambda *_: 1.0)
    assert [path_and_trials(kv_bits=8) for _ in range(2)] == [("packed", 1), ("packed", 0)]


@only_mapped
@pytest.mark.parametrize("shares", [[1], [0], [0.5, 1], [0.5, 0.5]])
def test_a_file_is_mapped_if_it_gets_huge_pages_and_else_copied(
    tmp_path, home, monkeypatch, shares
):
    tiny = tiny_model(tmp_path)
    expected, _ = start(tiny)
    (entry,) = entries(home)
    readings = [each for share in shares for each in (0, share * entry.stat().st_size)]
    monkeypatch.setattr(weight_cache, "huge_file_bytes", iter(readings).__next__)
    gc.collect()
    before = memory.in_use()
    model = load_model(tiny.settings(quantize="8", head="none"))
    assert (str(entry) in Path("/proc/self/maps").read_text()) == (shares[-1] == 1)
    assert 1 <= (memory.in_use() - before) / entry.stat().st_size < 1.2
    entry.unlink()
    assert Driver(model, [1, 2, 3]).logits.tolist() == expected


@only_mapped
@pytest.mark.parametrize("meanwhile", ["nothing", "deleted", "cut", "one byte"])
def test_an_idle_model_releases_its_file_and_takes_it_back_only_whole(tmp_path, home, meanwhile):
    loads, wanted = [], Request("", [1, 2, 3], 20)
    settings = tiny_model(tmp_path).settings(quantize="8", head="none")
    gc.collect()
    before = cpu.native().mapped_bytes()
    with engine_for(settings, lambda model: loads.append(1) or model) as engine:
        expected = engine.run(wanted).tokens
        engine.update(settings.model_copy(update={"idle_unload_seconds": 0.01}))
        wait_until(lambda: engine.status == "unloaded" and cpu.native().mapped_bytes() == before)
        engine.update(settings)
        (entry,) = entries(home)
        whole = entry.read_bytes()
        entry.unlink()
        left = {"nothing": whole, "cut": whole[:-1], "one byte": whole[:-1] + b"?"}
        if meanwhile in left:
            entry.write_bytes(left[meanwhile])
        assert engine.run(wanted).tokens == expected
    assert len(loads) == (1 if meanwhile == "nothing" else 2)
    assert entry.read_bytes() == whole
