"""Messages as they are typed or pasted, with line editing and a private history."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from mtplxd.errors import MtplxError
from mtplxd.host.terminal import note
from mtplxd.paths import write_atomically

_HEADER = b"# mtplxd chat history, version 1\n"
_MOST_HISTORY_BYTES = 2**20


def typed_messages(history: Path | None) -> Iterator[str]:
    """Messages until Ctrl-D. Ctrl-C drops the typed text, and twice on an empty line it quits."""
    session = PromptSession[str](
        "> ",
        multiline=True,
        prompt_continuation="  ",
        history=_History(history) if history else InMemoryHistory(),
        key_bindings=_keys(),
    )
    is_warned = False
    while True:
        try:
            message = session.prompt()
        except EOFError:
            return
        except KeyboardInterrupt:
            # A Ctrl-C meant for a reply that had just ended must not lose the conversation.
            is_empty = not session.default_buffer.text
            if is_warned and is_empty:
                raise
            if is_warned := is_empty:
                note("Press Ctrl-C again, or Ctrl-D, to leave.")
        else:
            is_warned = False
            yield message


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send_or_continue(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter", filter=~is_searching)
    def add_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


class _History(FileHistory):
    """The history file, which only its owner may read. A failure to use it stops nothing."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path = path

    def load_history_strings(self) -> Iterable[str]:
        with suppress(OSError, MtplxError):
            if self._path.stat().st_size > _MOST_HISTORY_BYTES:
                latest = self._path.read_bytes()[-_MOST_HISTORY_BYTES // 2 :]
                _, between, whole_messages = latest.partition(b"\n# ")
                write_atomically(self._path, _HEADER + between + whole_messages)
            return super().load_history_strings()
        return ()

    def store_string(self, string: str) -> None:
        with suppress(OSError, MtplxError, UnicodeError):
            if not self._path.exists():
                write_atomically(self._path, _HEADER)
            self._path.chmod(0o600)
            super().store_string(string)
