"""Opens a checkpoint's model and tokenizer with mlx-lm, and explains what goes wrong."""

import glob
from pathlib import Path, PosixPath
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import utils
from mlx_lm.models.cache import make_prompt_cache
from tokenizers import decoders
from transformers.utils import logging as transformers_logging

from mtplxd.checkpoints.checkpoint import Checkpoint
from mtplxd.checkpoints.config import read_json, text_config
from mtplxd.errors import ModelError
from mtplxd.models.reading.arguments import arguments
from mtplxd.models.reading.config import model_classes
from mtplxd.models.reading.refusals import require_implemented
from mtplxd.models.reading.repairs import repair
from mtplxd.models.reading.tensors import sanitize
from mtplxd.models.weights import Weights

_OPT_IN = "Pass --trust-remote-code if you have read that code and trust it."
_VOCABULARIES = ("tokenizer.json*", "tekken.json", "*vocab*", "*.model", "*.tiktoken", "*.py")

# What each family's model cards recommend for general use, in the mode that is on by default.
# Some checkpoints have no generation_config.json, and would be sampled with no filter.
_QWEN3 = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
_QWEN3_5 = {
    "temperature": 1.0,
    "top_p": 0.95,
    "top_k": 20,
    "presence_penalty": 1.5,
    "penalize_only_sampling": True,
    "for_code": {"temperature": 0.6, "presence_penalty": 0.0},
}
_GEMMA = {"temperature": 1.0, "top_p": 0.95, "top_k": 64}
_FROM_CARDS: dict[str, Any] = {
    **dict.fromkeys(("qwen3", "qwen3_moe"), _QWEN3),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _QWEN3_5),
    **dict.fromkeys(("gemma3", "gemma3_text", "gemma4", "gemma4_text"), _GEMMA),
}


class _Folder(PosixPath):
    """A folder that is safe to glob in. mlx-lm globs whole paths, so `[4bit]` would match `4`."""

    def __truediv__(self, name: Any) -> Any:
        return Path(glob.escape(str(self)) if "*" in str(name) else self) / name


def open_model(checkpoint: Checkpoint, *, trust_remote_code: bool) -> nn.Module:
    """mlx-lm's model, with its weights still on disk."""
    if checkpoint.config.get("model_file") is not None and not trust_remote_code:
        raise ModelError(f"{checkpoint.name} needs to run Python code of its own. {_OPT_IN}")

    def classes(config: dict[str, Any]) -> tuple[Any, Any]:
        model_class, args_class = model_classes(checkpoint.name, config)

        def build(args: Any) -> nn.Module:
            model = model_class(args)

            def sanitize_once(stored: Weights) -> Weights:
                del model.sanitize
                return sanitize(model, checkpoint.name, config, stored)

            model.sanitize = sanitize_once
            return model

        return build, args_class

    try:
        require_implemented(checkpoint.name, checkpoint.config)
        model, _ = utils.load_model(
            _Folder(checkpoint.folder),
            lazy=True,
            model_config=arguments(checkpoint),
            get_model_classes=classes,
            trust_remote_code=trust_remote_code,
        )
        repair(model, checkpoint)
        # Nothing is computed, but a value of the wrong type fails here and not in a request.
        model(mx.zeros((1, 2), mx.int32), cache=make_prompt_cache(model))
    except ModelError:
        raise
    except Exception as error:  # A config's values go unchecked into each model's own code.
        raise ModelError(
            f"Cannot load {checkpoint.name}: its config and weights do not make a "
            f"{checkpoint.config['model_type']} model ({_brief(error)}). "
            "Check its config.json, or download or convert it again."
        ) from error
    return model


def require_vocabulary(checkpoint: Checkpoint) -> None:
    """Without one, transformers makes up an empty tokenizer, and raises nothing."""
    if not any(any(checkpoint.folder.glob(pattern)) for pattern in _VOCABULARIES):
        raise ModelError(
            f"Cannot load the tokenizer of {checkpoint.name}: it has no tokenizer.json. "
            "Download or copy its tokenizer files again."
        )


def open_tokenizer(checkpoint: Checkpoint, *, trust_remote_code: bool) -> Any:
    require_vocabulary(checkpoint)
    # It would remark on the model's config, which it has no part in running.
    transformers_logging.set_verbosity_error()
    try:
        # Left unset, transformers would ask on stdin whether to run the checkpoint's code.
        tokenizer = utils.load_tokenizer(
            checkpoint.folder,
            {"trust_remote_code": trust_remote_code} | _processors_template(checkpoint.folder),
            eos_token_ids=_end_tokens(checkpoint) or None,
        )
        tokenizer.decode(tokenizer.encode("A trial."))  # Some values are read only on use.
    except Exception as error:  # The tokenizers library raises plain Exception.
        if "trust_remote_code" in str(error):
            raise ModelError(
                f"The tokenizer of {checkpoint.name} needs to run Python code of its own. {_OPT_IN}"
            ) from error
        raise ModelError(
            f"Cannot load the tokenizer of {checkpoint.name} ({_brief(error)}). "
            "Download or copy its tokenizer.json, tokenizer_config.json and config.json again."
        ) from error
    _mend_decoder(checkpoint.name, tokenizer)
    return tokenizer


def _mend_decoder(name: str, tokenizer: Any) -> None:
    """Some tools save a byte-level vocabulary with SentencePiece's steps around it."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or backend.token_to_id("Ġ") is None or backend.token_to_id("▁") is not None:
        return
    if "Ġ" not in "".join(tokenizer.tokenize("a b")):
        raise ModelError(
            f"The tokenizer of {name} drops spaces: its pre_tokenizer is not its vocabulary's. "
            "Copy tokenizer.json from the model that it was made from."
        )
    if tokenizer.convert_tokens_to_string(["a", "Ġ", "b"]) != "a b":
        backend.decoder = decoders.ByteLevel()


def _processors_template(folder: Path) -> dict[str, Any]:
    """Vision models may keep their only template in a file that tokenizers do not read."""
    file = folder / "chat_template.json"
    if not file.exists() or (folder / "chat_template.jinja").exists():
        return {}
    if read_json(folder / "tokenizer_config.json").get("chat_template"):
        return {}
    return {"chat_template": read_json(file).get("chat_template")}


def generation_config(checkpoint: Checkpoint) -> dict[str, Any]:
    file = checkpoint.folder / "generation_config.json"
    return (
        read_json(file)
        if file.exists()
        else dict(_FROM_CARDS.get(checkpoint.config["model_type"], {}))
    )


def _end_tokens(checkpoint: Checkpoint) -> list[int]:
    """Publishers list them in any of three places, and often not all in one."""
    tokens: list[object] = []
    for config in (
        generation_config(checkpoint),
        checkpoint.config,
        text_config(checkpoint.config),
    ):
        listed = config.get("eos_token_id")
        tokens += listed if isinstance(listed, list) else [listed]
    return [token for token in tokens if type(token) is int]


def _brief(error: Exception) -> str:
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return text if len(text) <= 160 else f"{text[:160]}..."
