"""Which head a target is given when it has none of its own, and how deep it may draft."""

import json
import shutil

import pytest

from mtplxd.drafters.pairs import known_drafters
from mtplxd.loader.inspection import inspect
from mtplxd.loader.loading import load_model
from mtplxd.settings import Settings
from tests.support.models import GOLDEN, edit_json, golden_copy

QWEN_4B = "mlx-community/Qwen3.5-4B-MTP-4bit"
DSPARK, DFLASH = "deepseek-ai/dspark_qwen3_4b_block7", "z-lab/Qwen3-4B-DFlash-b16"


@pytest.mark.parametrize(
    ("target", "head"),
    [
        ("mlx-community/Qwen3.8-27B-8bit", "mlx-community/Qwen3.8-27B-MTP-4bit"),
        ("mlx-community/Qwen3.6-35B-A3B-4bit-DWQ", "mlx-community/Qwen3.6-35B-A3B-MTP-4bit"),
        ("/c/models--mlx-community--Qwen3.5-4B-MLX-4bit/snapshots/1", QWEN_4B),
        ("~/.lmstudio/models/mlx-community/Qwen3.5-4B-MLX-4bit/", QWEN_4B),
        ("someone/qwen3.5-4b-oQ4e@v2", QWEN_4B),
        ("mlx-community/gemma-4-e4b-it-4bit", "google/gemma-4-E4B-it-assistant"),
        (
            "google/gemma-4-31B-it-qat-q4_0-unquantized",
            "mlx-community/gemma-4-31B-it-qat-assistant-4bit",
        ),
        ("mlx-community/Qwen3.5-35B-A3B-4bit", "z-lab/Qwen3.5-35B-A3B-DFlash"),
        ("mlx-community/Qwen3-Coder-30B-A3B-Instruct-4bit", "z-lab/Qwen3-Coder-30B-A3B-DFlash"),
        ("mlx-community/gpt-oss-20b-MXFP4-Q8", "z-lab/gpt-oss-20b-DFlash"),
        ("Qwen/Qwen3-14B", "deepseek-ai/dspark_qwen3_14b_block7"),
        ("Qwen/Qwen3-30B-A3B", "RedHatAI/Qwen3-30B-A3B-speculator.eagle3"),
        ("Qwen/Qwen3-4B-Instruct-2507", "Qwen/Qwen3-0.6B"),
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("huggingfacetb/smollm2-360m", "HuggingFaceTB/SmolLM2-135M"),
        ("mlx-community/Qwen2.5-Coder-32B-Instruct-4bit", "Qwen/Qwen2.5-Coder-0.5B-Instruct"),
        ("meta-llama/Llama-3.3-70B-Instruct", "mlx-community/Llama-3.2-1B-Instruct-8bit"),
        ("mlx-community/gemma-3-27b-it-qat-4bit", "mlx-community/gemma-3-1b-it-8bit"),
        ("mlx-community/Qwen3.5-4B-Base-4bit", None),
        ("/models/Qwen3.5-4B/other", None),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", None),
        ("Qwen/Qwen3-1.7B", None),
    ],
)
def test_the_best_known_head(target, head):
    assert [pair.drafter for pair in known_drafters(target)[:1]] == [head] * bool(head)


def local(case, folder, **changes):
    shutil.copytree(GOLDEN / case / "target", folder)
    return Settings(model=str(folder), **changes)


def test_a_local_folder_finds_its_head_by_its_name_or_its_card(hub, tmp_path):
    head = hub.repositories[QWEN_4B] = tmp_path / "head"
    shutil.copytree(GOLDEN / "qwen3_5_split_4bit/head", head)
    index = {"weight_map": {"fc.weight": "model.safetensors"}}  # as every conversion has
    (head / "model.safetensors.index.json").write_text(json.dumps(index))
    named = local("qwen3_5_split_4bit", tmp_path / "mlx-community/Qwen3.5-4B-MLX-4bit")
    assert load_model(named).info.head == QWEN_4B
    renamed = local("qwen3_5_split_4bit", tmp_path / "mine")
    assert inspect(renamed.model, renamed).head is None
    (tmp_path / "mine/README.md").write_text("---\nbase_model:\n- Qwen/Qwen3.5-4B\n---\n")
    assert inspect(renamed.model, renamed).head == QWEN_4B


def test_a_head_of_another_shape_is_passed_over_before_its_weights_are_downloaded(hub, tmp_path):
    golden_copy("published/dspark_qwen3", tmp_path / "wide")
    edit_json(tmp_path / "wide/head/config.json", hidden_size=2560)
    hub.repositories[DSPARK] = tmp_path / "wide/head"
    hub.repositories[DFLASH] = GOLDEN / "published/dflash_qwen3/head"
    assert load_model(local("published/dflash_qwen3", tmp_path / "Qwen3-4B")).info.head == DFLASH
    assert f"{DSPARK}/model.safetensors" not in hub.downloads


def test_a_head_that_is_here_already_is_kept_though_a_better_one_exists(hub, tmp_path):
    hub.repositories[DFLASH] = GOLDEN / "published/dflash_qwen3/head"
    settings = local("published/dspark_qwen3", tmp_path / "Qwen3-4B-4bit")
    report = inspect(settings.model, settings)
    assert (report.head, report.head_status, hub.requests) == (DSPARK, "unchecked", 0)
    before = load_model(settings).info
    hub.repositories[DSPARK], hub.requests = GOLDEN / "published/dspark_qwen3/head", 0
    assert load_model(settings).info == before
    assert (before.head, hub.requests) == (DFLASH, 0)


def test_inspect_judges_a_drafter_on_the_hub_by_its_config(hub, tmp_path):
    settings = golden_copy("published/dspark_qwen3", tmp_path, head="org/good")
    hub.repositories["org/good"] = GOLDEN / "published/dspark_qwen3/head"
    report = inspect(settings.model, settings)
    assert (report.head_status, report.head_layout, report.depths.maximum) == (
        "unchecked",
        "DSpark",
        7,
    )
    edit_json(tmp_path / "head/config.json", markov_head_type="rnn")
    hub.repositories["org/odd"] = tmp_path / "head"
    report = inspect(settings.model, Settings(head="org/odd"))
    assert (report.head_status, "markov_head_type" in report.next_step) == ("unusable", True)
    assert hub.downloads == ["org/good/config.json", "org/odd/config.json"]


@pytest.mark.parametrize(
    ("folder", "source", "most"),
    [
        ("Qwen3.6-27B", "", 6),
        ("Qwen3.8-27B-MTPLX", "", 3),
        ("mine", "Qwen/Qwen3.8-27B", 3),
        ("qwen3.8-tests/from-qwen3-8b", "", 6),
    ],
)
def test_only_qwen3_8_stays_at_three_drafts(folder, source, most, tmp_path):
    settings = local("qwen3_5_hf", tmp_path / folder)
    edit_json(tmp_path / folder / "config.json", _name_or_path=source)
    assert inspect(settings.model, settings).depths.maximum == most
