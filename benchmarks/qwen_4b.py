"""Checkpoints with the shapes of Qwen3.5-4B at 4 bits and of its head, to count work on."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import qwen3_5

from mtplxd.drafters.mtp.one_layer import HeadLayers

# A tiny pair of the same kind, which lends its tokenizer, its narrow widths and its other values.
TINY = Path(__file__).parents[1] / "tests/golden/qwen3_5_split_4bit"
# A narrow vocabulary is still large enough for drafts to leave some of it out.
NARROW = {"num_hidden_layers": 32, "vocab_size": 98_304}
WIDE = NARROW | {
    "vocab_size": 248_320,
    "max_position_embeddings": 262_144,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
COMMON_TOKENS = 20_000
DTYPES = {mx.uint32: "U32", mx.bfloat16: "BF16"}


def write(folder: Path, *, wide: bool) -> dict[str, str]:
    """The `model` and `head` settings for a pair with the 4B's layers.

    A wide one has its true widths, and files of zeros that take no disk space. A narrow one has
    random weights, is quick to run, and builds the same graphs.
    """
    shutil.copytree(TINY, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    for part in ("head", "target"):
        config = json.loads((folder / part / "config.json").read_text())
        config["text_config"] |= WIDE if wide else NARROW
        config["text_config"]["layer_types"] *= 8
        (folder / part / "config.json").write_text(json.dumps(config))
    mx.random.seed(0)
    target = qwen3_5.Model(qwen3_5.ModelArgs.from_dict(config))
    # As in English text, the likely tokens are the early ones.
    embedding, args = target.language_model.model.embed_tokens, target.language_model.args
    embedding.weight *= mx.where(mx.arange(args.vocab_size) < COMMON_TOKENS, 1, 0.1)[:, None]
    head = HeadLayers(qwen3_5.DecoderLayer(args, 3), args.hidden_size, args.rms_norm_eps)
    # Norms hold the gain minus 1.
    head.apply(lambda array: array * 0 if array.ndim == 1 else array)
    for part, module in (("target", target), ("head", head)):
        module.set_dtype(mx.bfloat16)
        nn.quantize(module, 64, 4)
        save = _save_zeros if wide else mx.save_safetensors
        save(folder / part / "model.safetensors", dict(tree_flatten(module.parameters())))
    return {"model": str(folder / "target"), "head": str(folder / "head")}


def _save_zeros(file: Path, tensors: dict[str, mx.array]) -> None:
    header, end = {}, 0
    for name, array in tensors.items():
        place = [end, end := end + array.nbytes]
        header[name] = {"dtype": DTYPES[array.dtype], "shape": array.shape, "data_offsets": place}
    text = json.dumps(header).encode()
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        stream.truncate(stream.tell() + end)
