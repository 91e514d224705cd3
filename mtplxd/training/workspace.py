"""The files of an unfinished run, kept inside its output folder."""

import io
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import mlx.core as mx
import numpy as np
from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, NonNegativeInt

from mtplxd.checkpoints.checkpoint import read_headers
from mtplxd.errors import ModelError, UsageError
from mtplxd.paths import write_atomically
from mtplxd.training.corpus import Corpus

_FORMAT_VERSION = 1
_NAME = "unfinished"
_DAMAGE = (OSError, RuntimeError, ValueError, LookupError, TypeError, MemoryError, ModelError)
_Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class TextMetadata(BaseModel):
    """What is stored beside a batch of text."""

    seconds: _Seconds  # spent by the end of the batch
    shape: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt]
    tokens: NonNegativeInt = 0  # written, in dropped rows too; 0 for a whole batch


class _CheckpointMetadata(BaseModel):
    """How far training had come at a checkpoint."""

    step: NonNegativeInt
    seconds: _Seconds


class Workspace:
    """The folder in which a run keeps its text and its checkpoint, so that it can resume."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self._folder = out / _NAME
        self._run = self._folder / "run.json"
        self._checkpoint = self._folder / "checkpoint.safetensors"

    def check(self) -> None:
        """Refuse an output folder that holds anything but an unfinished run."""
        try:
            if not self._out.exists() or self._run.is_file():
                return
            # A run that died before its first file leaves only folders and hidden files.
            found = (path for path in self._out.rglob("*") if not path.name.startswith("."))
            if self._out.is_dir() and all(path == self._folder for path in found):
                return
        except OSError as error:
            raise UsageError(f"Cannot use {self._out}: {error.strerror}.") from error
        raise UsageError(
            f"{self._out} already holds a finished head or other files. "
            "Choose a new or empty folder for --out."
        )

    @contextmanager
    def claim(self, identity: Mapping[str, Any]) -> Iterator[None]:
        """Start a run or take up the same one again. Its files go once the block succeeds."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            held = FileLock(self._folder / ".lock").acquire(blocking=False)
        except Timeout:
            message = f"Another train-head is using {self._out}. Wait, or choose another folder."
            raise UsageError(message) from None
        except OSError as error:
            raise UsageError(f"Cannot use {self._out}: {error.strerror}.") from error
        with held:
            run = {"format_version": _FORMAT_VERSION, **identity}
            if any(self._folder.glob("*.safetensors")):
                self._compare(run)
            else:
                write_atomically(self._run, json.dumps(run))
            yield
            shutil.rmtree(self._folder)

    def _compare(self, run: Mapping[str, Any]) -> None:
        with self._reading(self._run):
            earlier = dict(json.loads(self._run.read_text()))
        for name, value in run.items():
            if earlier.get(name) != value:
                raise UsageError(
                    f"{self._out} holds an unfinished run whose {name} was {earlier.get(name)}, "
                    f"not {value}. Repeat that run's command, or delete {self._folder}."
                )

    def add_text(self, index: int, rows: Corpus, seconds: float, tokens: int) -> None:
        arrays = {name: mx.array(array) for name, array in vars(rows).items() if array.size}
        metadata = {"seconds": seconds, "shape": rows.states.shape, "tokens": tokens}
        self._save(self._text(index), arrays, metadata)

    def texts(self, vocab_size: int) -> Iterator[tuple[Corpus, TextMetadata]]:
        """The batches written so far."""
        for index in range(len(list(self._folder.glob("text-*.safetensors")))):
            with self._reading(self._text(index)):
                arrays, written = self._load(self._text(index))
                metadata = TextMetadata.model_validate_json(written)
                rows, length, _ = metadata.shape
                fields: dict[str, Any] = {
                    "tokens": np.zeros((rows, length), np.int32),
                    "counted": np.zeros((rows, length), np.bool_),
                    "held_out": np.zeros(rows, np.bool_),
                    "states": np.zeros(metadata.shape, np.float16),
                }
                for name, blank in fields.items():
                    if blank.size:  # safetensors cannot hold empty arrays.
                        np.copyto(blank, np.array(arrays[name]).reshape(blank.shape), "no")
                corpus = Corpus(**fields)
                if ((corpus.tokens < 0) | (corpus.tokens >= vocab_size)).any():
                    raise ValueError("not this model's tokens")
            yield corpus, metadata

    def save_checkpoint(self, state: dict[str, mx.array], step: int, seconds: float) -> None:
        self._save(self._checkpoint, state, {"step": step, "seconds": seconds})

    def has_checkpoint(self) -> bool:
        return self._checkpoint.exists()

    def resume(
        self, restore: Callable[[dict[str, mx.array]], None], like: dict[str, mx.array]
    ) -> tuple[int, float]:
        """Restore a state that has the arrays of `like`. Returns the steps and seconds so far."""
        with self._reading(self._checkpoint):
            state, written = self._load(self._checkpoint)
            metadata = _CheckpointMetadata.model_validate_json(written)
            if any(state[name].shape != array.shape for name, array in like.items()):
                raise ValueError("another head's weights")
            restore(state)
        return metadata.step, metadata.seconds

    def _text(self, index: int) -> Path:
        return self._folder / f"text-{index:05}.safetensors"

    @staticmethod
    def _save(path: Path, arrays: dict[str, mx.array], metadata: Mapping[str, Any]) -> None:
        content = io.BytesIO()
        mx.save_safetensors(content, arrays, {"notes": json.dumps(metadata)})
        write_atomically(path, content.getvalue())

    @staticmethod
    def _load(path: Path) -> tuple[dict[str, mx.array], str]:
        read_headers([path])  # MLX trusts the sizes that a header states.
        with path.open("rb") as file:
            loaded: Any = mx.load(file, format="safetensors", return_metadata=True)
            mx.eval(loaded[0])
        return loaded[0], loaded[1]["notes"]

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise UsageError(f"{path} is damaged. Delete {self._folder} to start again.") from error
