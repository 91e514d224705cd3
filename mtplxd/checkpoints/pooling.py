"""What a checkpoint's sentence-transformers files say of it, if it embeds or reranks."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mtplxd.checkpoints.config import AGAIN, Config, context_length, read_config, read_json
from mtplxd.errors import ModelError
from mtplxd.schema import routes

FILES = ("modules.json", "*Pooling/config.json", "*sentence*.json")
ENCODERS = ("bert", "roberta", "xlm-roberta", "camembert")
ROUTES = {"embedding": routes.EMBEDDINGS, "rerank": routes.RERANK}
_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "lasttoken"}
# The values that are implemented, the default first.
_ENCODER_KEYS = {
    "hidden_act": ("gelu", "gelu_new", "gelu_pytorch_tanh"),
    "position_embedding_type": ("absolute",),
    "is_decoder": (False,),
}
_DECODER_KEYS = {"use_bidirectional_attention": (False, None), "is_causal": (True,)}


@dataclass(frozen=True)
class PoolingConfig:
    """How a text becomes one vector, or a pair of texts one score."""

    task: Literal["embedding", "rerank"]
    max_tokens: int
    mode: str = "cls"  # which of the tokens' states make the vector
    normalize: bool = False  # a vector to length 1, or a score with the sigmoid
    prompt: str = ""  # before every text
    lower_case: bool = False


def read_pooling(name: str, folder: Path) -> PoolingConfig | None:
    """None for a model that generates text. Raises ModelError for one that is not implemented."""
    config = read_config(folder)
    try:
        pooling = _reranker(name, folder, config) or _embedder(name, folder, config)
    except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
        raise ModelError(
            f"The sentence-transformers files of {name} are damaged. {AGAIN}"
        ) from error
    is_encoder = config["model_type"] in ENCODERS
    if pooling is None and is_encoder:
        raise ModelError(
            f"{name} is an encoder with no modules.json to say how it embeds. Choose a "
            "sentence-transformers model, or if this is one, pull it again."
        )
    for key, values in (_ENCODER_KEYS if is_encoder else _DECODER_KEYS).items() if pooling else ():
        if config.get(key, values[0]) not in values:
            raise _not_implemented(name, f"{key} = {config[key]!r:.40}")
    if pooling and not is_encoder and "AutoModel" in str(config.get("auto_map")):
        raise _not_implemented(name, "code of its own")
    return pooling


def writes_no_text(name: str, task: str) -> str:
    return f"{name} writes no text, and serves only {ROUTES[task]}. Choose another model."


def lacks_files(folder: Path) -> bool:
    """Whether this may be an embedder of which only what transformers reads was downloaded."""
    config = read_json(folder / "config.json")
    is_bare = config.get("model_type") in ENCODERS and not _is_classifier(config)
    return is_bare and not (folder / "modules.json").exists()


def first_position(config: Config) -> int:
    """RoBERTa's positions start after its padding token's number."""
    return 0 if config["model_type"] == "bert" else int(config.get("pad_token_id", 1)) + 1


def _is_classifier(config: Config) -> bool:
    return "ForSequenceClassification" in str(config.get("architectures"))


def _reranker(name: str, folder: Path, config: Config) -> PoolingConfig | None:
    if not (config["model_type"] in ENCODERS and _is_classifier(config)):
        return None
    if (labels := len(config.get("id2label", ())) or config.get("num_labels", 2)) != 1:
        raise ModelError(f"{name} classifies into {labels} labels. A reranker has one.")
    activation = (
        read_json(folder / "config_sentence_transformers.json").get("activation_fn")
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    ).rpartition(".")[2]
    if activation not in ("Sigmoid", "Identity"):
        raise _not_implemented(name, f"the activation {activation:.40}")
    return PoolingConfig("rerank", _max_tokens(folder, config), normalize=activation == "Sigmoid")


def _embedder(name: str, folder: Path, config: Config) -> PoolingConfig | None:
    if not (file := folder / "modules.json").exists():
        return None
    paths = {m["type"].rpartition(".")[2]: m["path"] for m in json.loads(file.read_bytes())}
    if "Pooling" not in paths and config["model_type"] not in ENCODERS:
        return None
    if others := sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"}):
        raise _not_implemented(name, f"a module of the type {others[0]:.40}")
    if not (stored := read_json(folder / paths["Pooling"] / "config.json")):
        raise ModelError(f"{name} lacks {paths['Pooling']:.40}/config.json. {AGAIN}")
    if (mode := _mode(stored)) not in _MODES.values():
        raise _not_implemented(name, f"the pooling mode {mode:.40}")
    own = read_json(folder / "config_sentence_transformers.json")
    prompt = str(own["prompts"][chosen]) if (chosen := own.get("default_prompt_name")) else ""
    if prompt and not stored.get("include_prompt", True):
        raise _not_implemented(name, "include_prompt = false")
    lower_case = bool(read_json(folder / "sentence_bert_config.json").get("do_lower_case"))
    longest = _max_tokens(folder, config)
    return PoolingConfig("embedding", longest, mode, "Normalize" in paths, prompt, lower_case)


def _mode(stored: dict[str, Any]) -> str:
    """Newer files name the mode, and older ones have a switch for each."""
    switches = [k[13:] for k, on in stored.items() if k.startswith("pooling_mode_") and on]
    named = stored.get("pooling_mode") or [_MODES.get(each, each) for each in switches] or "mean"
    return named if isinstance(named, str) else " and ".join(named)


def _max_tokens(folder: Path, config: Config) -> int:
    most = context_length(config)
    if config["model_type"] in ENCODERS:
        most = config.get("max_position_embeddings", 512) - first_position(config)
    stated = read_json(folder / "sentence_bert_config.json").get("max_seq_length")
    stated = stated or read_json(folder / "tokenizer_config.json").get("model_max_length") or most
    if (longest := int(min(stated, most))) < 8:
        raise ValueError("no room for a text")
    return longest


def _not_implemented(name: str, what: str) -> ModelError:
    return ModelError(
        f"{name} needs {what}, which mtplxd does not implement. Choose another model."
    )
