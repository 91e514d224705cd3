"""What a checkpoint holds, read from its JSON files and safetensors headers alone."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mtplxd.errors import ModelError

SIDECARS = ("mtp.safetensors", "mtp/weights.safetensors", "model-mtp.safetensors")

_AGAIN = "Download or copy it again."
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")
_UNSTATED_CONTEXT = 32_768
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


@dataclass(frozen=True)
class Tensor:
    file: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    nbytes: int


Tensors = Mapping[str, Tensor]


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, which is empty if there is no such file."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}). {_AGAIN}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object. {_AGAIN}")
    return content


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").exists():
        raise ModelError(
            f"{folder} has no config.json. Name a model in Hugging Face or MLX format, not GGUF."
        )
    config = read_json(folder / "config.json")
    if not isinstance(config.get("model_type"), str):
        raise ModelError(f"{folder / 'config.json'} names no model_type. {_AGAIN}")
    return config


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's part of a config, which multimodal models nest."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def context_length(config: Mapping[str, Any]) -> int:
    text = text_config(config)
    stated = (text.get(key) for key in _CONTEXT_KEYS)
    return next((each for each in stated if isinstance(each, int) and each > 0), _UNSTATED_CONTEXT)


def read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor, or nothing if the checkpoint has no index."""
    path = folder / "model.safetensors.index.json"
    files = read_json(path).get("weight_map", {})
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ModelError(f"{path} has no valid weight_map. {_AGAIN}")
    # Some conversions carry the original's index, which names none of their files.
    present = {file.name for file in folder.glob("model*.safetensors")} - set(SIDECARS)
    return {} if present and present.isdisjoint(files.values()) else files


def sidecar_names(config: Mapping[str, Any]) -> list[str]:
    """The files beside a trunk in which its head may lie, the likeliest first."""
    extra = config.get("mlx_lm_extra_tensors")
    named = extra.get("mtp_file") if isinstance(extra, dict) else None
    return [named, *SIDECARS] if isinstance(named, str) else list(SIDECARS)


def trunk_files(folder: Path) -> list[Path]:
    """The shards that mlx-lm will read, all of which must be there."""
    found = {file.name for file in folder.glob("model*.safetensors")}
    expected = set(read_index(folder).values())
    for name in found:
        if numbered := re.fullmatch(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)", name):
            count = int(numbered[4])
            # A few publishers count from 0, and some of those include the last number too.
            first = 0 if f"{numbered[1]}00000{numbered[3]}" in found else 1
            expected |= {f"{numbered[1]}{i:05}{numbered[3]}" for i in range(first, first + count)}
    sidecars = set(sidecar_names(read_config(folder)))
    require_files(folder, expected - sidecars)
    if not found - sidecars:
        raise ModelError(
            f"{folder} has no model*.safetensors. Other weight formats cannot be read: "
            "download the safetensors version."
        )
    return [folder / name for name in sorted(found - sidecars)]


def require_files(folder: Path, names: Iterable[str]) -> None:
    if missing := sorted(name for name in names if not (folder / name).exists()):
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ModelError(f"{folder} is missing the shard {missing[0]}{more}. {_AGAIN}")


def read_headers(files: Iterable[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            tensors |= _read_header(file)
        except OSError as error:
            raise ModelError(f"Cannot read {file}: {error.strerror}. {_AGAIN}") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"{file} is not a valid safetensors file. {_AGAIN}") from error
    return tensors


def _read_header(file: Path) -> dict[str, Tensor]:
    size = file.stat().st_size
    with file.open("rb") as stream:
        prefix = stream.read(8)
        if prefix == b"version ":
            raise ModelError(f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        data_start = 8 + int.from_bytes(prefix, "little")
        if data_start > _MAX_HEADER_BYTES:
            raise ValueError("oversized header")
        _require_size(file, size, data_start)
        header = json.loads(stream.read(data_start - 8))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        shape = tuple(entry["shape"])
        tensors[name] = Tensor(file, entry["dtype"], shape, data_start + begin, end - begin)
    _require_size(file, size, max((t.start + t.nbytes for t in tensors.values()), default=0))
    return tensors


def _require_size(file: Path, size: int, needed: int) -> None:
    if size < needed:
        raise ModelError(
            f"{file} is truncated: it has {size:,} bytes and needs at least {needed:,}. {_AGAIN}"
        )


def fingerprint(tensors: Tensors) -> str:
    """Identifies weights wherever they lie and however they are sharded, from a sample of each.

    Trained heads record this value, so a change to it is a new version of their format.
    """
    digest = hashlib.sha256()
    names = sorted(tensors)
    for name in names[:: len(names) // 1024 + 1]:
        tensor = tensors[name]
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        with tensor.file.open("rb") as stream:
            stream.seek(tensor.start + max(0, tensor.nbytes // 2 - 1024))
            digest.update(stream.read(min(tensor.nbytes, 2048)))
    return digest.hexdigest()[:16]
