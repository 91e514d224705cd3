"""Two real ranks write what one process does, in each way that a family can be split."""

import json
import shutil

import mlx.core as mx
import pytest

from mtplxd.loader.loading import load_model
from tests.support.models import (
    edit_json,
    golden_case,
    golden_copy,
    keep_last_layers,
    rewrite,
    tiny_model,
)
from tests.support.ranks import run_case, started_ranks

BOTH = ("tensor", "pipeline")
WAYS = {
    "llama": ("tensor",),
    "qwen2": BOTH,
    "qwen3_5_hf": BOTH,
    "qwen3_5_moe": ("tensor",),
    "qwen3_next": ("pipeline",),
    "glm4_moe": BOTH,
    "deepseek_v3": BOTH,
    "published/dflash2_qwen3_5": ("tensor",),
}
CASES = [(family, way) for family, ways in WAYS.items() for way in ways]


def name_of(family, way):
    return f"{family.rpartition('/')[2]}-{way}"


def model_and_prompt(family, folder):
    if family in ("llama", "qwen2"):
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
        tiny = tiny_model(folder, model_type=family, attention_bias=True, mlp_bias=True, **heads)
        draft = shutil.copytree(tiny.folder, folder / "draft")  # the same, less its last layer
        edit_json(draft / "config.json", num_hidden_layers=1)
        rewrite(
            draft / "model.safetensors",
            lambda tensors: {name: tensors[name] for name in tensors if "layers.1." not in name},
        )
        return tiny.settings(head=str(draft)), list(b"A dense model.")
    settings = golden_copy(family, folder, dtype=mx.float32)
    if family == "deepseek_v3":
        keep_last_layers(folder / "target")
    return settings, golden_case(family)["input_ids"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    models = {family: model_and_prompt(family, folder / family) for family in WAYS}
    cases = {
        name_of(family, way): (
            models[family][0].model_dump(exclude_unset=True) | {"split": way},
            models[family][1],
        )
        for family, way in CASES
    }
    (folder / "cases.json").write_text(json.dumps(cases))
    with started_ranks(folder, *2 * [["-m", "tests.support.ranks", folder]]) as ranks:
        statuses = [rank.wait(280) for rank in ranks]
    assert statuses == [0, 0], [rank.log.read_text() for rank in ranks]
    alone = {family: run_case(*each, load_model) for family, each in models.items()}
    return alone, {name: json.loads((folder / f"{name}.json").read_text()) for name in cases}


@pytest.mark.parametrize(("family", "way"), CASES)
def test_two_ranks_give_one_process_s_tokens(runs, family, way):
    alone, split = runs[0][family], runs[1][name_of(family, way)]
    assert split["tokens"] == alone["tokens"]
    assert split["accepted"] == alone["accepted"] > 0
    assert split["cached"] == alone["cached"] >= 199
    assert split["placed"] == pytest.approx(alone["placed"], abs=1e-3)
    assert split["weight_bytes"] < alone["weight_bytes"]
