"""A Llama checkpoint as llama.cpp reads it."""

import json
import tempfile
from pathlib import Path

import gguf
import mlx.core as mx
import numpy as np

from mtplxd.checkpoints.hub import locate
from mtplxd.paths import temporary_beside


def converted(model: str, kind: str = "Q8_0") -> Path:
    """The file is kept in the temporary folder, for later runs."""
    target = Path(tempfile.gettempdir()) / f"{Path(model).name}-{kind}.gguf"
    if not target.exists():
        with temporary_beside(target) as temporary:
            convert(locate(model), temporary, gguf.GGMLQuantizationType[kind])
            temporary.replace(target)
    return target


def convert(folder: Path, target: Path, kind: gguf.GGMLQuantizationType) -> None:
    config = json.loads((folder / "config.json").read_text())
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    head_size = config["hidden_size"] // heads
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for stored_name, stored in mx.load(str(folder / "model.safetensors")).items():
        name = names.get_name(stored_name, try_suffixes=(".weight",))
        weight = np.array(stored.astype(mx.float32))
        if "q_proj" in stored_name or "k_proj" in stored_name:
            # llama.cpp rotates neighbouring channels, and the checkpoint a head's two halves.
            halves = weight.reshape(-1, 2, head_size // 2, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        if weight.ndim == 2:
            writer.add_tensor(name, gguf.quantize(weight, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
