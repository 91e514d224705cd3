"""Taking the daemon's Unix socket: a stale one is replaced, and a live one never is."""

import fcntl
import os
import socket
import stat
import struct
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mtplxd.errors import MtplxError, UsageError

BACKLOG = 128
_SOL_LOCAL, _LOCAL_PEERPID = 0, 2  # from macOS's <sys/un.h>


class Claim:
    """A listening socket that only its owner can use, and the lock that says whose it is."""

    listener: socket.socket

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: int | None = None
        self._bound: os.stat_result | None = None

    def renew(self) -> bool:
        """Take the lock and the socket, where missing or replaced. True if the listener is new."""
        path = self.path
        try:
            if self._lock is None or not _is_file(lock_path(path), os.fstat(self._lock)):
                self._take_lock()
            if self._bound and _is_file(path, self._bound):
                return False
            self._listen()
        except BlockingIOError:
            raise MtplxError(
                f"Another mtplxd is already running on {path}. "
                "Run `mtplxd stop` first, or choose another socket with --socket."
            ) from None
        except OSError as error:
            raise UsageError(
                f"Cannot listen on {path}: {error.strerror or error}. "
                "Choose another socket with --socket."
            ) from error
        return True

    def remove(self) -> None:
        """Remove the socket's file, unless it has become someone else's."""
        with suppress(OSError):
            if self._bound and _is_file(self.path, self._bound):
                self.path.unlink()

    def release(self) -> None:
        self.remove()
        if self._bound:
            self.listener.close()
        if self._lock is not None:
            os.close(self._lock)

    def _take_lock(self) -> None:
        _prepare_folder(self.path.parent)
        # The lock file is never deleted: another daemon could then lock a new one of its name.
        lock = os.open(lock_path(self.path), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(lock)
            raise
        if self._lock is not None:
            os.close(self._lock)
        self._lock = lock

    def _listen(self) -> None:
        _prepare_folder(self.path.parent)
        _remove_stale(self.path)
        with ExitStack() as undo:
            listener = undo.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(os.fspath(self.path))
            undo.callback(self.path.unlink, missing_ok=True)
            # Nobody can connect before listen(), so the umask's wider mode is never usable.
            self.path.chmod(0o600)
            listener.listen(BACKLOG)
            bound = self.path.lstat()
            undo.pop_all()
        if self._bound:
            self.listener.close()
        self.listener, self._bound = listener, bound


@contextmanager
def claim_socket(path: Path) -> Iterator[Claim]:
    """Listen on the socket, and remove it on the way out."""
    claim = Claim(path)
    try:
        claim.renew()
        yield claim
    finally:
        claim.release()


def lock_path(path: Path) -> Path:
    return Path(f"{path}.lock")


def is_claimed(path: Path) -> bool:
    """Whether a daemon holds the lock, though its socket may be gone."""
    try:
        with lock_path(path).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(os.fspath(path))
        except (ConnectionRefusedError, FileNotFoundError):
            return False
        except (BlockingIOError, TimeoutError):
            pass  # The backlog is full, so the listener is alive.
    return True


def listening_process(path: Path) -> int:
    """The id of the process behind a socket, as the kernel gives it."""
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            probe.connect(os.fspath(path))
            if sys.platform == "darwin":
                process = probe.getsockopt(_SOL_LOCAL, _LOCAL_PEERPID)
            else:
                credentials = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                process = int(struct.unpack("3i", credentials)[0])
    except OSError as error:
        cause = error.strerror or "it is silent"
        raise MtplxError(f"Cannot reach the daemon at {path}: {cause}. Try again.") from error
    if process <= 0:
        raise MtplxError(f"The daemon at {path} runs in another container. Stop it from there.")
    return process


def _is_file(path: Path, known: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.lstat(), known)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _prepare_folder(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Whoever may replace files in the folder could put their own socket in the daemon's place.
    status = folder.stat()
    open_to_all = status.st_mode & stat.S_IWOTH and not status.st_mode & stat.S_ISVTX
    if status.st_uid not in (os.geteuid(), 0) or open_to_all:
        raise UsageError(
            f"Other users can replace files in {folder}, so it cannot hold the socket. "
            "Make it your own with mode 700, or choose another socket with --socket."
        )


def _remove_stale(path: Path) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise UsageError(f"{path} exists and is not a socket. Move it, or choose another --socket.")
    if is_listening(path):
        raise MtplxError(f"Another program is listening on {path}. Choose another --socket.")
    path.unlink()
