"""Downloads, by the real client from a hub of the test's own."""

import json

import pytest
from huggingface_hub import constants, snapshot_download
from structlog.testing import capture_logs

from mtplxd.checkpoints.hub import GPU_MODEL
from mtplxd.errors import ModelError
from mtplxd.loader import loading
from mtplxd.loader.loading import load_model
from mtplxd.settings import Settings
from tests.support.driver import Driver
from tests.support.models import GOLDEN, edit_json, golden, golden_case, golden_copy

GPU_HEAD = "mlx-community/Qwen3.5-4B-MTP-4bit"


def weights(hub):
    return sorted(name for name in hub.downloads if name.endswith(".safetensors"))


def test_a_model_is_downloaded_once_with_its_sidecar_and_without_its_code(hub, tmp_path, capfd):
    golden_copy("qwen3_5_mtplx", tmp_path)
    pack = hub.repositories["org/pack"] = tmp_path / "target"
    (pack / "mtp.safetensors").rename(pack / "odd[1].safetensors")
    edit_json(pack / "config.json", mlx_lm_extra_tensors={"mtp_file": "odd[1].safetensors"})
    (pack / "own.py").touch()
    assert load_model(Settings(model="org/pack")).drafter is not None
    assert "org/pack/own.py" not in hub.downloads
    assert "100%" in capfd.readouterr().err
    hub.requests = 0
    assert load_model(Settings(model="org/pack")).drafter is not None
    assert hub.requests == 0


@pytest.mark.parametrize("case", ["qwen3_5_hf", "qwen3_next", "glm4_moe"])
def test_only_the_heads_shards_of_an_original_are_downloaded(hub, case):
    original = hub.repositories["org/original"] = GOLDEN / case / "target"
    settings = golden(case, head="org/original")
    sequence = Driver(load_model(settings), golden_case(case)["input_ids"])
    assert sequence.draft(3)[0] == golden_case(case)["round_drafts"][0]
    index = json.loads((original / "model.safetensors.index.json").read_text())["weight_map"]
    holders = {file for name, file in index.items() if "mtp." in name} or {"mtp.safetensors"}
    assert weights(hub) == sorted(f"org/original/{file}" for file in holders)
    hub.requests = 0
    load_model(settings)
    assert hub.requests == 0


def test_a_failed_download_is_one_line_and_the_next_try_finishes_it(hub):
    hub.repositories["org/model"] = GOLDEN / "qwen3_next/target"
    hub.forbidden = {"model-00002-of-00002.safetensors"}
    with pytest.raises(ModelError, match=r"^Could not download org/model: .*403.*try again.*$"):
        load_model(Settings(model="org/model"))
    hub.forbidden = set()
    assert load_model(Settings(model="org/model")).drafter is not None


def test_a_pack_that_was_cached_without_its_head_loads_offline(hub, monkeypatch):
    hub.repositories["org/pack"] = GOLDEN / "qwen3_5_mtplx/target"
    snapshot_download("org/pack", ignore_patterns=["mtp.safetensors"])
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        for head in (None, "none"):
            assert load_model(Settings(model="org/pack", head=head)).drafter is None
    assert load_model(Settings(model="org/pack")).drafter is not None


def test_an_unknown_model(hub):
    with pytest.raises(ModelError, match="org/typo is neither a folder nor a model"):
        load_model(Settings(model="org/typo"))


def test_a_gpu_defaults_to_qwen_and_survives_the_loss_of_its_head(hub, monkeypatch):
    monkeypatch.setattr(loading, "default_model", lambda: GPU_MODEL)
    hub.repositories[GPU_MODEL] = GOLDEN / "qwen3_5_split_4bit/target"
    with capture_logs() as logs:
        assert load_model(Settings()).drafter is None
    assert any(GPU_HEAD in line.get("reason", "") for line in logs if "plainly" in line["event"])
    hub.repositories[GPU_HEAD] = GOLDEN / "qwen3_5_split_4bit/head"
    info = load_model(Settings()).info
    assert (info.id, info.head, info.depths.maximum) == (GPU_MODEL, GPU_HEAD, 6)
