"""Tiny configs with the keys that published checkpoints use. A key with a + is for make.py."""


def each(names, value):
    return dict.fromkeys(names.split(), value)


# Given to every type that has the key.
SIZES = {
    **each("hidden_size n_embd d_model lru_width", 64),
    **each("num_hidden_layers n_layer n_layers num_layers", 4),
    **each("num_attention_heads n_head n_heads linear_num_heads num_sliding_attention_heads", 4),
    **each("num_key_value_heads linear_num_key_heads linear_num_value_heads index_n_heads", 2),
    **each("head_dim qk_nope_head_dim qk_rope_head_dim v_head_dim index_head_dim", 16),
    **each("linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim", 16),
    **each("intermediate_size ffn_hidden_size intermediate_size_mlp", 96),
    **each("moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size", 32),
    **each("moe_shared_expert_intermediate_size shared_intermediate_size share_expert_dim", 32),
    **each("kv_lora_rank q_lora_rank", 32),
    **each("num_experts n_routed_experts num_local_experts moe_num_experts", 4),
    **each("num_experts_per_tok num_experts_per_token moe_topk moe_k zero_expert_num", 2),
    **each("n_group topk_group num_expert_group first_k_dense_replace num_dense_layers", 1),
    **each("n_groups", 1),
    **each("state_size ssm_state_size mamba_d_state mamba_num_heads mamba_n_heads", 8),
    **each("vocab_size vocab_size_per_layer_input", 320),
    **each("hidden_size_per_layer_input", 16),
    "pad_token_id": 0,
}
WINDOW = {"sliding_window": 8}
MIXED = {"layer_types": ["sliding_attention", "full_attention"] * 2}
HEAD = {"head_dim": 16}
LATENT = {"num_key_value_heads": 4}
VISION = {
    **each("hidden_size intermediate_size embed_dim out_hidden_size", 32),
    **each("num_hidden_layers depth num_attention_heads num_heads", 1),
    "head_dim": 32,
}
MROPE = {"rope_theta": 5e5, "rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]}}

PLAIN = """apertus cohere ernie4_5 ernie4_5_moe exaone falcon_mamba gemma glm glm4 gpt2 gpt_bigcode
granite granitemoe helium hunyuan_v1_dense internlm3 iquestcoder llama mamba ministral3
minimax_m2 mistral mixtral nemotron olmo2 olmoe phi phi3 qwen2 qwen2_moe
qwen3 qwen3_moe qwen3_next seed_oss smollm3 solar_open stablelm starcoder2 nemotron_h"""
TYPES = {
    **each(PLAIN, {}),
    **each("afmoe cohere2 exaone4 exaone_moe gemma2 gpt_oss olmo3", WINDOW),
    **each("laguna mellum", WINDOW | MIXED),
    **each("deepseek_v2 deepseek_v3 glm4_moe_lite minicpm3 longcat_flash", LATENT),
    **each("deepseek_v32 glm_moe_dsa", LATENT | {"index_topk": 12, "index_n_heads": 32}),
    **each("lfm2 lfm2_moe", {"layer_types": ["conv", "full_attention"] * 2}),
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 5e5},
        "ffn_config": {
            "hidden_size": 64,
            "ffn_hidden_size": 32,
            "moe_num_experts": 4,
            "moe_top_k": 2,
        },
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": 16, "key_multiplier": 0.39},
    "gemma3_text": WINDOW | {"sliding_window_pattern": 2},
    "gemma4_text": WINDOW | MIXED | {"global_head_dim": 32},
    "glm4_moe": HEAD,
    "gpt_neox": {"intermediate_size": 256},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "gptj": {"rotary_dim": 8},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "recurrent_gemma": {"attention_window_size": 8, "num_key_value_heads": 1},
}


def wrapped(text_type, vision=VISION, **text):
    inner = {"model_type": text_type} | TYPES.get(text_type, {}) | text
    return {"text_config": inner, "vision_config": vision}


