"""Opens a checkpoint's model and tokenizer with mlx-lm, and explains what goes wrong."""

import glob
from pathlib import Path, PosixPath
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import utils
from mlx_lm.models.cache import make_prompt_cache
from transformers.utils import logging as transformers_logging

from mtplxd.checkpoints.checkpoint import Checkpoint, name_in_head
from mtplxd.checkpoints.config import read_json
from mtplxd.errors import ModelError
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

        def without_head(args: Any) -> nn.Module:
            # mlx-lm drops a head's tensors from some checkpoints only, and fails on the others.
            model = model_class(args)
            sanitize = getattr(model, "sanitize", dict)

            def sanitize_model(stored: Weights) -> Any:
                del model.sanitize
                return sanitize({k: v for k, v in stored.items() if not name_in_head(config, k)})

            model.sanitize = sanitize_model
            return model

        return without_head, args_class

    try:
        model, _ = utils.load_model(
            _Folder(checkpoint.folder),
            lazy=True,
            get_model_classes=classes,
            trust_remote_code=trust_remote_code,
        )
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


def model_classes(name: str, config: dict[str, Any]) -> tuple[Any, Any]:
    try:
        model_class, args_class = utils._get_classes(config)
    except (ValueError, AttributeError, SystemExit) as error:  # One exits if it lacks a package.
        raise ModelError(
            f"{name} is a {config['model_type']} model, which mlx-lm cannot run. "
            "Choose a text model that it supports."
        ) from error
    return model_class, args_class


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
            {"trust_remote_code": trust_remote_code},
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
    return tokenizer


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
        checkpoint.config.get("text_config") or {},
    ):
        listed = config.get("eos_token_id")
        tokens += listed if isinstance(listed, list) else [listed]
    return [token for token in tokens if type(token) is int]


def _brief(error: Exception) -> str:
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return text if len(text) <= 160 else f"{text[:160]}..."
