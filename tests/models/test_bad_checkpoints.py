"""Damaged checkpoints, wrong heads and careless conversions."""

import shutil

import mlx.core as mx
import pytest
from structlog.testing import capture_logs

from mtplxd.drafters.discovery import read_checkpoint
from mtplxd.errors import ModelError
from mtplxd.loader.loading import load_model
from mtplxd.models import mlx_lm_loader
from mtplxd.settings import Settings
from tests.support.driver import Driver, assert_close
from tests.support.models import (
    GOLDEN,
    edit_json,
    golden,
    golden_case,
    golden_copy,
    rewrite,
    tiny_model,
)

SHARD = "model-00002-of-00002.safetensors"
OUTER = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "mtp.norm")
INNER = ("input_layernorm", "post_attention_layernorm", "q_norm", "k_norm")


def refusal(settings) -> str:
    with pytest.raises(ModelError) as caught:
        load_model(settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def fallback(settings) -> str:
    """What the log says of a head that was only found, and is done without."""
    with capture_logs() as logs:
        assert load_model(settings).drafter is None
    return str([line for line in logs if "plainly" in line["event"]])


def cut(file, size):
    file.write_bytes(file.read_bytes()[:size])


def drop_index_and_shard(folder):
    (folder / "model.safetensors.index.json").unlink()
    (folder / SHARD).unlink()


DAMAGE = {
    f"missing the shard {SHARD}": lambda at: (at / SHARD).unlink(),
    "missing the shard model-00002": drop_index_and_shard,
    "truncated: it has 400,000 bytes": lambda at: cut(at / SHARD, 400_000),
    "truncated: it has 20 bytes": lambda at: cut(at / SHARD, 20),
    "truncated: it has 0 bytes": lambda at: cut(at / SHARD, 0),
    "git lfs pull": lambda at: (at / SHARD).write_text("version https://git-lfs.github.com/spec"),
    "not a valid safetensors": lambda at: (at / SHARD).write_text("<html>Forbidden</html>"),
    "has no config.json": lambda at: (at / "config.json").unlink(),
    "not valid JSON": lambda at: cut(at / "config.json", 50),
    "does not hold a JSON object": lambda at: (at / "config.json").write_text("[]"),
    "mlx-lm cannot run": lambda at: edit_json(at / "config.json", model_type="t5"),
    "config and weights do not make": lambda at: edit_json(at / "config.json", hidden_size=32),
    "Cannot load the tokenizer": lambda at: cut(at / "tokenizer.json", 100),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_each_kind_of_damage_has_its_own_message(tmp_path, message):
    settings = golden_copy("qwen3_next", tmp_path)
    DAMAGE[message](tmp_path / "target")
    assert message in refusal(settings)


def test_a_wrong_name(tmp_path):
    assert "There is no folder" in refusal(Settings(model=str(tmp_path / "absent")))
    assert "is a file" in refusal(Settings(model=str(GOLDEN / "README.md")))
    assert "is a head, not a model" in refusal(Settings(model=str(GOLDEN / "gemma4_dense/head")))


def test_a_lora_adapter_and_a_gguf_file_are_called_what_they_are(tmp_path):
    for name in ("lora", "gguf"):
        (tmp_path / name).mkdir()
    (tmp_path / "lora/adapter_config.json").write_text('{"base_model_name_or_path": "a/base"}')
    (tmp_path / "gguf/model.gguf").write_bytes(b"GGUF")
    assert "LoRA adapter for a/base" in refusal(Settings(model=str(tmp_path / "lora")))
    for name in ("gguf", "gguf/model.gguf"):
        assert "is in GGUF" in refusal(Settings(model=str(tmp_path / name)))


def test_a_stripped_head_decodes_plainly():
    assert "stripped" in fallback(golden("qwen3_5_split", head="auto"))
    assert "assistant" in fallback(golden("gemma4_dense", head="auto"))


@pytest.mark.parametrize(
    ("case", "head", "message"),
    [
        ("qwen3_5_split", "qwen3_5_split/target", "no head in it"),
        ("qwen3_5_split", "gemma4_dense/head", "cannot draft for a qwen3_5"),
        ("qwen3_5_split", "qwen3_5_moe_split_4bit/head", "lacks the tensor layers.0.mlp"),
        ("gemma4_centroid", "qwen3_5_split/head", "cannot draft for a gemma4"),
    ],
)
def test_a_named_head_that_does_not_fit_is_an_error(case, head, message):
    assert message in refusal(golden(case, head=str(GOLDEN / head)))


@pytest.mark.parametrize("case", ["qwen3_5_split", "qwen3_5_split_4bit", "gemma4_dense"])
def test_a_head_of_the_wrong_shape(tmp_path, case):
    settings = golden_copy(case, tmp_path)
    rewrite(
        tmp_path / "head/model.safetensors",
        lambda stored: {
            k: v[..., 1:] if k.endswith("q_proj.weight") else v for k, v in stored.items()
        },
    )
    assert "wrong shape: layers.0.self_attn.q_proj.weight" in refusal(settings)


def test_a_trained_head_for_another_target_or_version(tmp_path):
    ours, other = tiny_model(tmp_path / "a", head=True), tiny_model(tmp_path / "b", seed=3)
    assert f"another target, {ours.folder}" in refusal(other.settings(head=str(ours.head)))
    edit_json(ours.head / "config.json", format_version=2)
    assert "format 2" in refusal(ours.settings())


def test_a_faulty_sidecar_costs_only_the_head(tmp_path):
    settings, pack = golden_copy("qwen3_5_mtplx", tmp_path), tmp_path / "target"
    edit_json(pack / "mtplx_runtime.json", mtp_contract={"hidden_variant": "pre_norm"})
    assert "pre_norm" in fallback(settings)
    cut(pack / "mtp.safetensors", 9000)
    assert "truncated" in fallback(settings)
    (pack / "mtp.safetensors").unlink()
    assert "missing the shard mtp.safetensors" in fallback(settings)


def shift(files, norms, by):
    def change(stored):
        ends = tuple(f"{norm}.weight" for norm in norms)
        return {k: v + by if "mtp." in k and k.endswith(ends) else v for k, v in stored.items()}

    for file in files:
        rewrite(file, change)


def first_round(settings, case):
    return Driver(load_model(settings), golden_case(case)["input_ids"]).draft(3)[1]


@pytest.mark.parametrize(
    ("case", "norms", "by"),
    [
        ("qwen3_5_mtplx", OUTER + INNER, -1),
        ("qwen3_5_mtplx", OUTER, -1),
        ("qwen3_5_hf", OUTER + INNER, 1),
        ("qwen3_5_hf", INNER, 1),
    ],
)
def test_norms_with_and_without_the_offset_draft_alike(tmp_path, case, norms, by):
    settings = golden_copy(case, tmp_path, dtype=mx.float32)
    expected = first_round(settings, case)
    shift(tmp_path.glob("target/*.safetensors"), norms, by)
    assert_close(first_round(settings, case), expected)


@pytest.mark.parametrize(
    ("norms", "by", "message"),
    [(INNER, -1, "could be either"), (OUTER + INNER, 1, "twice"), (OUTER, float("nan"), "finite")],
)
def test_norms_that_cannot_be_read_are_refused(tmp_path, norms, by, message):
    settings = golden_copy("qwen3_5_mtplx", tmp_path)
    shift([tmp_path / "target/mtp.safetensors"], norms, by)
    assert message in fallback(settings)


@pytest.mark.parametrize("where", ["model.safetensors", "model-mtp.safetensors"])
def test_head_tensors_do_not_shift_a_converted_targets_norms(tmp_path, where):
    settings, pack = golden_copy("qwen3_5_mtplx", tmp_path), tmp_path / "target"
    expected = Driver(load_model(settings), [1, 2, 3])
    if where == "model.safetensors":
        rewrite(pack / where, lambda stored: stored | mx.load(str(pack / "mtp.safetensors")))
    else:
        shutil.copy(pack / "mtp.safetensors", pack / where)
    (pack / "mtp.safetensors").unlink()
    edit_json(pack / "config.json", mlx_lm_extra_tensors=None)

    found = Driver(load_model(settings), [1, 2, 3])
    assert mx.array_equal(found.logits, expected.logits)
    assert mx.array_equal(found.draft(2)[1], expected.draft(2)[1])
    opened = mlx_lm_loader.open_model(read_checkpoint("pack", pack), trust_remote_code=False)
    on_disk = mx.load(str(pack / "model.safetensors"))["language_model.model.norm.weight"]
    assert mx.array_equal(opened.model.norm.weight, on_disk)


def test_a_deepseek_head_need_not_be_layer_61(tmp_path):
    settings, folder = golden_copy("deepseek_v3", tmp_path), tmp_path / "target"

    def keep_last_layers(stored):
        renamed = {k: v for k, v in stored.items() if ".layers." not in k}
        for new, old in enumerate((60, 61)):
            prefix = f"model.layers.{old}."
            moved = {k: v for k, v in stored.items() if k.startswith(prefix)}
            renamed |= {k.replace(prefix, f"model.layers.{new}."): v for k, v in moved.items()}
        return renamed

    for file in folder.glob("*.safetensors"):
        rewrite(file, keep_last_layers)
    (folder / "model.safetensors.index.json").unlink()
    edit_json(folder / "config.json", num_hidden_layers=1, first_k_dense_replace=0)
    assert len(Driver(load_model(settings), [1, 2, 3]).draft(3)[0]) == 3
