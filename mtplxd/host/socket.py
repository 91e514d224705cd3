"""Taking the daemon's Unix socket: a stale one is replaced, and a live one never is."""

import fcntl
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mtplxd.errors import MtplxError, UsageError


@contextmanager
def claim_socket(path: Path) -> Iterator[socket.socket]:
    """A listening socket that only its owner can use. It is removed on the way out."""
    with ExitStack() as held:
        try:
            _prepare_folder(path.parent)
            # The lock file is never deleted: a rival could then lock a new file of the same name.
            lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            held.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove_stale(path)
            listener = held.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(os.fspath(path))
            held.callback(path.unlink, missing_ok=True)
            # Nobody can connect before listen(), so the umask's wider mode is never usable.
            path.chmod(0o600)
            listener.listen(128)
        except BlockingIOError:
            raise MtplxError(
                f"Another mtplxd is already running on {path}. "
                "Stop it first, or choose another socket with --socket."
            ) from None
        except OSError as error:
            raise UsageError(
                f"Cannot listen on {path}: {error.strerror or error}. "
                "Choose another socket with --socket."
            ) from error
        yield listener


def is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(os.fspath(path))
        except (ConnectionRefusedError, FileNotFoundError):
            return False
        except (BlockingIOError, TimeoutError):
            pass  # Its backlog is full, so it is alive.
    return True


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
