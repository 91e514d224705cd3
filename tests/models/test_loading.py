"""Models of any type, and the settings that change how one is loaded."""

import gc
import io
import json
import re

import mlx.core as mx
import mlx_lm
import pytest
from structlog.testing import capture_logs

from mtplxd import cpu
from mtplxd.checkpoints import hub
from mtplxd.drafters import discovery
from mtplxd.drafters.mtp import trained
from mtplxd.errors import ModelError
from mtplxd.loader.inspection import inspect
from mtplxd.loader.loading import load_model
from mtplxd.models.backend import current_backend
from mtplxd.settings import Settings
from tests.support.driver import Driver, assert_close, forward
from tests.support.models import EOS, edit_json, golden, golden_copy, rewrite, tiny_head, tiny_model

on_cpu = pytest.mark.skipif(current_backend().on_gpu, reason="a CPU's behaviour")
PROMPT = list(range(40, 60))
TYPES = {
    "fused": {"model_type": "qwen3"},
    "biased": {"model_type": "qwen2"},
    "sparse": {
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
    "windows": {"model_type": "gemma3_text", "sliding_window": 8, "sliding_window_pattern": 2},
    "odd heads": {"head_dim": 24},
    "capped logits": {
        "model_type": "gemma2",
        "final_logit_softcapping": 0.5,
        "query_pre_attn_scalar": 144,
    },
    "scaled logits": {
        "model_type": "granite",
        "logits_scaling": 3.0,
        "attention_multiplier": 0.1,
        "embedding_multiplier": 2.0,
        "residual_multiplier": 0.5,
        "attention_bias": False,
        "mlp_bias": False,
    },
    "projection inside the body": {
        "model_type": "gpt_neox",
        "layer_norm_eps": 1e-5,
        "rotary_emb_base": 10000,
        "rotary_pct": 0.25,
        "num_key_value_heads": 2,
    },
    "raw embedding as output": {
        "model_type": "seed_oss",
        "attention_bias": True,
        "tie_word_embeddings": True,
    },
    "as wide as its vocabulary": {
        "model_type": "olmo2",
        "hidden_size": 320,
        "tie_word_embeddings": True,
    },
}


@pytest.mark.parametrize("config", TYPES.values(), ids=TYPES)
def test_any_model_gives_mlx_lms_logits(tmp_path, config):
    tiny = tiny_model(tmp_path, **config)
    expected = mlx_lm.load(str(tiny.folder))[0](mx.array([PROMPT]))[0, -1:]
    assert_close(Driver(load_model(tiny.settings()), PROMPT).logits, expected)
    rounded = Driver(load_model(tiny.settings(quantize="8")), PROMPT).logits
    # Gemma 3 norms each branch's output, which magnifies rounding in a random model.
    assert_close(rounded, expected, 0.4 if config.get("model_type") == "gemma3_text" else 0.1)


def test_a_model_without_a_head_says_so(tmp_path):
    with capture_logs() as logs:
        model = load_model(tiny_model(tmp_path).settings())
    assert (model.drafter, model.info.head, model.info.depths.maximum) == (None, None, 0)
    assert any(
        "plainly" in line["event"] and "train-head" in line["advice"]
        for line in logs
        if "advice" in line
    )
    assert model.eos_tokens == {EOS}


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_a_long_prompt_is_never_projected_to_the_vocabulary(tmp_path, model_type):
    vocabulary, length = 40_000, 1000
    tiny = tiny_model(tmp_path, head=True, vocab_size=vocabulary, model_type=model_type)
    model = load_model(tiny.settings())
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    Driver(model, [7] * length).draft(2)
    assert mx.get_peak_memory() - before < vocabulary * length  # A quarter of the logits' size.


def test_quantize_decides_the_weights_and_the_fingerprint(tmp_path):
    tiny = tiny_model(tmp_path, head=True)
    infos = [load_model(tiny.settings(quantize=bits)).info for bits in ("none", "8", "4")]
    assert [info.quantization for info in infos] == ["float32", "8-bit", "4-bit"]
    assert infos[0].weight_bytes > infos[1].weight_bytes > infos[2].weight_bytes
    assert len({info.fingerprint for info in infos}) == 3
    assert load_model(golden("qwen3_5_mtplx", quantize="8")).info.quantization == "4-bit"


@pytest.mark.skipif(not cpu.active(), reason="needs the native CPU kernels")
def test_the_native_kernels_get_an_8_bit_target_by_default(tmp_path):
    with capture_logs() as logs:
        info = load_model(tiny_model(tmp_path).settings(quantize="auto")).info
    assert info.quantization == "8-bit"
    assert any("to 8 bits" in line["event"] for line in logs)


def test_other_back_ends_keep_the_target_as_stored(tmp_path, stock_kernels):
    assert load_model(tiny_model(tmp_path).settings(quantize="auto")).info.quantization == "float32"


def test_a_trained_head_drafts_as_it_was_trained(tmp_path):
    tiny = tiny_model(tmp_path)
    vocabulary = [300, 3, 77, 120]
    folder = tiny_head(tiny.folder, tmp_path / "head", vocabulary=vocabulary)
    config = json.loads((folder / "config.json").read_text())
    stock = mlx_lm.load(str(tiny.folder))[0]
    layers = trained.FAMILY.build(stock, config, mx.load(str(folder / "model.safetensors")))
    for choice in ("auto", "full"):
        sequence = Driver(load_model(tiny.settings(head=str(folder), draft_lm_head=choice)), PROMPT)
        following = stock.model.embed_tokens(mx.array([PROMPT[1:] + sequence.tokens]))
        joined = layers.join(following, stock.model(mx.array([PROMPT])))
        expected = stock.lm_head(layers.norm(layers.layers[0](joined, "causal")))[0, -1:]
        if choice == "auto":
            expected = mx.where(mx.array([i in vocabulary for i in range(320)]), expected, -mx.inf)
        assert_close(sequence.draft(1)[1], expected, 0.02)


@on_cpu
def test_a_large_vocabulary_is_cut_for_drafting_until_the_text_needs_it(tmp_path):
    size, settings = 90_000, golden_copy("qwen3_5_hf", tmp_path)
    config = json.loads((tmp_path / "target/config.json").read_text())
    edit_json(
        tmp_path / "target/config.json", text_config=config["text_config"] | {"vocab_size": size}
    )

    def dequantize(stored):
        wide = ("embed_tokens.weight", "lm_head.weight")
        return {
            k: mx.tile(v, (282, 1))[:size] if k.endswith(wide) else v for k, v in stored.items()
        }

    for file in tmp_path.glob("target/*.safetensors"):
        rewrite(file, dequantize)
    sequence = Driver(load_model(settings), PROMPT)
    common = sequence.draft(1)[1][0]
    assert mx.isfinite(common[mx.array([0, 30_000, size - 1])]).all() and mx.isinf(common[60_000])
    sequence.prefill([60_000] * 20)
    assert mx.isfinite(sequence.draft(1)[1]).all()


def test_the_shipped_head_is_found_for_its_own_weights_only(tmp_path, monkeypatch):
    ours, other = tiny_model(tmp_path / "a"), tiny_model(tmp_path / "b", seed=5)
    tiny_head(ours.folder, tmp_path / "heads/tiny")
    monkeypatch.setattr(discovery, "SHIPPED_HEADS", tmp_path / "heads")
    moved = ours.folder.rename(tmp_path / "moved")
    assert load_model(Settings(model=str(moved))).info.head == "shipped:tiny"
    assert load_model(Settings(model=str(moved), head="none")).drafter is None
    assert load_model(other.settings()).drafter is None


def test_a_checkpoints_own_code_runs_only_on_request(tmp_path):
    tiny, ran = tiny_model(tmp_path), tmp_path / "ran"
    code = f"open({str(ran)!r}, 'w').close()\nfrom mlx_lm.models.llama import Model, ModelArgs\n"
    (tiny.folder / "own.py").write_text(code)
    edit_json(tiny.folder / "config.json", model_file="own.py")
    with pytest.raises(ModelError, match="--trust-remote-code"):
        load_model(tiny.settings())
    assert not ran.exists()
    load_model(tiny.settings(trust_remote_code=True))
    assert ran.exists()


def test_a_tokenizers_own_code_does_not_run_or_ask(tmp_path):
    tiny, ran = tiny_model(tmp_path, model_type="mimo"), tmp_path / "ran"
    (tiny.folder / "own.py").write_text(f"open({str(ran)!r}, 'w').close()\n")
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    edit_json(tiny.folder / "tokenizer_config.json", **own)
    with pytest.raises(ModelError, match=r"tokenizer.*--trust-remote-code"):
        load_model(tiny.settings())
    assert not ran.exists()


def test_dropping_a_model_frees_its_weights():
    load_model(golden("qwen3_5_hf"))
    gc.collect()
    before = mx.get_active_memory()
    sequence = Driver(load_model(golden("qwen3_5_hf")), PROMPT)
    sequence.verify(sequence.draft(2)[0])
    del sequence
    gc.collect()
    mx.synchronize()
    assert mx.get_active_memory() <= before + 1024


@pytest.mark.real_model
@pytest.mark.skipif(not cpu.active(), reason="the default model of a CPU")
def test_the_default_model_knows_a_fact():
    model = load_model(Settings())
    sequence = Driver(model, model.tokenizer.encode("The capital of France is"))
    assert model.tokenizer.decode(sequence.tokens) == " Paris"
    assert model.info.id == hub.CPU_MODEL


@pytest.mark.skipif(not cpu.active(), reason="needs the native CPU kernels")
def test_loading_and_running_leave_mlx_as_it_was_for_the_rest_of_the_process():
    before, traced = (mx.fast.rms_norm, mx.sigmoid, mx.quantize), []
    Driver(load_model(golden("qwen3_5_moe")), PROMPT).draft(2)
    assert before == (mx.fast.rms_norm, mx.sigmoid, mx.quantize)
    double = mx.compile(lambda x: traced.append(x) or x + x)
    double(mx.ones(1)), double(mx.ones(1))
    assert len(traced) == 1


@pytest.mark.skipif(not cpu.active(), reason="needs the native CPU kernels")
def test_what_the_kernels_leave_to_mlx_is_named(tmp_path):
    settings = tiny_model(tmp_path, model_type="gemma2").settings()
    with capture_logs() as logs:
        load_model(settings)
    assert sum("attention layers run on MLX's slow" in line["event"] for line in logs) == 1
    assert inspect(settings.model, settings).left_to_mlx == ["attention layers"]
    assert inspect(golden("deepseek_v3").model, golden("deepseek_v3")).left_to_mlx == []


@pytest.mark.skipif(not cpu.active(), reason="needs the native CPU kernels")
@pytest.mark.parametrize("case", ["deepseek_v3", "gemma4_dense", "glm4_moe", "qwen3_next"])
def test_no_product_of_a_prompt_is_left_to_mlx(case):
    """MLX's own made DeepSeek's long prompts 34 times as slow as GLM's."""
    model, graph = load_model(golden(case)), io.StringIO()
    mx.export_to_dot(graph, forward(model, PROMPT * 3, model.target.new_cache()))
    assert "Native" in graph.getvalue()
    assert not re.search(r'label ="\w*(Matmul|MM)"', graph.getvalue())
