"""One request's CPU time before its first round, which its thread and its sandboxes share."""

from collections.abc import Callable
from contextvars import ContextVar


class Budget:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.thread_seconds: Callable[[], float] = lambda: 0.0
        self.sandbox_seconds = 0.0

    @property
    def left(self) -> float:
        return self.seconds - self.thread_seconds() - self.sandbox_seconds


# Unset outside the daemon, where only each sandbox's own limit applies.
BUDGET: ContextVar[Budget] = ContextVar("budget")
