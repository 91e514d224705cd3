"""What travels on a sandbox's line: a call one way, and the other way questions, then a result."""

import resource
import sys
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple


class Question(NamedTuple):
    """Something that only the daemon can work out."""

    about: Any


class Result(NamedTuple):
    value: Any
    cpu_seconds: float  # since the sandbox began
    grown_bytes: int


def answer_calls(line: Connection, target: object) -> None:
    """Run `target`'s methods as the daemon asks. Raises EOFError once it has hung up."""
    at_start = _peak_bytes()
    while True:
        method, arguments = line.recv()
        value = getattr(target, method)(*arguments)
        line.send(Result(value, time.process_time(), _peak_bytes() - at_start))


def ask_back(line: Connection, about: Any) -> Any:
    line.send(Question(about))
    return line.recv()


def _peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
