"""Recordings: JSON Lines, with a header and then the daemon's events in order."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import webencodings
from pydantic_core import from_json

from mtplxd import __version__
from mtplxd.errors import MtplxError, UsageError
from mtplxd.schema.events import EVENT, Event

FORMAT = "mtplx-recording"
FORMAT_VERSION = 1
# The longest event, a full backlog of rounds, is a tenth of this.
MAX_LINE_CHARACTERS = 2**22


class Recorder(AbstractContextManager["Recorder"]):
    """Writes a recording, in whole lines, so that a crash loses nothing that came before."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if path.is_file() and path.stat().st_size:
                raise UsageError(f"{path} already exists. Record to another name, or remove it.")
            self._file = path.open("ab")
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}.") from error
        self._append(json.dumps({"format": FORMAT, "version": FORMAT_VERSION, "by": __version__}))

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # A full disk, which `write` has reported.
            self._file.close()

    def write(self, event: Event) -> None:
        self._append(event.model_dump_json())

    def _append(self, line: str) -> None:
        try:
            self._file.write(f"{line}\n".encode())
            self._file.flush()
        except OSError as error:
            raise MtplxError(f"Cannot write {self.path}: {error.strerror}.") from error


class Recording(AbstractContextManager["Recording"]):
    """Reads a recording, a line at a time, so that one of any length opens at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damaged_lines: list[int] = []  # the first few
        try:
            self._bytes = path.open("rb")
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
        # A recording may have been through an editor, or PowerShell.
        _, encoding = webencodings.decode(self._bytes.peek(), "utf-8")
        self._text = io.TextIOWrapper(self._bytes, encoding.name, "replace")
        try:
            self._check_header()
        except UsageError:
            self._text.close()
            raise

    def __exit__(self, *_: object) -> None:
        self._text.close()

    @property
    def progress(self) -> float:
        """The share of the file that has been read."""
        return self._bytes.tell() / max(1, os.fstat(self._bytes.fileno()).st_size)

    def events(self) -> Iterator[Event]:
        """The events from the start. Damaged lines are skipped, and noted unless they come last."""
        self.damaged_lines = []
        lines = self._lines()
        next(lines, None)
        for number, line in lines:
            try:
                yield EVENT.validate_python(from_json(line, allow_inf_nan=False))
            except ValueError:
                if line.endswith("\n") and len(self.damaged_lines) < 5:
                    self.damaged_lines.append(number)

    def _lines(self) -> Iterator[tuple[int, str]]:
        self._text.seek(0)
        lines = iter(lambda: self._text.readline(MAX_LINE_CHARACTERS).lstrip("\ufeff"), "")
        return ((number, line) for number, line in enumerate(lines, 1) if line.strip())

    def _check_header(self) -> None:
        if not self._text.seekable():
            raise UsageError(f"{self.path} is a pipe. Save the recording to a file first.")
        try:
            header = json.loads(next(self._lines(), (0, ""))[1])
        except (ValueError, RecursionError):
            header = None
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise UsageError(
                f"{self.path} is not a recording: its first line is not the header. Unpack it "
                "if it is compressed, or make one with `mtplx-tui --record FILE`."
            )
        if header.get("version") != FORMAT_VERSION:
            raise UsageError(
                f"{self.path} has format version {header.get('version')!r}, and this mtplx-tui "
                f"plays version {FORMAT_VERSION}. Play it with the release that recorded it."
            )
