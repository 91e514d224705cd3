"""The folder that all models and daemons share, within one budget. It knows nothing of MLX.

A file's time is when its text was last used, and the oldest go first: of equals, those furthest
into their text, so that what remains is a prefix. Any file may vanish at any time.
"""

import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import structlog
from filelock import FileLock, Timeout

from mtplxd.engine.kv.disk import records
from mtplxd.engine.kv.disk.records import DamagedError, Index, Piece, Record
from mtplxd.paths import temporary_beside

LEFT_FREE_BYTES = 10**9  # on the disk, for everything else
_LOCK_SECONDS = 2.0
_CLOCK_SLACK_NS = 60 * 10**9

log = structlog.get_logger()


class _File(NamedTuple):
    """What eviction needs to know of a file."""

    used: int  # nanoseconds since the epoch
    start: int
    nbytes: int


class Store:
    """The folder of the disk cache. One thread at a time may change it, which may raise OSError."""

    def __init__(self, folder: Path, key: str, budget: int) -> None:
        self.folder, self.key, self.budget = folder, key, budget
        self.index = Index()
        self._files: dict[str, _File] = {}  # of every model
        self._mark: bytes | None = None  # in the folder's `mark`, until another daemon changes it

    def refresh(self) -> None:
        """Learn what others have written or deleted, and keep to a budget that is now lower."""
        with self._locked():
            self._evict_for(0, self.budget, time.time_ns() + _CLOCK_SLACK_NS)

    def add(self, record: Record, piece: Piece, used: int) -> bool:
        """Write a file, unless that would evict one as recent. Returns whether it was written."""
        content, path = records.encode(record, piece), self.folder / record.name
        nbytes = len(content)
        with self._locked():
            spare = shutil.disk_usage(self.folder).free - LEFT_FREE_BYTES
            available = sum(file.nbytes for file in self._files.values()) + spare
            if not self._evict_for(nbytes, min(self.budget, available), used):
                if available < self.budget:
                    raise OSError("the disk is nearly full")
                return False
            # No fsync: a file that a power cut spoils fails its checksum.
            with temporary_beside(path) as temporary:
                temporary.write_bytes(content)
                os.utime(temporary, ns=(used, used))
                temporary.replace(path)
            self._files[record.name] = _File(used, record.start, nbytes)
            self.index.add(record)
        return True

    def touch(self, wanted: Iterable[Record], used: int) -> None:
        """Count records as used at this time, or with 0, let them be the first to go."""
        with self._locked():
            for name in (record.name for record in wanted):
                if file := self._files.get(name):
                    self._files[name] = file = file._replace(used=used and max(used, file.used))
                    try:
                        os.utime(self.folder / name, ns=(file.used, file.used))
                    except FileNotFoundError:
                        self._delete(name)

    def read(self, record: Record) -> Piece:
        """A record's arrays, for any thread. After an error, `discard` the record."""
        return records.read_piece(self.folder / record.name, record)

    def discard(self, name: str, error: Exception) -> None:
        """Forget a file that could not be read, from any thread."""
        self.index.forget(name)
        if not isinstance(error, FileNotFoundError):
            reason = f"{self.folder / name}: {error}"
            log.warning("ignoring a file of the disk cache", reason=reason)
        if isinstance(error, DamagedError | ValueError):  # A lack of memory or threads may pass.
            with suppress(OSError):
                (self.folder / name).unlink()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        if (found := self.folder.stat()).st_uid != os.getuid():
            raise OSError("it belongs to another user")
        if found.st_mode & 0o077:
            self.folder.chmod(0o700)
        try:
            with FileLock(self.folder / "lock", _LOCK_SECONDS, mode=0o600):
                (self.folder / "mark").touch(0o600)
                with (self.folder / "mark").open("r+b") as mark:
                    if mark.read() != self._mark:
                        self._scan()
                    self._mark = os.urandom(16)
                    os.pwrite(mark.fileno(), self._mark, 0)
                yield
        except Timeout:  # Its holder may have been suspended.
            raise OSError("another daemon keeps it locked") from None

    def _scan(self) -> None:
        for unfinished in [*self.folder.glob(".*.piece"), self.folder / ".unfinished"]:
            unfinished.unlink(missing_ok=True)  # left by a killed writer, of either format
        self._files, latest = {}, time.time_ns() + _CLOCK_SLACK_NS
        with os.scandir(self.folder) as found:
            for each in found:
                if (name := records.NAME.fullmatch(each.name)) and each.is_file():
                    with suppress(FileNotFoundError):
                        stat = each.stat()
                        # A time from a clock that was wrong would keep a file for ever.
                        used = stat.st_mtime_ns if stat.st_mtime_ns < latest else 0
                        self._files[each.name] = _File(used, int(name["start"]), stat.st_size)
        known, ours = self.index.names(), {n for n in self._files if n.startswith(f"{self.key}-")}
        for gone in known - ours:
            self.index.forget(gone)
        for new in ours - known:
            try:
                self.index.add(records.read_record(self.folder / new))
            except (OSError, DamagedError) as error:
                self.discard(new, error)

    def _evict_for(self, nbytes: int, limit: int, used: int) -> bool:
        excess = sum(file.nbytes for file in self._files.values()) + nbytes - limit
        if excess <= 0:
            return True
        older = [(name, file) for name, file in self._files.items() if file.used < used]
        if sum(file.nbytes for _, file in older) < excess:
            return False
        for name, file in sorted(older, key=lambda each: (each[1].used, -each[1].start)):
            if excess > 0:
                self._delete(name)
                excess -= file.nbytes
        return True

    def _delete(self, name: str) -> None:
        self.index.forget(name)
        (self.folder / name).unlink(missing_ok=True)
        del self._files[name]
