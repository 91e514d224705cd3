"""The cost of a depth-3 round against a plain step, on a hybrid model of a real size.

The weights are random, in the shapes of Qwen3.5-0.8B at 4 bits, so this says what a round costs
and nothing of how often drafts are accepted. Every round rejects one to three drafts and rolls
back, and the next round pays for the replay.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models import qwen3_5
from tokenizers import Tokenizer, models

from mtplxd.drafters.mtp.one_layer import HeadLayers
from mtplxd.engine.batch import ScheduledBatch, ScheduledRequest
from mtplxd.engine.request import Request
from mtplxd.engine.runner.runner import Runner
from mtplxd.host.logs import configure_logging
from mtplxd.loader.loading import load_model
from mtplxd.models.protocols import LoadedModel
from mtplxd.settings import Settings

DEPTH = 3
PACKING = {"bits": 4, "group_size": 64}
SHAPES = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "vocab_size": 248_320,
    "tie_word_embeddings": True,
}


def write_checkpoint(folder: Path, layers: int) -> None:
    config = {"model_type": "qwen3_5", "text_config": SHAPES | {"num_hidden_layers": layers}}
    model = qwen3_5.Model(qwen3_5.ModelArgs.from_dict(config))
    args = model.language_model.args
    block = qwen3_5.DecoderLayer(args, args.full_attention_interval - 1)
    head = HeadLayers(block, args.hidden_size, args.rms_norm_eps)
    for norm in (block.self_attn.q_norm, block.self_attn.k_norm, head.norm):
        norm.weight *= 1.75  # As in a real head, whose norms the loader checks.
    tensors = {}
    for prefix, module in (("", model), ("mtp.", head)):
        nn.quantize(module, **PACKING)
        for name, array in tree_flatten(module.parameters()):
            tensors[prefix + name] = random_like(name, array)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    (folder / "config.json").write_text(json.dumps(config | {"quantization": PACKING}))
    Tokenizer(models.WordLevel({"a": 0}, unk_token="a")).save(str(folder / "tokenizer.json"))
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))


def random_like(name: str, array: mx.array) -> mx.array:
    """Packed weights are drawn as bits, which is far quicker than quantizing random floats."""
    if array.dtype == mx.uint32:
        return mx.array(
            np.random.default_rng(list(name.encode())).integers(2**32, size=array.shape, dtype="u4")
        )
    if name.endswith((".scales", ".biases")):
        return mx.full(array.shape, 0.004 if name.endswith(".scales") else -0.03, mx.bfloat16)
    return array.astype(mx.bfloat16)


class Decoder:
    """One sequence on the engine's own runner."""

    def __init__(self, model: LoadedModel, prompt: list[int]) -> None:
        self._runner = Runner(model)
        self._runner.open(0, Request("round", prompt))
        self._runner.caches.create(0)
        self.seconds(prompt, 0, len(prompt))

    def seconds(self, token_ids: list[int], depth: int, kept: int) -> float:
        started = time.perf_counter()
        request = ScheduledRequest(0, self._runner.caches[0].target.offset, token_ids, depth=depth)
        self._runner.start(ScheduledBatch([request]))
        self._runner.finish()
        self._runner.commit(0, kept, ())
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--layers", type=int, default=SHAPES["num_hidden_layers"])
    parser.add_argument("--draft-lm-head", choices=("auto", "full"), default="auto")
    args = parser.parse_args()
    configure_logging(daemon=False)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), args.layers)
        model = load_model(Settings(model=folder, draft_lm_head=args.draft_lm_head))
    model.backend.limit_memory()
    # Low ids are the common tokens of English and code.
    prompt = [index % 1000 for index in range(args.context)]
    plain, drafting = Decoder(model, prompt), Decoder(model, prompt)
    pairs = [
        (plain.seconds([1], 0, 1), drafting.seconds([1], DEPTH, 1 + index % DEPTH))
        for index in range(DEPTH + args.rounds)
    ][DEPTH:]
    result = {
        "backend": model.info.backend,
        "plain_step_ms": round(1e3 * statistics.median(step for step, _ in pairs), 1),
        "depth_3_round_ms": round(1e3 * statistics.median(each for _, each in pairs), 1),
        "ratio": round(statistics.median(each / step for step, each in pairs), 2),
    }
    json.dump(result, sys.stdout, indent=2)
    print()


if __name__ == "__main__":
    main()
