"""A stopwatch for time limits, which leaves out the time for which the process was paused."""

from time import monotonic

_LONGEST_GAP_SECONDS = 2.0


class Stopwatch:
    """Must be read every second or so. A much longer gap was a pause, such as SIGSTOP."""

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, monotonic()

    def read(self) -> float:
        last, self._read_at = self._read_at, monotonic()
        self._seconds += min(self._read_at - last, _LONGEST_GAP_SECONDS)
        return self._seconds
