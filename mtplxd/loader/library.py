"""The models on this machine: what has been downloaded, and adding to it or removing from it."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants, errors

from mtplxd.checkpoints import hub
from mtplxd.checkpoints.config import read_config
from mtplxd.checkpoints.pooling import ENCODERS, read_pooling
from mtplxd.drafters import discovery
from mtplxd.errors import ModelError, MtplxError, UsageError
from mtplxd.models.backend import current_backend, default_model
from mtplxd.models.reading.config import model_classes
from mtplxd.paths import files_made_from
from mtplxd.settings import Settings

# Caches and other programs need the rest of the memory.
_WEIGHTS_SHARE = 0.65
_HUB_NAMES = ("blobs", "refs", "snapshots", "trees", ".no_exist", ".DS_Store")


@dataclass(frozen=True)
class Downloaded:
    """A model in the Hugging Face cache."""

    id: str
    bytes: int  # on disk, with the files that were made from it
    head: str | None
    head_downloaded: bool


@dataclass(frozen=True)
class Removal:
    """The downloads to delete, with the files that were made from them."""

    plan: hf.DeleteCacheStrategy
    folders: list[Path]
    kept: list[Path]  # the user's own files among them

    @property
    def nbytes(self) -> int:
        return self.plan.expected_freed_size + sum(map(_bytes_made_from, self.folders))

    def covers(self, name: str | None) -> bool:
        """Whether the model or head of this name would be deleted."""
        try:
            found = name and hub.locate_description(name, download=False).resolve()
        except ModelError:
            return False
        return found in [folder.resolve() for folder in self.folders]

    def execute(self) -> None:
        made = [file for folder in self.folders for file in files_made_from(folder)]
        with suppress(OSError):
            self.plan.execute()
            for file in made:
                file.unlink(missing_ok=True)
        doomed = (*self.plan.repos, *self.plan.snapshots, *self.plan.files, *made)
        if left := [path for path in doomed if path.exists()]:
            raise MtplxError(f"Could not delete all of {left[0]}. Check its permissions.")


@dataclass(frozen=True)
class Suggestion:
    """A model that `mtplxd models` recommends."""

    id: str
    bytes: int  # roughly, to download
    about: str


_ON_A_CPU = (
    Suggestion(hub.CPU_MODEL, 270 * 10**6, "the fastest, with a head in this package"),
    Suggestion("HuggingFaceTB/SmolLM2-360M-Instruct", 730 * 10**6, "drafted for by the 135M"),
    Suggestion("HuggingFaceTB/SmolLM2-1.7B-Instruct", 3400 * 10**6, "drafted for by the 135M"),
    Suggestion(
        "HuggingFaceTB/SmolLM3-3B", 6200 * 10**6, "thinks and calls tools, drafted for by the 135M"
    ),
    Suggestion(hub.GPU_MODEL, 3 * 10**9, "thinks and calls tools, with an MTP head"),
)
_ON_A_GPU = (
    _ON_A_CPU[-1],
    Suggestion("mlx-community/Qwen3.5-9B-MLX-4bit", 6 * 10**9, "stronger, with an MTP head"),
    Suggestion("mlx-community/Qwen3.8-27B-4bit", 16 * 10**9, "for coding agents, with an MTP head"),
)


def downloaded(settings: Settings, in_use: Collection[str] = ()) -> list[Downloaded]:
    """The models that can run. The cache also holds heads, and whatever other programs keep.

    A revision has several names, and goes by those that are `in_use`.
    """
    found = []
    for repository in _repositories(_scan()):
        for revision in repository.revisions:
            pin = min(revision.refs, default=revision.commit_hash)
            name = repository.repo_id + ("" if "main" in revision.refs else f"@{pin}")
            pinned = [f"{repository.repo_id}@{at}" for at in (*revision.refs, revision.commit_hash)]
            nbytes = revision.size_on_disk + _bytes_made_from(revision.snapshot_path)
            for each in {name, *pinned}.intersection(in_use) or [name]:
                with suppress(ModelError):
                    found.append(_describe(settings_of(each, settings), nbytes))
    return sorted(found, key=lambda each: each.id.lower())


def suggestions() -> list[Suggestion]:
    backend = current_backend()
    room = backend.capacity() * _WEIGHTS_SHARE
    return [each for each in (_ON_A_GPU if backend.on_gpu else _ON_A_CPU) if each.bytes <= room]


def settings_of(name: str, settings: Settings) -> Settings:
    """The configured `head` goes only with the configured model."""
    own = _name(settings) == name
    return settings.model_copy(update={"model": name}) if own else settings.for_another_model(name)


def pull(settings: Settings) -> tuple[str | None, ModelError | None]:
    """Download what loading would. Returns the head's name, or why the model goes without."""
    name = _name(settings)
    if not hub.local_folder(name):  # Refuse what cannot run before its weights are fetched.
        _require_runnable(name, hub.locate_description(name))
    if read_pooling(name, folder := hub.locate(name, with_code=settings.trust_remote_code)):
        return None, None
    target = discovery.read_checkpoint(name, folder)
    try:
        head = None if settings.head == "none" else discovery.find_drafter(target, settings.head)
    except ModelError as error:
        if settings.head:
            raise
        return None, error
    return head.name if head else None, None


