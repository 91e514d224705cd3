"""A sample of mlx-lm's types, each held to its own pass. scripts/check_model_types.py runs all."""

import mlx.core as mx
import pytest
from mlx_lm.models import llama
from mlx_lm.utils import load_model as load_stock
from structlog.testing import capture_logs

from mtplxd import cpu
from mtplxd.errors import ModelError
from mtplxd.loader.inspection import inspect
from mtplxd.loader.loading import load_model
from mtplxd.models.caches.quantized import Affine, Symmetric
from mtplxd.models.operations import NativeOperations, Operations
from tests.support.driver import Driver, assert_close
from tests.support.model_types import TEXT, check_type, own_logits, tiny_checkpoint

PATHS = {
    **dict.fromkeys(("smollm3", "phi3", "granite"), "fused"),
    **dict.fromkeys(("gpt_oss", "olmo2", "cohere2", "mixtral", "gpt2", "phi"), "packed"),
    **dict.fromkeys(("ministral3", "glm4_moe_lite", "minicpm3"), "packed"),
    **dict.fromkeys(("gemma2", "lfm2"), "fallback"),
}


@pytest.mark.parametrize("native", [True, False], ids=["native", "stock"])
@pytest.mark.parametrize("kind", PATHS)
def test_a_type_gives_its_own_logits_on_its_path(kind, native, tmp_path, monkeypatch):
    native = native and cpu.active()
    monkeypatch.setattr(cpu, "active", lambda: native)
    settings = tiny_checkpoint(kind, tmp_path)
    model, distance, varies = check_type(settings, own_logits(tmp_path))
    assert model.info.path == (PATHS[kind] if native else PATHS[kind].replace("fused", "packed"))
    assert distance < 1e-3
    assert not (varies and native and model.info.path != "fallback")
    assert inspect(settings.model, settings).shares_passes == (PATHS[kind] != "fallback")


@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.parametrize("native", [True, False], ids=["native", "stock"])
def test_attention_sinks_take_their_weight_from_8_bit_keys_too(native, rows):
    if native and not cpu.active():
        pytest.skip("needs the native CPU kernels")
    kind, operations = (Symmetric, NativeOperations()) if native else (Affine, Operations())
    queries, keys, values = mx.random.normal((3, 1, 2, rows, 64), key=mx.random.key(0))
    sinks = mx.array([3.0, -1.0])
    expected = mx.fast.scaled_dot_product_attention(
        queries, keys, values, scale=0.1, mask="causal", sinks=sinks
    )
    keys, values = (kind(kind.encode(each)) for each in (keys, values))
    found = keys.attention(operations, queries, values, (0.1, None, sinks, True))
    assert_close(found, expected, 0.03)


def loaded_with(monkeypatch, tmp_path, change):
    """A Llama whose attention has its input changed, which none of its modules shows."""
    original = llama.TransformerBlock.__call__

    def changed(self, x, mask=None, cache=None):
        return original(self, change(x, cache), mask, cache)

    monkeypatch.setattr(llama.TransformerBlock, "__call__", changed)
    settings = tiny_checkpoint("llama", tmp_path)
    with capture_logs() as logs:
        model = load_model(settings)
    assert_close(Driver(model, TEXT).logits[0], load_stock(tmp_path)[0](mx.array([TEXT]))[0, -1])
    return model.info.path, [line.get("reason", "") for line in logs]


def test_a_model_that_mixes_rows_by_itself_falls_back_and_says_why(tmp_path, monkeypatch):
    path, reasons = loaded_with(monkeypatch, tmp_path, lambda x, _: mx.cumsum(x, axis=1))
    assert path == "fallback"
    assert any("differ from its own pass" in reason for reason in reasons)


def test_a_scale_that_shows_only_far_into_a_text_is_not_fused(tmp_path, monkeypatch):
    def scaled(x, cache):
        return x * (1 + mx.array(cache.offset if cache else 0).reshape(-1, 1, 1) // 8192)

    assert loaded_with(monkeypatch, tmp_path, scaled)[0] == "packed"


def test_a_model_whose_own_pass_is_not_causal_is_refused(tmp_path, monkeypatch):
    with pytest.raises(ModelError, match="see later ones"):
        loaded_with(monkeypatch, tmp_path, lambda x, _: mx.cumsum(x, axis=1, reverse=True))


def test_loading_changes_nothing_for_other_models_of_mlx_lm(tmp_path):
    settings = tiny_checkpoint("mixtral", tmp_path)
    before = own_logits(tmp_path)
    load_model(settings)
    assert mx.array_equal(own_logits(tmp_path), before)
