"""The handshake: while they load, ranks compare their models and report their progress."""

import hashlib
import json
import threading
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, TypedDict, TypeVar

import mlx.core as mx

from mtplxd import __version__
from mtplxd.distributed.link import REST_SECONDS, Link
from mtplxd.engine.kv import memory
from mtplxd.errors import ModelError, MtplxError
from mtplxd.loader.loading import find_checkpoint
from mtplxd.models.backend import current_backend
from mtplxd.models.protocols import LanguageModel
from mtplxd.settings import Settings

_SHARED_SETTINGS = ("quantize", "kv_bits", "split")
_LONG_TEXT = 32_768  # tokens
_LEAST_SPARE_BYTES = 2**29  # Weights that fill a machine may still run short texts.

T = TypeVar("T")


class Report(TypedDict, total=False):
    """What one rank tells the others."""

    identity: dict[str, str]  # what must be the same on all ranks
    error: str
    pressure: float  # once it has loaded


class Handshake:
    """One rank's part in the handshake. It has a thread, as a download may take an hour."""

    def __init__(self, link: Link, settings: Settings) -> None:
        self._link, self._settings = link, settings
        self._own: Report = {}
        self._all: list[Report] = []
        self._thread = threading.Thread(target=self._call, name="mtplxd-handshake", daemon=True)

    def load(self, load: Callable[[], tuple[T, float]]) -> tuple[T, list[float]]:
        """Join, load, and wait for all. `load` gives this rank's pressure; the result has all."""
        self._link.join()
        self._thread.start()
        try:
            self._own = self._own | {"identity": _identity(self._settings)}
            loaded, pressure = load()
        except Exception as error:
            cause = str(error) if isinstance(error, MtplxError) else repr(error)
            self._own = self._own | {"error": cause}
            self._thread.join()
            raise
        self._own = self._own | {"pressure": pressure}
        self._thread.join()
        if self._link.failure:
            raise ModelError(self._link.failure)
        return loaded, [report["pressure"] for report in self._all]

    def _call(self) -> None:
        try:
            while True:
                with self._link.exclusive():
                    self._all = self._link.gather(self._own)
                if problem := _problem(self._all):
                    return self._link.fail(problem)
                if all("pressure" in report for report in self._all):
                    return None
                time.sleep(REST_SECONDS)
        except MtplxError:
            return None  # The link has the reason.
        finally:
            mx.clear_streams()


def pressure(target: LanguageModel) -> float:
    """The share of this rank's spare memory that a long text's cache would take."""
    spare = max(memory.usable(current_backend().capacity()) - memory.in_use(), _LEAST_SPARE_BYTES)
    return target.cache_bytes(_LONG_TEXT) / spare


def _identity(settings: Settings) -> dict[str, str]:
    stored = find_checkpoint(settings)
    return {
        "version of mtplxd": __version__,
        "version of MLX": version("mlx"),
        "version of mlx-lm": version("mlx-lm"),
        "back end": current_backend().name,
        "model's weights": stored.fingerprint,
        "model's config": _digest(stored.config),
        **{f"{name} setting": str(getattr(settings, name)) for name in _SHARED_SETTINGS},
    }


def _digest(config: Any) -> str:
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:16]


def _problem(reports: list[Report]) -> str | None:
    for rank, report in enumerate(reports):
        for name, first in reports[0].get("identity", {}).items():
            if "identity" in report and (own := report["identity"].get(name)) != first:
                return (
                    f"The ranks differ in the {name}: {first} on rank 0, and {own} on rank "
                    f"{rank}. Give every rank the same mtplxd, model and flags."
                )
    for rank, report in enumerate(reports):
        if "error" in report:
            return f"Rank {rank} cannot load its share. {report['error']}"
    return None
