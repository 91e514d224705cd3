"""Any folder's name, and any value in a checkpoint's JSON files."""

import json
import os
import shutil

import pytest

from mtplxd.checkpoints.config import context_length
from mtplxd.cli import main
from mtplxd.generation import generate
from tests.support.models import edit_json, tiny_model


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("tiny"), head=True, num_hidden_layers=1)


def tokens(folder):
    model = {"model": str(folder / "model"), "head": str(folder / "head")}
    return generate("Hi", max_tokens=8, temperature=0, **model).token_ids


def failure(capsys, folder):
    capsys.readouterr()
    model = ["--model", str(folder / "model"), "--head", str(folder / "head")]
    assert main(["generate", "Hi", "--max-tokens", "4", "--quantize", "none", *model]) == 1
    [line] = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize("name", ["qwen [4bit]", "*", "qwen ?", "-é 日本 %s {0} $HOME\\ '\""])
def test_a_folder_of_any_name_loads_its_own_weights(tiny, tmp_path, name):
    tiny_model(tmp_path / "qwen 4", seed=1)  # which a pattern would match
    shutil.copytree(tiny.folder.parent, tmp_path / name)
    assert tokens(tmp_path / name) == tokens(tiny.folder.parent)


def test_a_name_that_is_not_text_gets_one_line(tiny, tmp_path, capsys):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    try:
        shutil.copytree(tiny.folder.parent, folder)
    except OSError:
        pytest.skip("This file system has no such names.")
    (tmp_path / "link").symlink_to(folder)
    assert "Rename" in failure(capsys, tmp_path / "link")


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("model/config.json", {"num_hidden_layers": 10**9}),
        ("model/config.json", {"vocab_size": 10**30}),
        ("model/config.json", {"hidden_size": "64"}),
        ("model/config.json", {"rms_norm_eps": "small"}),
        ("model/config.json", {"rope_theta": [1]}),
        ("model/config.json", {"rope_scaling": 4}),
        ("model/config.json", {"text_config": [1]}),
        ("model/config.json", {"quantization": {"bits": "4"}}),
        ("model/tokenizer_config.json", {"model_max_length": "long"}),
        ("model/tokenizer_config.json", {"eos_token": 7}),
        ("model/model.safetensors.index.json", {"weight_map": {"a": "../model.safetensors"}}),
        ("model/model.safetensors.index.json", {"weight_map": {"a": "x" * 5000}}),
        ("head/config.json", {"block": None}),
        ("head/config.json", {"block": {"rope_traditional": 7}}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_wrong_value_gets_one_line_that_names_its_file(tiny, tmp_path, capsys, file, change):
    shutil.copytree(tiny.folder.parent, tmp_path, dirs_exist_ok=True)
    if not (tmp_path / file).exists():
        (tmp_path / file).write_text("{}")
    edit_json(tmp_path / file, **change)
    line = failure(capsys, tmp_path)
    assert all(part in line for part in (f"{tmp_path}/{file.split('/')[0]}", file.split("/")[1]))


def test_a_tensor_whose_shape_overruns_its_bytes_is_refused(tiny, tmp_path, capsys):
    shutil.copytree(tiny.folder.parent, tmp_path, dirs_exist_ok=True)
    entry = {"dtype": "F32", "shape": [10**6, 10**6], "data_offsets": [0, 4]}
    header = json.dumps({"lm_head.weight": entry}).encode()
    weights = tmp_path / "model/model.safetensors"
    weights.write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    assert f"{weights} is not a valid safetensors file" in failure(capsys, tmp_path)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("config", "length"),
    [
        ({"rope_scaling": YARN}, 1024),
        ({"max_position_embeddings": 512.0}, 512),
        ({"rope_parameters": {"type": "yarn", "factor": 4}}, 1024),
        ({"rope_scaling": YARN, "max_position_embeddings": 320}, 1024),
        ({"rope_scaling": YARN, "max_position_embeddings": 1024}, 1024),
        ({"rope_scaling": YARN | {"rope_type": "llama3"}}, 256),
        ({"rope_scaling": YARN | {"factor": float("inf")}}, 256),
        ({"rope_scaling": YARN, "model_type": "qwen3_moe"}, 1024),
    ],
)
def test_yarn_lengthens_the_context_once(config, length):
    config = {"model_type": "qwen3", "max_position_embeddings": 256} | config
    assert context_length(config) == context_length({"text_config": config}) == length
