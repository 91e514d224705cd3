"""Turns the name of a model into a folder, downloading from Hugging Face only when it must."""

import errno
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from glob import escape
from pathlib import Path
from typing import Any

import huggingface_hub as hf
import structlog
from huggingface_hub import constants, errors

from mtplxd.checkpoints import pooling
from mtplxd.checkpoints.checkpoint import SIDECARS, read_index, shard_files, sidecar_names
from mtplxd.checkpoints.config import read_config, refuse_other_formats
from mtplxd.errors import ModelError
from mtplxd.settings.values import HUB_ID

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU_MODEL = "mlx-community/Qwen3.5-4B-MLX-4bit"

_DESCRIPTIONS = (
    "config.json",
    "model.safetensors.index.json",
    "mtplx_runtime.json",
    *pooling.FILES,
)
_TOKENIZER = ("*.json", "*.jinja", "*.txt", "*.tiktoken", "tokenizer.model", "tiktoken.model")
_WEIGHTS = "model*.safetensors"
_HUB_PAGE = re.compile(r"(?:https?://)?(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)")
_OLLAMA_TAG = re.compile(r"\w[\w./-]*:[\w.-]+")
_OFFLINE = ContextVar("offline", default=False)

log = structlog.get_logger()


class NotDownloadedError(ModelError):
    """Raised in place of a download that the caller has ruled out."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} has not been downloaded. Run `mtplxd models pull {name}`.")
        self.name = name


@contextmanager
def offline() -> Iterator[None]:
    """Rule out every download on this thread."""
    token = _OFFLINE.set(True)
    try:
        yield
    finally:
        _OFFLINE.reset(token)


def split_revision(name: str) -> tuple[str, str | None]:
    """A hub id's repository, and the branch, tag or commit that it is pinned to."""
    repository, _, revision = name.partition("@")
    return repository, revision or None


def cached_repositories() -> list[str]:
    """The ids of the repositories of which the cache has anything. It reads no file."""
    folders = Path(constants.HF_HUB_CACHE).glob("models--*")
    return [each.name.removeprefix("models--").replace("--", "/") for each in folders]


def local_folder(name: str) -> Path | None:
    """The folder that `name` stands for, or None if it is a Hugging Face id."""
    try:
        path = Path(name).expanduser()
        if name and path.is_dir():
            folder = path.resolve()
            str(folder).encode()
            return folder
        is_file = path.is_file()
    except UnicodeEncodeError as error:
        raise ModelError(f"MLX opens only paths in UTF-8. Rename {error.object!r}.") from None
    except (OSError, RuntimeError, ValueError) as error:
        raise ModelError(f"Cannot open {name!r}: {error}.") from error
    if is_file:
        refuse_other_formats(path)
        raise ModelError(
            f"{name} is a file. Name the folder that holds config.json and the .safetensors files."
        )
    if not HUB_ID.fullmatch(name):
        raise ModelError(f"There is no folder {name!r}. {_naming_advice(name)}")
    return None


def _naming_advice(name: str) -> str:
    if page := _HUB_PAGE.match(name):
        return f"Give the id without the address: {page[1]}."
    advice = f"Name a folder, or a Hugging Face id such as {CPU_MODEL}."
    return f"Ollama's names do not work here. {advice}" if _OLLAMA_TAG.fullmatch(name) else advice


def locate(name: str, *, with_code: bool = False, download: bool = True) -> Path:
    """The folder of a whole model. Once it is downloaded, the network is left alone."""
    if folder := local_folder(name):
        return folder
    texts = [*_TOKENIZER, *(["*.py"] if with_code else [])]
    try:
        folder = _fetch(name, [*texts, _WEIGHTS, *SIDECARS], download, _has_weights)
        named = [file for file in sidecar_names(read_config(folder)) if file not in SIDECARS]
        return _fetch(name, [escape(file) for file in named], download) if named else folder
    except ModelError as error:
        # mlx-lm downloads a pack without its head's file, and the target can run without it.
        if not download or (folder := _cached_target(name, texts)) is None:
            raise
        log.warning("the head's file is not in the cache", reason=str(error))
        return folder


