import json

import mlx.core as mx
import pytest

from mtplxd.checkpoints.hub import GPU_MODEL
from mtplxd.cli import main
from mtplxd.errors import ModelError
from mtplxd.loader.inspection import CACHE_TOKENS
from mtplxd.loader.loading import load_model
from tests.support.driver import Driver
from tests.support.models import GOLDEN, golden, golden_copy, tiny_model


@pytest.fixture
def inspect(capsys):
    def run(*args, status=0):
        capsys.readouterr()
        assert main(["inspect", *map(str, args), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("case", "layout", "head_status", "next_step"),
    [
        ("qwen3_5_hf", "Hugging Face original", "usable", "mtplxd serve"),
        ("glm4_moe", "Hugging Face original", "usable", "mtplxd serve"),
        ("qwen3_5_mtplx", "MTPLX pack", "usable", "mtplxd serve"),
        ("qwen3_5_split", "mlx-lm conversion", "stripped", "--head"),
        ("gemma4_dense", "Hugging Face original", "missing", "-assistant"),
    ],
)
def test_layouts(inspect, case, layout, head_status, next_step):
    report = inspect(GOLDEN / case / "target")
    assert (report["layout"], report["head_status"]) == (layout, head_status)
    assert next_step in report["next_step"]
    assert (report["depths"]["maximum"] >= 3) == (head_status == "usable")


def test_the_memory_need_is_that_of_a_load_but_nothing_is_loaded(inspect):
    settings = golden("qwen3_5_split", quantize="4", draft_lm_head="full")
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    report = inspect(settings.model, "--head", settings.head, "--quantize", "4")
    assert mx.get_peak_memory() - before < report["weight_bytes"] / 10
    assert report["weight_bytes"] == load_model(settings).info.weight_bytes


def test_a_model_without_a_head_is_sent_to_training(tmp_path, capsys):
    assert main(["inspect", str(tiny_model(tmp_path).folder)]) == 0
    text = capsys.readouterr().out
    assert "Family        llama\n" in text and "mtplxd train-head --model" in text


def test_a_faulty_head_is_reported_and_fails(inspect, tmp_path):
    settings = golden_copy("qwen3_5_mtplx", tmp_path)
    (tmp_path / "target/mtp.safetensors").write_bytes(b"")
    report = inspect(settings.model, status=1)
    assert report["head_status"] == "unusable" and "truncated" in report["next_step"]


def test_a_repository_is_inspected_without_its_weights(inspect, hub):
    hub.repositories["org/original"] = GOLDEN / "qwen3_next/target"
    hub.repositories["org/stripped"] = GOLDEN / "qwen3_5_split/target"
    hub.repositories[GPU_MODEL] = GOLDEN / "qwen3_5_split_4bit/target"
    original = inspect("org/original")
    assert (original["head"], original["weight_bytes"]) == ("org/original", 722_368)
    assert inspect("org/stripped")["head_status"] == "stripped"
    assert inspect(GPU_MODEL)["head"] == "mlx-community/Qwen3.5-4B-MTP-4bit"
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_a_checkpoint_without_its_vocabulary_is_refused_by_inspect_and_at_load(tmp_path, capsys):
    settings = golden_copy("qwen3_5_hf", tmp_path)
    (tmp_path / "target/tokenizer.json").unlink()
    assert main(["inspect", settings.model]) == 1
    assert "no tokenizer.json" in capsys.readouterr().err
    with pytest.raises(ModelError, match=r"no tokenizer\.json"):
        load_model(settings)


@pytest.mark.parametrize("kind", ["smollm3", "llama", "olmo2", "gemma"])
@pytest.mark.parametrize("quantize", ["auto", "none"])
def test_the_caches_size_is_that_of_a_real_one(inspect, tmp_path, kind, quantize):
    settings = tiny_model(tmp_path, model_type=kind, dtype=mx.bfloat16).settings(quantize=quantize)
    cache = Driver(load_model(settings), [1] * 256).cache
    report = inspect(settings.model, "--quantize", quantize)
    assert report["cache_bytes"] == cache.nbytes * CACHE_TOKENS // 256
