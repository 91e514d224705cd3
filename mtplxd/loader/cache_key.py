"""A key for all that decides the bits of a model's caches, so that stored ones are not misread."""

import hashlib
import os
from functools import cache
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx

from mtplxd.checkpoints.checkpoint import Checkpoint, fingerprint
from mtplxd.drafters.family import DrafterCheckpoint
from mtplxd.models.protocols import LanguageModel
from mtplxd.settings import Settings

_PACKAGE = Path(__file__).parents[1]


def checkpoint_identity(stored: Checkpoint | DrafterCheckpoint) -> str:
    """What identifies a checkpoint's files. Take it first, so a later edit cannot pass for them."""
    files = {tensor.file for tensor in stored.tensors.values()}
    files |= {code for folder in {file.parent for file in files} for code in folder.glob("*.py")}
    # The fingerprint samples the weights, so an edit in place shows only in the files' times.
    stats = map(Path.stat, sorted(files))
    stamps = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    return repr((fingerprint(stored.tensors), stored.config, stamps))


def cache_key(checkpoints: list[str], target: LanguageModel, settings: Settings) -> str:
    """`checkpoints` are the identities of the target, and of the drafter if it has one."""
    device = mx.device_info().get("device_name"), os.environ.get("MLX_ENABLE_TF32")
    parts = checkpoints, target.cache_format, settings.quantize, settings.kv_bits, device, _code()
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@cache
def _code() -> str:
    """A digest of the code that computes caches, which can change under one version number."""
    digest = hashlib.sha256(f"{version('mlx')} {version('mlx-lm')}".encode())
    for pattern in (
        "checkpoints/*.py",
        "models/**/*.py",
        "drafters/**/*.py",
        "loader/*.py",
        "cpu/*.py",
        "cpu/*.so",
    ):
        for file in sorted(_PACKAGE.glob(pattern)):
            digest.update(file.read_bytes())
    return digest.hexdigest()