TYPES |= {
    "gemma3": wrapped("gemma3_text"),
    "gemma4": wrapped("gemma4_text", None),
    "gemma4_unified": wrapped("gemma4_unified_text", None, **TYPES["gemma4_text"]),
    "llama4": wrapped("llama4_text", num_experts_per_tok=1, attention_chunk_size=16),
    "llava": wrapped("llama"),
    "mistral3/mistral4": wrapped("mistral4", **LATENT, head_dim=32),
    "mistral3/ministral3": wrapped("ministral3"),
    "mistral3": wrapped("mistral"),
    **{kind: wrapped(f"{kind}_text", **MROPE) for kind in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")},
    **{kind: wrapped(f"{kind}_text") for kind in ("qwen3_5", "qwen3_5_moe")},
}


def scaled(kind, length=256, **keys):
    scaling = {"type": kind, "original_max_position_embeddings": 64} | keys
    return {"max_position_embeddings": length, "rope_theta": 500.0, "rope_scaling": scaling}


YARN = scaled("yarn", 64, factor=4.0)
DEEPSEEK_YARN = scaled("yarn", factor=4.0, mscale=1.0, mscale_all_dim=0.707)
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 2}
OUTPUT = {"+tensors": {"lm_head.weight": [320, 64]}}


def longrope(pairs, original=64, **keys):
    short, long = ([1 + step * pair for pair in range(pairs)] for step in (0.1, 2.0))
    return {
        "max_position_embeddings": 1024,
        "original_max_position_embeddings": original,
        "rope_scaling": {"type": "longrope", "short_factor": short, "long_factor": long} | keys,
    }


# Each is its type's case, with these keys too.
VARIANTS = {
    **each("llama/theta mistral/theta gemma2/theta qwen3_moe/theta", {"rope_theta": 500.0}),
    **each("qwen2/yarn qwen3/yarn olmo3/yarn smollm3/yarn", YARN),
    **each("qwen2_moe/yarn qwen3_moe/yarn glm4_moe/yarn mixtral/yarn", YARN),
    **each("deepseek_v2/yarn deepseek_v3/yarn", DEEPSEEK_YARN),
    "qwen3_next/yarn": YARN,
    "llama/yarn": scaled("yarn", factor=4.0, attention_factor=1.5, truncate=False, beta_fast=4),
    "llama/llama3": scaled("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0),
    "llama/dynamic": scaled("dynamic", factor=2.0),
    "hunyuan_v1_dense/alpha": scaled("dynamic", factor=1.0, alpha=1000.0),
    "gemma3_text/linear": scaled("linear", factor=8.0) | {"rope_local_base_freq": 100.0},
    "phi3/longrope": longrope(8),
    "phi3/partial_longrope": longrope(6) | {"partial_rotary_factor": 0.75},
    "phi3/past_the_original_length": longrope(8, original=16),
    "phimoe/longrope": longrope(8, short_mscale=1.2, long_mscale=1.3),
    "minicpm3/longrope": longrope(8),
    **each("glm/partial recurrent_gemma/partial phi/partial", {"partial_rotary_factor": 0.75}),
    "deepseek_v3/halves": {"rope_interleave": False},
    **each("mistral/window phi3/window starcoder2/window mixtral/window", WINDOW),
    **each("ministral3/window phimoe/window", WINDOW),
    **each("qwen2/window qwen3/window qwen2_moe/window", QWEN_WINDOW),
    **each("qwen3_moe/window smollm3/window", WINDOW | {"use_sliding_window": True}),
    "qwen2/window_not_in_use": WINDOW | {"max_window_layers": 2},
    "exaone4/no_window": {"sliding_window": None, "layer_types": ["full_attention"] * 4},
    **each("llama/tied mixtral/tied deepseek_v3/tied gpt_neox/tied", {"tie_word_embeddings": True}),
    **each("gemma3_text/untied minicpm3/untied", {"tie_word_embeddings": False}),
    "llama/tied_yet_distinct": OUTPUT | {"tie_word_embeddings": True},
    "smollm3/tied_yet_distinct": OUTPUT,
}
CASES = {name: {"model_type": name.split("/")[0]} | keys for name, keys in sorted(TYPES.items())}
CASES |= {name: CASES[name.split("/")[0]] | keys for name, keys in VARIANTS.items()}
