"""A tiny random checkpoint of each model type in the installed mlx-lm, and a check of each."""

import contextlib
import dataclasses
import importlib
import io
import json
import pkgutil
import random
from functools import cache

import mlx.core as mx
import mlx_lm.models
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from mtplxd.drafters.discovery import read_checkpoint
from mtplxd.loader.loading import load_model
from mtplxd.models.mlx_lm_loader import open_model
from mtplxd.models.protocols import ForwardBatch, Span
from mtplxd.settings import Settings
from tests.support.models import EOS, write_tokenizer

LAYERS, WINDOW = 4, 8
ROPE = {"rope_type": "default", "rope_theta": 10000.0}
MIXED = ["sliding_attention", "full_attention"] * 2


def each(names, value):
    return dict.fromkeys(names.split(), value)


# Given to every type that has the field.
SIZES = {
    **each("hidden_size n_embd d_model model_dim hidden_dim block_dim", 64),
    **each("num_hidden_layers n_layer n_layers num_layers num_transformer_layers", LAYERS),
    **each("num_attention_heads n_head n_heads num_heads swa_num_attention_heads", 4),
    **each("num_key_value_heads n_kv_heads num_kv_heads swa_num_key_value_heads", 2),
    **each("head_dim global_head_dim kv_channels hidden_size_per_head swa_head_dim", 16),
    **each("qk_nope_head_dim qk_rope_head_dim v_head_dim swa_v_head_dim index_head_dim", 16),
    **each("linear_key_head_dim linear_value_head_dim query_pre_attn_scalar", 16),
    **each("intermediate_size ff_intermediate_size ffn_hidden_size intermediate_size_mlp", 96),
    **each("moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size", 32),
    **each("moe_shared_expert_intermediate_size share_expert_dim kv_lora_rank q_lora_rank", 32),
    **each("num_experts n_routed_experts num_local_experts moe_num_experts", 4),
    **each("num_experts_per_tok moe_topk moe_top_k num_attention_groups", 2),
    **each("linear_num_key_heads linear_num_value_heads index_n_heads", 2),
    **each("n_group topk_group first_k_dense_replace num_dense_layers", 1),
    **each("vocab_size num_vocab vocab_size_per_layer_input", 320),
    **each("sliding_window sliding_window_size window_size attention_window_size", WINDOW),
    "hidden_size_per_layer_input": 16,
    "sliding_window_pattern": 2,
}
# Given only where the field has no default.
REQUIRED = {
    **each("rms_norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon norm_eps", 1e-5),
    **each("max_position_embeddings n_positions n_ctx block_size model_max_length", 1024),
    **each("rope_theta swa_rope_theta rotary_emb_base", 10000.0),
    **each("attention_bias mlp_bias use_bias use_conv_bias conv_bias mamba_proj_bias", False),
    **each("tie_word_embeddings use_mixed_mlp_moe use_cla linear_allow_neg_eigval", False),
    **each("block_auto_adjust_ff_dim add_full_attention_sink_bias post_norm", False),
    **each("norm_topk_prob use_qk_norm qk_norm use_qkv_bias use_expert_bias", True),
    **each("add_swa_attention_sink_bias mla_scale_kv_lora mla_scale_q_lora", True),
    **each("n_shared_experts num_shared_experts num_shared_expert decoder_sparse_step", 1),
    **each("n_groups group_norm_size attn_layer_offset expert_layer_offset moe_layer_freq", 1),
    **each("attn_layer_period expert_layer_period layer_group_size cla_share_factor", 2),
    **each("mamba_expand dense_attention_every_n_layers zero_expert_num num_kv_reuse_layers", 2),
    **each("conv_kernel linear_conv_kernel_dim mamba_d_conv conv1d_width mamba_num_heads", 4),
    **each("state_size ssm_state_size mamba_d_state time_step_rank rotary_dim index_topk", 8),
    **each("a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim", 8),
    **each("mamba_head_dim block_multiple_of ffn_dim_divisor", 16),
    **each("shared_intermediate_size dim_model_base", 32),
    **each("embedding_multiplier logits_scaling scale_emb routed_scaling_factor", 2.0),
    **each("residual_multiplier attention_multiplier partial_rotary_factor rotary_pct", 0.5),
    "scale_depth": 1.4,
    "n_inner": 96,
    "conv_L_cache": 3,
    "conv_window": 2,
    "block_ffn_dim_multiplier": 1.0,
    "gegelu_limit": 20.0,
    "logits_soft_cap": 30.0,
    "time_step_limit": [0.0, 100.0],
    "hidden_act": "relu2",
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "attention_method": "MLA",
    "zero_expert_type": "identity",
    "rope_scaling": None,
    "rope_parameters": ROPE,
    "mlp_only_layers": [],
    "layer_types": MIXED,
    "no_rope_layers": [1, 1, 1, 0],
    "is_moe_layer": [False, True, True, True],
    "hybrid_layer_pattern": [0, 1, 0, 1],
    "sliding_window_layers": [0, 2],
    "ffn_multipliers": [1.5] * LAYERS,
    "num_query_heads": [4] * LAYERS,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
CONVS = {"layer_types": ["conv", "full_attention"] * 2, "block_ff_dim": 96}
OWN = {
    **each("qwen3 qwen3_moe", {"rope_theta": 10000.0}),
    **each("mellum spark2_5", {"rope_parameters": dict.fromkeys(MIXED, ROPE)}),
    **each("lfm2 lfm2_moe", CONVS),
    **each("phixtral gptj", {"rotary_dim": 8}),
    **each("ministral3 mistral4", {"rope_parameters": ROPE | YARN | {"llama_4_scaling_beta": 0.1}}),
    # These six state keys whose default in transformers is not mlx-lm's.
    **each("deepseek_v3 deepseek_v32", {"n_shared_experts": 1}),
    **each("glm seed_oss", {"attention_bias": True}),
    "afmoe": {"num_shared_experts": 1},
    "ernie4_5_moe": {"moe_layer_start_index": 1, "moe_num_shared_experts": 1, "moe_k": 2},
    "falcon_h1": {"mamba_d_state": 128, "mamba_d_ssm": 128, "mamba_d_head": 16, "mamba_n_heads": 8},
    "deepseek_v2": {"rope_scaling": YARN, "n_shared_experts": 1},
    "minicpm3": {
        "rope_scaling": {"original_max_position_embeddings": 256},
        "num_key_value_heads": 4,
    },
    "hunyuan": {"rope_scaling": {"type": "dynamic", "alpha": 10.0, "factor": 1.0}},
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": MIXED, "use_double_wide_mlp": True},
    "exaone4": {"sliding_window_pattern": "LG", "layer_types": MIXED},
    "mimo_v2_flash": {"moe_layer_freq": [0, 1, 1, 1]},
    "openelm": {"num_kv_heads": [2] * LAYERS},
    "plamo": {"n_shared_head": 2},
    "mamba2": {"num_heads": 8, "intermediate_size": 128},
    "granitemoehybrid": {"layer_types": ["attention"] * LAYERS, "shared_intermediate_size": 32},
    "nemotron_h": {"hybrid_override_pattern": list("M*-*")},
    "nemotron-nas": {
        "block_configs": [{"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 1.0}}] * LAYERS
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "num_key_value_heads": 1},
    "llama4": {
        "attention_chunk_size": 16,
        "interleave_moe_layer_step": 2,
        "num_experts_per_tok": 1,
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 10000.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "phi3small": {"vocab_size": 100352, "tie_word_embeddings": True},  # It masks fixed ids.
}
# Types that wrap a text model, and its type.
WRAPPED = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "lfm2-vl": "lfm2",
    "mistral3": "ministral3",
    "pixtral": "llama",
    "qwen2_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
    **each("gemma3n kimi_k25", lambda module: module.TextConfig),
    **each("kimi_k3 kimi_vl llama4 minimax_m3_vl muse_spark", lambda module: module.TextArgs),
    **each("qwen3_5 qwen3_5_moe", lambda _: _module("qwen3_5").TextModelArgs),
}


@cache
def model_types():
    found = []
    for module in pkgutil.iter_modules(mlx_lm.models.__path__):
        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
            if hasattr(_module(module.name), "Model"):
                found.append(module.name)
    return found


def _module(kind):
    return importlib.import_module(f"mlx_lm.models.{kind}")


def _config(kind, arguments):
    config = {}
    for field in dataclasses.fields(arguments):
        is_required = field.default is field.default_factory is dataclasses.MISSING
        if field.name in SIZES or (is_required and field.name in REQUIRED):
            config[field.name] = (REQUIRED | SIZES)[field.name]
    return config | {"model_type": kind} | OWN.get(kind, {})


def tiny_config(kind):
    module = _module(kind)
    config = _config(kind, module.ModelArgs)
    if inner := WRAPPED.get(kind):
        text = tiny_config(inner) if isinstance(inner, str) else _config(kind, inner(module))
        config["text_config"] = text
    return config | {"eos_token_id": EOS}


def tiny_checkpoint(kind, folder, **changes):
    """Settings for a model in which no weight is zero or one, so that each of them matters."""
    module, config = _module(kind), tiny_config(kind) | changes
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(json.loads(json.dumps(config))))
    assert sum(array.size for _, array in tree_flatten(model.parameters())) < 2 * 10**7, "not tiny"
    tensors = {
        name: array + 0.05 * mx.random.normal(array.shape) if array.dtype == mx.float32 else array
        for name, array in tree_flatten(model.parameters())
    }
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return Settings(model=str(folder), head="none", quantize="none")


TEXT = random.Random(0).choices(range(256), k=44)


def own_logits(folder):
    """mlx-lm's, a token at a time, from the config as transformers reads it."""
    stock = open_model(read_checkpoint(str(folder), folder), trust_remote_code=False)
    caches = make_prompt_cache(stock)
    logits = mx.concatenate([stock(mx.array([[token]]), cache=caches)[0] for token in TEXT])
    mx.eval(logits)
    return logits


def check_type(settings, expected):
    """Returns the loaded model, its logits' distance from mlx-lm's, and whether its bits vary.

    The text passes beside another one, in uneven chunks and with rejected drafts between them.
    """
    model = load_model(settings)
    target, found = model.target, []
    own, other = target.new_cache(), target.new_cache()
    for rows, rejected in ((13, 0), (1, 0), (4, 2), (1, 3), (21, 0), (4, 1)):
        tokens = mx.array([7, 8, *TEXT[own.offset :][:rows], *[9] * rejected])
        spans = [Span(other, 2), Span(own, rows + rejected, rejected > 0)]
        found.append(
            target.logits(target.forward(ForwardBatch.appending(spans, tokens)))[2 : 2 + rows]
        )
        mx.eval(found)
        if rejected:
            own.rollback(rejected)
    alone = ForwardBatch.appending([Span(target.new_cache(), len(TEXT))], mx.array(TEXT))
    found, whole = mx.concatenate(found), target.logits(target.forward(alone))
    distance = mx.where(found == expected, 0, mx.abs(found - expected)).max()
    return model, distance.item(), not mx.array_equal(found, whole).item()
