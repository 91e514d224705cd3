"""Keeps the weights that were quantized at load on disk, so that only the first start pays.

An entry is one safetensors file, named `TAG-KEY-CHECKSUM`. The key covers the format, the source
files and the way of quantizing, so an entry is never out of date. Any may be deleted at any time.
"""

import hashlib
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import structlog
import xxhash
from mlx.utils import tree_flatten

from mtplxd.checkpoints.checkpoint import Checkpoint
from mtplxd.loader.cache_key import checkpoint_identity
from mtplxd.paths import state_dir, tag_of, temporary_beside

FORMAT_VERSION = 1  # Raise it with any change to how weights are quantized.
MOST_BYTES = 32 * 10**9
LEAST_BYTES = 50 * 10**6  # Less is quantized about as fast as it is read.
_FREE_AFTER_WRITING = 2 * 10**9
_ABANDONED_SECONDS = 3600
_PIECE_BYTES = 2**22

log = structlog.get_logger()


class Entry:
    """The file of one model's quantized matrices. A fault here costs time, and nothing else."""

    def __init__(self, stored: Checkpoint, model: nn.Module, method: str) -> None:
        self._folder = state_dir() / "weights"
        self._model = model
        self._arrays = {
            f"{path}.{name}": array
            for path, each in model.named_modules()
            if "scales" in each
            for name, array in tree_flatten(each.parameters())
        }
        self._nbytes = sum(array.nbytes for array in self._arrays.values())
        shapes = [(name, array.shape, str(array.dtype)) for name, array in self._arrays.items()]
        identity = FORMAT_VERSION, method, checkpoint_identity(stored), shapes
        self._key = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
        self._key = f"{tag_of(stored.folder)}-{self._key}"

    def restore(self) -> bool:
        """Give the model the stored matrices, to be read as they are used, if they are whole."""
        for path in self._folder.glob(f"{self._key}-*.safetensors"):
            try:
                if path.stem.endswith(_checksum(path)):
                    stored: Any = mx.load(str(path))
                    self._model.load_weights(list(stored.items()), strict=False)
                    path.touch()
                    return True
                reason = "its checksum is wrong"
            except (OSError, RuntimeError, ValueError) as error:
                reason = str(error)
            log.warning("rebuilding damaged quantized weights", reason=f"{path}: {reason}")
            with suppress(OSError):
                path.unlink()
        return False

    def save(self) -> None:
        if not LEAST_BYTES <= self._nbytes <= MOST_BYTES:
            return
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._evict()
            if shutil.disk_usage(self._folder).free < self._nbytes + _FREE_AFTER_WRITING:
                raise OSError("the disk is nearly full")
            with temporary_beside(self._folder / f"{self._key}.safetensors") as temporary:
                mx.save_safetensors(str(temporary), self._arrays)
                temporary.replace(self._folder / f"{self._key}-{_checksum(temporary)}.safetensors")
        except (OSError, RuntimeError, ValueError) as error:
            log.warning("the next start will quantize again", reason=f"{self._folder}: {error}")

    def _evict(self) -> None:
        """Delete the least recently used entries, and what a writer that was killed has left."""
        found = [(path.stat(), path) for path in self._folder.glob("*.safetensors")]
        total = self._nbytes
        for stat, path in sorted(found, key=lambda each: -each[0].st_mtime):
            if path.name.startswith("."):
                doomed = time.time() - stat.st_mtime > _ABANDONED_SECONDS
            elif path.name.count("-") == 1:  # An earlier release's, which nothing reads.
                doomed = True
            else:
                total += stat.st_size
                doomed = total > MOST_BYTES
            if doomed:
                path.unlink(missing_ok=True)


def _checksum(path: Path) -> str:
    """Of the checksums of its pieces, which threads can share."""
    with path.open("rb") as file, ThreadPoolExecutor(4) as pool:

        def of_piece(start: int) -> bytes:
            return xxhash.xxh3_64_digest(os.pread(file.fileno(), _PIECE_BYTES, start))

        pieces = pool.map(of_piece, range(0, path.stat().st_size, _PIECE_BYTES))
        return xxhash.xxh3_64_hexdigest(b"".join(pieces))
