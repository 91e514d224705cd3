"""What a checkpoint holds, read from its JSON files and safetensors headers alone."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeGuard

from mtplxd.checkpoints.config import AGAIN, Config, read_config, read_json, refuse_other_formats
from mtplxd.errors import ModelError

SIDECARS = ("mtp.safetensors", "mtp/weights.safetensors", "model-mtp.safetensors")

_QWEN_MTP = re.compile(r"(?:language_model\.|model\.)*mtp\.")
_BYTES_OF = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64", "C64"), 8),
}
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


@dataclass(frozen=True)
class Tensor:
    """Where one tensor lies in a safetensors file."""

    file: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    nbytes: int


Tensors = Mapping[str, Tensor]


def read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor, or nothing if the checkpoint has no index."""
    path = folder / "model.safetensors.index.json"
    files = read_json(path).get("weight_map", {})
    if not isinstance(files, dict) or not all(map(_is_inside, files.values())):
        raise ModelError(f"{path} has no valid weight_map. {AGAIN}")
    # Some conversions carry the original's index, which names none of their files.
    present = {file.name for file in folder.glob("model*.safetensors")} - set(SIDECARS)
    return {} if present and present.isdisjoint(files.values()) else files


def sidecar_names(config: Mapping[str, Any]) -> list[str]:
    """The files beside a target in which its head may lie, the likeliest first."""
    extra = config.get("mlx_lm_extra_tensors")
    named = extra.get("mtp_file") if isinstance(extra, dict) else None
    return [named, *SIDECARS] if _is_inside(named) else list(SIDECARS)


def name_in_head(config: Config, tensor: str) -> str | None:
    """A tensor's name within the MTP head, or None if it belongs to the model itself."""
    if config["model_type"] in ("glm4_moe", "deepseek_v3"):
        prefix = f"model.layers.{config.get('num_hidden_layers')}."
        return tensor.removeprefix(prefix) if tensor.startswith(prefix) else None
    found = config["model_type"].startswith(("qwen3_5", "qwen3_next")) and _QWEN_MTP.match(tensor)
    return tensor[found.end() :] if found else None


def _is_inside(name: object) -> TypeGuard[str]:
    """Whether a checkpoint names a file that can lie in its own folder."""
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name.encode()) < 256:
        return False
    return not name.startswith("/") and ".." not in name.split("/")


def shard_files(folder: Path) -> list[Path]:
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
        refuse_other_formats(folder)
        raise ModelError(
            f"{folder} has no model*.safetensors. Other weight formats cannot be read: "
            "download the safetensors version."
        )
    return [folder / name for name in sorted(found - sidecars)]


def require_files(folder: Path, names: Iterable[str]) -> None:
    if missing := sorted(name for name in names if not (folder / name).exists()):
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ModelError(f"{folder} is missing the shard {missing[0]}{more}. {AGAIN}")


def read_headers(files: Iterable[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            tensors |= _read_header(file)
        except OSError as error:
            raise ModelError(f"Cannot read {file}: {error.strerror}. {AGAIN}") from error
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ModelError(f"{file} is not a valid safetensors file. {AGAIN}") from error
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
    if not all(isinstance(note, str) for note in (header.pop("__metadata__", None) or {}).values()):
        raise ValueError("metadata that is not text")
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        dtype, shape = entry["dtype"], tuple(entry["shape"])
        if not (name + dtype).isprintable() or len(shape) > 32:
            raise ValueError("no tensor")
        if not all(type(n) is int and 0 <= n < 2**63 for n in (begin, end, end - begin, *shape)):
            raise ValueError("a size that is no count")
        # MLX reads as much as the shape says, wherever the offsets end.
        if dtype in _BYTES_OF and math.prod(shape) * _BYTES_OF[dtype] != end - begin:
            raise ValueError("a shape that does not fit its bytes")
        tensors[name] = Tensor(file, dtype, shape, data_start + begin, end - begin)
    _require_size(file, size, max((t.start + t.nbytes for t in tensors.values()), default=0))
    return tensors


def _require_size(file: Path, size: int, needed: int) -> None:
    if size < needed:
        raise ModelError(
            f"{file} is truncated: it has {size:,} bytes and needs at least {needed:,}. {AGAIN}"
        )


def file_stamps(files: Iterable[Path]) -> list[tuple[int, ...]]:
    """Values that differ for another file or after any write, even one that restores the time."""
    stats = map(Path.stat, sorted(files))
    return [(each.st_size, each.st_mtime_ns, each.st_ctime_ns, each.st_ino) for each in stats]


def same_bytes(one: Tensor, other: Tensor) -> bool:
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    with one.file.open("rb") as first, other.file.open("rb") as second:
        first.seek(one.start)
        second.seek(other.start)
        sizes = (min(left, 2**20) for left in range(one.nbytes, 0, -(2**20)))
        return all(first.read(size) == second.read(size) for size in sizes)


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


@dataclass(frozen=True)
class Checkpoint:
    """A whole model as it lies on disk."""

    name: str
    folder: Path
    config: Mapping[str, Any]
    tensors: Tensors  # Of its shards, so with the head's if they lie there.

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.tensors)
