"""Tiny checkpoints in their publishers' layouts, against transformers' logits on PyTorch."""

import gzip
import json
from pathlib import Path

import mlx.core as mx
import pytest

from mtplxd.errors import ModelError
from mtplxd.loader.inspection import inspect
from mtplxd.loader.loading import load_model
from mtplxd.settings import Settings
from tests.reference.cases import CASES
from tests.reference.weights import COLUMNS, ROWS, TEXT, write_checkpoint
from tests.support.driver import assert_close, forward
from tests.support.models import write_tokenizer

STORED = Path(__file__).parents[1] / "reference/expected.json.gz"
EXPECTED = json.loads(gzip.decompress(STORED.read_bytes()))
PAST = "phi3/past_the_original_length"


def checkpoint(folder, name, form="written", **changes):
    """`form` is "written", with few keys under their older names, or "saved" by transformers 5."""
    write_checkpoint(folder, EXPECTED[name][form] | changes, EXPECTED[name]["shapes"])
    write_tokenizer(folder)
    return Settings(model=str(folder), head="none", quantize="none")


def check(settings, name):
    model = load_model(settings)
    cache, found = model.target.new_cache(), []
    for part in (TEXT[:13], TEXT[13:14], TEXT[14:-1], TEXT[-1:]):
        found.append(model.target.logits(forward(model, part, cache)))
        mx.eval(found)
    expected = mx.array(EXPECTED[name]["logits"])
    assert_close(mx.concatenate(found)[ROWS, COLUMNS], expected, 4e-3 * expected.std().item())
    return model


@pytest.mark.parametrize("form", ["written", "saved"])
@pytest.mark.parametrize("name", [name for name in CASES if name != PAST])
def test_the_logits_are_those_of_transformers(tmp_path, name, form):
    check(checkpoint(tmp_path, name, form), name)


@pytest.mark.parametrize(
    "name", ["llama/yarn", "phi3/partial_longrope", "qwen3_moe/yarn", "mistral/window", "gemma3"]
)
def test_so_they_are_on_the_operations_that_a_gpu_runs(tmp_path, name, stock_kernels):
    check(checkpoint(tmp_path, name, "saved"), name)


def test_a_window_longer_than_the_trial_pass_is_not_fused_away(tmp_path):
    assert load_model(checkpoint(tmp_path, "mistral", sliding_window=4000)).info.path == "packed"


def test_longrope_ends_the_context_with_its_short_factors_unless_more_is_asked_for(tmp_path):
    settings = checkpoint(tmp_path, PAST)
    assert load_model(settings).info.context_length == 16
    longer = settings.model_copy(update={"context_length": 512})
    assert check(longer, PAST).info.context_length == 512


@pytest.mark.parametrize(
    ("name", "changes", "key"),
    [
        ("llama", {"rope_scaling": {"rope_type": "spiral"}}, "rope_type"),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": -2}}, "factor"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "without factor"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("cohere2", {"layer_types": ["full_attention", *["sliding_attention"] * 3]}, "layer_types"),
    ],
)
def test_what_is_not_implemented_is_refused_by_its_key(tmp_path, name, changes, key):
    settings = checkpoint(tmp_path, name, "saved", **changes)
    for attempt in (load_model, lambda settings: inspect(settings.model, settings)):
        with pytest.raises(ModelError, match=f"(sets|comes) {key}"):
            attempt(settings)


def test_an_output_matrix_that_the_type_has_no_place_for_is_refused(tmp_path):
    settings, case = checkpoint(tmp_path, "gemma2"), EXPECTED["gemma2"]
    write_checkpoint(tmp_path, case["written"], case["shapes"] | {"lm_head.weight": [320, 64]})
    with pytest.raises(ModelError, match="tie_word_embeddings"):
        load_model(settings)