def removal(name: str) -> Removal:
    """What removing a repository, or one revision of it, would delete."""
    if hub.local_folder(name):
        raise UsageError(f"{name} is a folder of yours, not a download. Delete it yourself.")
    wanted, pin = hub.split_revision(name)
    cache = _scan()
    for repository in _repositories(cache):
        root = repository.repo_path
        revisions = [r for r in repository.revisions if pin in (None, r.commit_hash, *r.refs)]
        files = [file for revision in revisions for file in revision.files]
        # A download is a link into `blobs`. Anything else is the user's, as is what it links to.
        ours = [file for file in files if file.blob_path.parent == root / "blobs"]
        if not (cache and ours and repository.repo_id == wanted):
            continue
        cache = replace(cache, repos=frozenset({repository}))  # A fork has the same commits.
        kept = [file.file_path for file in files if file not in ours]
        kept += [path for path in root.iterdir() if path.name not in _HUB_NAMES]
        plan = cache.delete_revisions(*(revision.commit_hash for revision in revisions))
        if kept:
            refs = {root / "refs" / ref for revision in revisions for ref in revision.refs}
            plan = replace(cache.delete_files(*ours), refs=frozenset(refs))
        return Removal(plan, [revision.snapshot_path for revision in revisions], sorted(kept))
    raise ModelError(
        f"{name} has not been downloaded. `mtplxd models` lists what has, by its whole id."
    )


def _name(settings: Settings) -> str:
    return settings.model or default_model()


def _bytes_made_from(folder: Path) -> int:
    total = 0
    for file in files_made_from(folder):
        with suppress(FileNotFoundError):  # A daemon has just evicted it.
            total += file.stat().st_size
    return total


def _describe(settings: Settings, nbytes: int) -> Downloaded:
    name = _name(settings)
    _require_runnable(name, folder := hub.locate(name, download=False))
    if read_pooling(name, folder):
        return Downloaded(name, nbytes, None, head_downloaded=False)
    target = discovery.read_checkpoint(name, folder)
    head = None
    try:
        if settings.head != "none":
            head = discovery.find_drafter(target, settings.head, download=False)
    except hub.NotDownloadedError as error:
        return Downloaded(name, nbytes, error.name, head_downloaded=False)
    except ModelError:
        pass  # It decodes plainly, and `inspect` says why.
    return Downloaded(name, nbytes, head.name if head else None, head_downloaded=bool(head))


def _require_runnable(name: str, folder: Path) -> None:
    config = read_config(folder)
    discovery.require_model(name, config)
    is_encoder = read_pooling(name, folder) and config["model_type"] in ENCODERS
    if config.get("model_file") is None and not is_encoder:
        model_classes(name, config)


def _scan() -> hf.HFCacheInfo | None:
    try:
        return hf.scan_cache_dir(constants.HF_HUB_CACHE)
    except errors.CacheNotFound:
        return None


def _repositories(cache: hf.HFCacheInfo | None) -> Iterator[hf.CachedRepoInfo]:
    return (each for each in (cache.repos if cache else ()) if each.repo_type == "model")
