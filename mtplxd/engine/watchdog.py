"""The watchdog, which tells a step that hangs from one that waits for MLX's CUDA compiler."""

import threading
from time import monotonic

import structlog

_STUCK_SECONDS = 300.0
# A quantized product can take over a minute to compile, and one pass may need several.
_STUCK_SECONDS_ON_CUDA = 1800.0
_NOTICE_SECONDS = 10.0
_COMPILING = "on CUDA, MLX compiles each kernel at first use, which can take minutes, and keeps it"

log = structlog.get_logger()


class Watchdog:
    """A timer on the current step. The engine's thread arms it, and any thread may read it."""

    def __init__(self, stuck_seconds: float | None) -> None:
        self._stuck_seconds = stuck_seconds
        self._compiles = False
        self._started: float | None = None
        self._closed = threading.Event()

    def expect(self, *, compiles_kernels: bool) -> None:
        """Call this before the warm-up, which is the first to wait for the compiler."""
        if compiles_kernels and not self._compiles:
            self._compiles = True
            log.info(f"warming up; {_COMPILING}")
            threading.Thread(target=self._explain_waits, name="mtplxd-watch", daemon=True).start()

    def arm(self) -> None:
        self._started = monotonic()

    def disarm(self) -> None:
        self._started = None

    def close(self) -> None:
        self._closed.set()

    def stuck(self) -> bool:
        started = self._started
        usual = _STUCK_SECONDS_ON_CUDA if self._compiles else _STUCK_SECONDS
        return started is not None and monotonic() - started > (self._stuck_seconds or usual)

    def _explain_waits(self) -> None:
        explained = None
        while not self._closed.wait(_NOTICE_SECONDS / 4):
            started = self._started
            if started and started != explained and monotonic() - started > _NOTICE_SECONDS:
                explained = started
                log.info(f"a step is taking long; {_COMPILING}")
