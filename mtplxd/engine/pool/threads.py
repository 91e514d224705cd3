"""The engines' threads. Each is used again, since MLX never ends its own thread for each."""

import atexit
import threading
from collections.abc import Callable
from contextvars import Context
from queue import SimpleQueue

import mlx.core as mx

_spare: list["_Thread"] = []


class _Thread(threading.Thread):
    """A thread that runs one job after another, and sets each one's event at its end."""

    def __init__(self) -> None:
        super().__init__(name="mtplxd-engine", daemon=True)
        self.jobs = SimpleQueue[tuple[Callable[[], None], threading.Event] | None]()
        self.start()

    def run(self) -> None:
        while job := self.jobs.get():
            work, ended = job
            try:
                Context().run(work)
                del job, work  # or a spare thread would keep its last engine
                _spare.append(self)
            finally:
                ended.set()
        mx.clear_streams()  # Without this, the process can abort as it exits.


def start_on_a_thread(work: Callable[[], None]) -> threading.Event:
    """Returns an event that is set once `work` has ended."""
    try:
        thread = _spare.pop()
    except IndexError:
        thread = _Thread()
    thread.jobs.put((work, ended := threading.Event()))
    return ended


@atexit.register
def _end_spare_threads() -> None:
    for thread in _spare:
        thread.jobs.put(None)
        thread.join()
