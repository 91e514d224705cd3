"""Where config, state, logs and the socket live, and how files are read and written."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import webencodings

from mtplxd.errors import MtplxError, UsageError

if TYPE_CHECKING:
    from mtplxd.settings import Settings

# The LaunchAgent sets this, because launchd never rotates the output that it captures.
LOG_FILE_VARIABLE = "MTPLXD_LOG_FILE"
TAG_LENGTH = 16
# Far more than any context holds, so that an endless pipe is refused.
_MOST_INPUT_BYTES = 16 * 2**20


def config_file() -> Path:
    return _folder("XDG_CONFIG_HOME", ".config") / "config.toml"


def state_dir() -> Path:
    return _folder("XDG_STATE_HOME", ".local/state")


def tag_of(checkpoint: Path) -> str:
    """What opens the name of each file that is computed from a checkpoint's folder."""
    return hashlib.sha256(os.fsencode(checkpoint.resolve())).hexdigest()[:TAG_LENGTH]


def files_made_from(checkpoint: Path) -> list[Path]:
    """A checkpoint's quantized weights, and its part of the disk cache."""
    folders = (state_dir() / name for name in ("weights", "prefixes"))
    return [file for folder in folders for file in folder.glob(f"{tag_of(checkpoint)}*")]


def log_dir() -> Path:
    if sys.platform == "darwin" and _chosen_home() is None:
        return Path.home() / "Library/Logs/mtplxd"
    return state_dir() / "logs"


def socket_path(settings: "Settings") -> Path:
    path = settings.socket or _folder("XDG_RUNTIME_DIR", None) / "mtplxd.sock"
    limit = 103 if sys.platform == "darwin" else 107
    if (length := len(os.fsencode(path))) > limit:
        raise UsageError(
            f"The socket path {path} has {length} bytes, and the system allows {limit}. "
            "Choose a shorter one with --socket or MTPLX_SOCKET."
        )
    return path


def xdg_dir(variable: str) -> Path | None:
    """The folder in an XDG variable. The specification says to ignore a relative one."""
    path = Path(os.environ.get(variable, ""))
    return path if path.is_absolute() else None


def absolute(typed: str | os.PathLike[str]) -> Path:
    """A path as a user typed it. No shell expands `~` in a config file or in `--flag=~/x`."""
    return Path(os.path.expanduser(typed)).absolute()  # noqa: PTH111 (Path's raises for ~nobody)


def _chosen_home() -> Path | None:
    value = os.environ.get("MTPLX_HOME", "").strip()
    return absolute(value) if value else None


def _folder(variable: str, under_home: str | None) -> Path:
    if home := _chosen_home():
        return home
    if sys.platform == "darwin":
        return Path.home() / "Library/Application Support/mtplxd"
    if base := xdg_dir(variable):
        return base / "mtplxd"
    return Path.home() / under_home / "mtplxd" if under_home else state_dir()


@contextmanager
def temporary_beside(path: Path) -> Iterator[Path]:
    """A private, hidden file to fill and then move to `path`. Unless it is moved, it is deleted."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=f".{path.name}")
    os.close(descriptor)
    try:
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes | str, mode: int = 0o600) -> None:
    """Replace a file in one step, so that a crash leaves the old content or the new."""
    # Write through a symbolic link, since dotfile managers keep config files behind them.
    target = Path(os.path.realpath(path))
    try:
        target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with temporary_beside(target) as temporary, temporary.open("wb") as file:
            file.write(data.encode() if isinstance(data, str) else data)
            file.flush()
            os.fchmod(file.fileno(), mode)
            os.fsync(file.fileno())
            temporary.replace(target)
    except OSError as error:
        raise MtplxError(f"Cannot write {path}: {error.strerror}.") from error


def read_user_text(path: Path) -> str:
    """A text file as an editor on any system may have saved it, with plain newlines."""
    try:
        return decode_user_text(path.read_bytes(), str(path))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error


def read_standard_input() -> str:
    data = sys.stdin.buffer.read(_MOST_INPUT_BYTES + 1)
    if len(data) > _MOST_INPUT_BYTES:
        raise UsageError(f"The prompt is over {_MOST_INPUT_BYTES >> 20} MiB. Shorten it.")
    return decode_user_text(data, "Standard input")


def decode_user_text(data: bytes, origin: str) -> str:
    try:
        text, _ = webencodings.decode(data, "utf-8", "strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{origin}, line {line}, is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise UsageError(
            f"{origin} is binary, UTF-32, or UTF-16 with no byte order mark. Save it as UTF-8."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")
