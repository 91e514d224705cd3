"""Checkpoints for tests: the golden cases, and tiny random models written to disk."""

import importlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mtplxd.drafters.discovery import read_checkpoint
from mtplxd.drafters.mtp import trained
from mtplxd.settings import Settings

GOLDEN = Path(__file__).parents[1] / "golden"
CASES = sorted(path.parent.name for path in GOLDEN.glob("*/case.json"))
PUBLISHED = sorted(f"published/{path.name}" for path in (GOLDEN / "published").iterdir())

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # Ids 256, 257 and 258.
EOS = 258
CHAT_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TINY = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "vocab_size": 320,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
    "eos_token_id": EOS,
}
MAMBA = {
    "model_type": "mamba",
    "state_size": 8,
    "conv_kernel": 4,
    "use_bias": False,
    "use_conv_bias": True,
    "time_step_rank": 8,
}


def golden(case: str, **settings) -> Settings:
    """Settings that load a golden case as it is stored, with its head."""
    return _case_settings(GOLDEN / case, settings)


def golden_copy(case: str, folder: Path, *, dtype=None, **settings) -> Settings:
    """The same for a copy in `folder`, to damage or (with `dtype=mx.float32`) to run exactly."""
    shutil.copytree(GOLDEN / case, folder, dirs_exist_ok=True)
    if dtype is not None:
        for file in folder.glob("*/*.safetensors"):
            rewrite(file, lambda stored: {k: _cast(v, dtype) for k, v in stored.items()})
    return _case_settings(folder, settings)


def keep_last_layers(target, dropped=58):
    """DeepSeek's case has 61, which is slow. Three and the head stay."""

    def renumbered(tensors):
        for name, tensor in tensors.items():
            parts = name.split(".")
            if parts[1] == "layers":
                parts[2] = str(int(parts[2]) - dropped)
            if "-" not in (name := ".".join(parts)):
                yield name, tensor

    stored = {}
    for file in target.glob("model*"):
        stored |= mx.load(str(file)) if file.suffix == ".safetensors" else {}
        mx.eval(stored)
        file.unlink()
    mx.save_safetensors(str(target / "model.safetensors"), dict(renumbered(stored)))
    edit_json(target / "config.json", num_hidden_layers=3, first_k_dense_replace=1)


def golden_case(case: str) -> dict:
    """prompt, greedy_text, input_ids, greedy_tokens, round_drafts and round_accepted."""
    return json.loads((GOLDEN / case / "case.json").read_text())


def golden_tensors(case: str) -> dict[str, mx.array]:
    tensors = mx.load(str(GOLDEN / case / "expected.safetensors"))
    if "eagle3" in case:  # Its logits are stored over its own vocabulary.
        offsets = mx.load(str(GOLDEN / case / "head/model.safetensors"))["d2t"]
        for name in ("round_logits", "draft_logits"):
            spread = mx.full((*tensors[name].shape[:-1], len(tensors["last_logits"])), -mx.inf)
            spread[..., mx.arange(len(offsets)) + offsets] = tensors[name]
            tensors[name] = spread
    return tensors


def rewrite(file: Path, change) -> None:
    """Replace the tensors of a safetensors file by `change(tensors)`."""
    tensors = change(mx.load(str(file)))
    mx.eval(tensors)
    mx.save_safetensors(str(file), tensors)


def edit_json(file: Path, **changes) -> None:
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@dataclass(frozen=True)
class Tiny:
    folder: Path
    head: Path | None

    def settings(self, **settings) -> Settings:
        head = str(self.head) if self.head else "auto"
        return Settings(**{"model": str(self.folder), "head": head, "quantize": "none"} | settings)


def tiny_model(
    folder: Path, *, head: bool = False, seed: int = 0, dtype=mx.float32, **config
) -> Tiny:
    """A random model in `folder`/model, and a random head for it in `folder`/head.

    Token i is byte i. `config` overrides TINY, and may name any of mlx-lm's model types.
    """
    config = TINY | config
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    mx.random.seed(seed)
    model = module.Model(module.ModelArgs.from_dict(config))
    model.set_dtype(dtype)
    tensors = dict(tree_flatten(model.parameters()))
    if "lm_head.weight" in tensors:
        tensors["lm_head.weight"] *= 4  # Peaked enough that rounding does not decide a pick.
    target = folder / "model"
    target.mkdir(parents=True)
    mx.save_safetensors(str(target / "model.safetensors"), tensors)
    (target / "config.json").write_text(json.dumps(config))
    write_tokenizer(target)
    return Tiny(target, tiny_head(target, folder / "head", seed=seed) if head else None)


def tiny_head(target: Path, folder: Path, *, seed: int = 0, vocabulary=range(256)) -> Path:
    """A random head in the format of `train-head`. Its drafts are nearly always wrong."""
    width = json.loads((target / "config.json").read_text())["hidden_size"]
    mx.random.seed(seed + 1)
    head = trained.TrainedHead(TINY | {"hidden_size": width, "num_hidden_layers": 1})
    owner = {"id": str(target), "fingerprint": read_checkpoint("target", target).fingerprint}
    trained.save_head(folder, head, list(vocabulary), owner, {}, [])
    return folder


def write_tokenizer(folder: Path, chat_template: str = CHAT_TEMPLATE) -> None:
    """A byte-level tokenizer with no merges."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocab = {chr(byte): byte for byte in visible}
    vocab |= {chr(256 + index): byte for index, byte in enumerate(hidden)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": chat_template,
        "eos_token": "<|im_end|>",
        "clean_up_tokenization_spaces": False,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _case_settings(folder: Path, settings: dict) -> Settings:
    case = json.loads((folder / "case.json").read_text())
    head = str(folder / case["head"]) if case["head"] else "auto"
    return Settings(
        **{"model": str(folder / "target"), "head": head, "quantize": "none"} | settings
    )


def _cast(array: mx.array, dtype: mx.Dtype) -> mx.array:
    return array.astype(dtype) if mx.issubdtype(array.dtype, mx.floating) else array
