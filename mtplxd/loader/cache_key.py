"""What identifies a model's files and its caches' bits, so that nothing out of date is used."""

import hashlib
import os
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx

from mtplxd.checkpoints import hub
from mtplxd.checkpoints.checkpoint import Checkpoint, file_stamps, fingerprint
from mtplxd.drafters.family import DrafterCheckpoint
from mtplxd.errors import ModelError
from mtplxd.models.protocols import LanguageModel
from mtplxd.settings import Settings

_READ = (".json", ".jinja", ".safetensors", ".model", ".tiktoken", ".py")
_PACKAGE = Path(__file__).parents[1]


def checkpoint_identity(stored: Checkpoint | DrafterCheckpoint) -> str:
    """What identifies a checkpoint's files. Take it first, so a later edit cannot pass for them."""
    files = {tensor.file for tensor in stored.tensors.values()}
    files |= {code for folder in {file.parent for file in files} for code in folder.glob("*.py")}
    # The fingerprint samples the weights, so a change to a few rows shows only in the stamps.
    return repr((fingerprint(stored.tensors), stored.config, file_stamps(files)))


def watch_files(settings: Settings, model: str) -> Callable[[], bool]:
    """A check of whether a load would now read other files, or changed ones."""

    def stamps() -> object:
        names = [model] if settings.head in (None, "none") else [model, settings.head]
        try:
            folders = [hub.locate_description(name, download=False) for name in names]
            files = [file for each in folders for file in each.iterdir() if file.suffix in _READ]
            return file_stamps([*files, *filter(None, [settings.chat_template])])
        except (ModelError, OSError):
            return None

    before = stamps()
    return lambda: stamps() != before


def cache_key(checkpoints: list[str], target: LanguageModel, settings: Settings) -> str:
    """`checkpoints` are the identities of the target, and of the drafter if it has one."""
    device = mx.device_info().get("device_name"), os.environ.get("MLX_ENABLE_TF32")
    parts = checkpoints, target.cache_format, settings.quantize, settings.kv_bits, device
    return hashlib.sha256(repr((*parts, code_digest())).encode()).hexdigest()


@cache
def code_digest() -> str:
    """A digest of the code that runs a model, which can change under one version number."""
    digest = hashlib.sha256(f"{version('mlx')} {version('mlx-lm')}".encode())
    for pattern in (
        "checkpoints/*.py",
        "models/**/*.py",
        "drafters/**/*.py",
        "vision/*.py",
        "loader/*.py",
        "cpu/*.py",
        "cpu/*.so",
    ):
        for file in sorted(_PACKAGE.glob(pattern)):
            digest.update(file.read_bytes())
    return digest.hexdigest()
