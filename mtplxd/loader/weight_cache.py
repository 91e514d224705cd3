"""Keeps quantized weights on disk in the form in which they run, so only the first start pays.

An entry is one file, named `TAG-KEY-CHECKSUM`. The key covers the format, the source files and the
way of quantizing, so an entry is never out of date. Any may be deleted at any time.
"""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import structlog
import xxhash

from mtplxd import cpu
from mtplxd.checkpoints.checkpoint import Checkpoint
from mtplxd.errors import MtplxError
from mtplxd.host.hardware import huge_file_bytes
from mtplxd.loader.cache_key import checkpoint_identity, code_digest
from mtplxd.models import weights
from mtplxd.paths import state_dir, tag_of, temporary_beside, write_atomically

FORMAT_VERSION = 2  # Raise it with any change to how weights are quantized or tiled.
MOST_BYTES = 32 * 10**9
LEAST_BYTES = 50 * 10**6  # Less is quantized about as fast as it is read.
_FREE_AFTER_WRITING = 2 * 10**9
_ABANDONED_SECONDS = 3600
_PIECE_BYTES = 2**22
_NEARLY_ALL = 0.95

log = structlog.get_logger()


class Entry:
    """The file of one model's quantized matrices. A fault here costs time, and nothing else."""

    _suffix = ".safetensors"

    def __init__(self, stored: Checkpoint, model: nn.Module, method: str) -> None:
        self._folder = state_dir() / "weights"
        self._model = model
        arrays = self._arrays()
        self._nbytes = sum(array.nbytes for array in arrays.values())
        shapes = [(name, array.shape, str(array.dtype)) for name, array in arrays.items()]
        identity = FORMAT_VERSION, version("mlx-lm"), method, checkpoint_identity(stored), shapes
        self._key = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
        self._key = f"{tag_of(stored.folder)}-{self._key}"

    def restore(self) -> bool:
        """Give the model the stored matrices, if they are whole."""
        for path in self._folder.glob(f"{self._key}-*{self._suffix}"):
            try:
                self._read(path)
            except (OSError, RuntimeError, ValueError) as error:
                log.warning("rebuilding damaged quantized weights", reason=f"{path}: {error}")
                with suppress(OSError):
                    path.unlink()
            else:
                with suppress(OSError):
                    path.touch()
                return True
        return False

    def save(self) -> None:
        """Compute the model's matrices, and store them."""
        if not LEAST_BYTES <= self._nbytes <= MOST_BYTES:
            return
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._evict()
            if shutil.disk_usage(self._folder).free < self._nbytes + _FREE_AFTER_WRITING:
                raise OSError("the disk is nearly full")
            with temporary_beside(self._folder / f"{self._key}{self._suffix}") as temporary:
                self._write(temporary)
                name = f"{self._key}-{_file_checksum(temporary)}{self._suffix}"
                temporary.replace(self._folder / name)
        except (OSError, RuntimeError, ValueError) as error:
            log.warning("the next start will quantize again", reason=f"{self._folder}: {error}")

    def _arrays(self) -> dict[str, mx.array]:
        return {
            f"{path}.{name}": array
            for path, each in self._model.named_modules()
            if "scales" in each
            for name, array in each.items()
            if isinstance(array, mx.array)
        }

    def _read(self, path: Path) -> None:
        _require_checksum(path, _file_checksum(path))
        stored: Any = mx.load(str(path))
        self._model.load_weights(list(stored.items()), strict=False)

    def _write(self, path: Path) -> None:
        weights.materialize(self._model)
        mx.save_safetensors(str(path), self._arrays())

    def _evict(self) -> None:
        """Delete the least recently used entries, and what a writer that was killed has left."""
        found = [(path.stat(), path) for path in self._folder.glob("*-*")]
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


class MappedEntry(Entry):
    """An entry for the native kernels: each matrix's tiles in turn, which run as they are."""

    _suffix = ".tiles"

    def save(self) -> None:
        super().save()
        self.restore()  # The system's cache of the file takes the place of this process's copy.

    @cached_property
    def _layers(self) -> list[nn.Module]:
        return list(filter(cpu.can_tile, self._model.modules()))

    def _read(self, path: Path) -> None:
        file, start = MappedFile(path), 0
        file.fill()
        for layer in self._layers:
            start += cpu.tile(layer, file.mapping, start).nbytes
        self._model.mapped_file = file
        self._model.verdict = Verdict(self._folder / f"{self._key}-verdict")

    def _write(self, path: Path) -> None:
        pending = bytearray()
        with path.open("wb") as file:
            for layer in self._layers:
                # The system caches a write in huge pages only where it covers whole ones.
                pending += cpu.tile(layer).view()
                del pending[: file.write(memoryview(pending)[: len(pending) & -_PIECE_BYTES])]
            file.write(pending)


class MappedFile:
    """A mapped entry as a `WeightsFile`."""

    def __init__(self, path: Path) -> None:
        self._path, self.nbytes = path, path.stat().st_size
        self.mapping = cpu.native().Mapping(self.nbytes)

    def release(self) -> None:
        self.mapping.release()

    def fill(self) -> None:
        with self._path.open("rb") as file:
            # Without huge pages, decoding can be a third slower.
            if 0 < (share := self._map(file.fileno())) < _NEARLY_ALL:
                # The system cached parts in small pages, and keeps those until it reads them anew.
                self.release()
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                share = self._map(file.fileno())
            if share < _NEARLY_ALL:
                self.mapping.fill(file.fileno(), True)
        view = self.mapping.view()
        _require_checksum(self._path, _checksum(len(view), lambda at: view[at : at + _PIECE_BYTES]))

    def _map(self, descriptor: int) -> float:
        """Returns the share of the file that got huge pages."""
        before = huge_file_bytes()
        self.mapping.fill(descriptor, False)
        return (huge_file_bytes() - before) / self.nbytes


class Verdict:
    """The file that names the path to which a trial admitted an entry's model.

    A trial reads all weights four times, and the native kernels give it the same result each time.
    """

    def __init__(self, file: Path) -> None:
        self._file = file

    def read(self, kv_bits: int | None) -> str | None:
        with suppress(OSError, ValueError):
            conditions, _, path = self._file.read_text().rpartition(" ")
            return path if conditions == self._conditions(kv_bits) else None
        return None

    def write(self, kv_bits: int | None, path: str) -> None:
        with suppress(MtplxError):
            write_atomically(self._file, f"{self._conditions(kv_bits)} {path}")

    def _conditions(self, kv_bits: int | None) -> str:
        return f"{code_digest()} {cpu.variant()} kv{kv_bits}"


def mapped_files(modules: Iterable[nn.Module], weight_bytes: int) -> list[MappedFile]:
    """These models' files, or none if releasing them would leave much of their weights."""
    files = [each.mapped_file for each in modules if hasattr(each, "mapped_file")]
    return files if sum(each.nbytes for each in files) >= _NEARLY_ALL * weight_bytes else []


def _require_checksum(path: Path, checksum: str) -> None:
    if not path.stem.endswith(checksum):
        raise ValueError("its checksum is wrong")


def _file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return _checksum(path.stat().st_size, partial(os.pread, file.fileno(), _PIECE_BYTES))


def _checksum(size: int, read_piece: Callable[[int], Any]) -> str:
    """Of the checksums of a file's pieces, which threads can share."""
    with ThreadPoolExecutor(4) as pool:
        starts = range(0, size, _PIECE_BYTES)
        pieces = pool.map(lambda start: xxhash.xxh3_64_digest(read_piece(start)), starts)
        return xxhash.xxh3_64_hexdigest(b"".join(pieces))