def locate_drafter(
    name: str, in_head: Callable[[dict[str, Any], str], bool], *, download: bool = True
) -> Path:
    """The folder of a head. Only shards with a tensor that `in_head` accepts are downloaded."""
    if folder := local_folder(name):
        return folder
    folder = locate_description(name, download=download)
    config = read_config(folder)
    sidecars = [escape(file) for file in sidecar_names(config)]
    if index := read_index(folder):
        shards = {file for tensor, file in index.items() if in_head(config, tensor)}
        patterns = [*map(escape, shards), *sidecars]
        return _fetch(
            name, patterns, download, lambda at: all((at / file).exists() for file in shards)
        )
    return _fetch(name, [_WEIGHTS, *sidecars], download, _has_weights)


def locate_description(name: str, *, download: bool = True) -> Path:
    """The folder of a checkpoint's config and index. No weights are downloaded."""
    if folder := local_folder(name):
        return folder

    def is_whole(folder: Path) -> bool:
        return (folder / "config.json").exists() and not (download and pooling.lacks_files(folder))

    return _fetch(name, _DESCRIPTIONS, download, is_whole)


def remote_weights(name: str) -> dict[str, int]:
    """The sizes of a repository's safetensors files."""
    repository, revision = split_revision(name)
    with _explained(name):
        files = hf.HfApi().list_repo_tree(repository, recursive=True, revision=revision)
        return {f.path: getattr(f, "size", 0) for f in files if f.path.endswith(".safetensors")}


def remote_tensors(name: str, file: str) -> list[str]:
    """The names in a file's header, which is all of it that is fetched."""
    repository, revision = split_revision(name)
    with _explained(name):
        header = hf.HfApi().parse_safetensors_file_metadata(repository, file, revision=revision)
        return list(header.tensors)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Turn whatever a transfer raises into one line."""
    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        repository, revision = split_revision(name)
        raise ModelError(
            f"{repository} has no branch, tag or commit {revision or 'main'}. "
            "Check what follows the @."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f"{name} is neither a folder nor a model on Hugging Face. "
            "Check the spelling, or run `hf auth login` if it is private."
        ) from error
    except Exception as error:  # The HTTP and Xet clients share no base class.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
            advice = "Make room in the Hugging Face cache, or point HF_HOME at another folder."
        else:
            advice = "Check the name and the network, then try again; finished files are kept."
        cause = error.__cause__ or error
        reason = (str(cause).strip() or type(cause).__name__).splitlines()[0]
        reason = reason.rstrip(".").removesuffix(": None")
        raise ModelError(f"Could not download {name}: {reason}. {advice}") from error


def _has_weights(folder: Path) -> bool:
    shards = set(read_index(folder).values())
    return any(folder.glob(_WEIGHTS)) and all((folder / file).exists() for file in shards)


def _cached_target(name: str, texts: Sequence[str]) -> Path | None:
    try:
        folder = _fetch(name, texts, download=False)
        shard_files(folder)
    except ModelError:
        return None
    return folder


def _fetch(
    name: str,
    patterns: Sequence[str],
    download: bool,
    complete: Callable[[Path], bool] = lambda folder: True,
) -> Path:
    repository, revision = split_revision(name)
    snapshot = partial(
        hf.snapshot_download, repository, revision=revision, allow_patterns=list(patterns)
    )
    with _explained(name):
        try:
            cached = Path(snapshot(local_files_only=True))
        except errors.LocalEntryNotFoundError:
            cached = None
    if cached and complete(cached):
        return cached
    if not download or _OFFLINE.get():
        raise NotDownloadedError(name)
    log.info(f"downloading {name}")
    with _explained(name):
        return Path(snapshot(local_files_only=False))
