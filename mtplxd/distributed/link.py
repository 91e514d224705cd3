"""JSON between the ranks, over MLX's collective calls, which have no time limit of their own."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any, Literal, TypedDict

import mlx.core as mx
import numpy as np

from mtplxd.errors import MtplxError, UnavailableError
from mtplxd.host.power import KeepAwake

# Unlike a waiting rank, which spins, an idle one sleeps for this long between two calls.
REST_SECONDS = 0.1
SILENCE_SECONDS = 20.0
_SILENCE_SECONDS_ON_CUDA = 1800.0  # where a pass may wait minutes for the compiler
_JOIN_SECONDS = 60.0
_FRAME_BYTES = 512  # hold a round, so that most messages take one call
_LENGTH_BYTES = 4
_MOST_BYTES = 2**26


class Link:
    """The connection between the ranks.

    Ranks must make the same calls in the same order, so the first failure is final.
    """

    def __init__(self) -> None:
        self._failure: str | None = None
        self._deadline: tuple[float, str] | None = None
        self._lock = threading.Lock()
        self._patience = _SILENCE_SECONDS_ON_CUDA if mx.cuda.is_available() else SILENCE_SECONDS
        self.group: mx.distributed.Group
        self.size = 1  # until the others have joined

    @property
    def failure(self) -> str | None:
        """Why the ranks cannot go on. Any thread may ask, as the one that waits cannot wake."""
        deadline = self._deadline
        if deadline and monotonic() > deadline[0]:
            self.fail(deadline[1])
        return self._failure

    def fail(self, reason: str) -> None:
        self._failure = self._failure or reason

    def join(self) -> None:
        advice = "Start `mtplxd serve` on each with mlx.launch, or unset MLX_RANK for one machine."
        late = f"The other ranks did not join within {_JOIN_SECONDS:.0f} s. {advice}"
        self._deadline = monotonic() + _JOIN_SECONDS, late
        try:
            self.group = mx.distributed.init(strict=True)
        except (RuntimeError, ValueError) as error:
            raise MtplxError(f"Cannot join the other ranks: {error}. {advice}") from error
        finally:
            self._deadline = None
        self.size = self.group.size()
        KeepAwake().hold()  # for good: a rank that slept would end them all

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Have the link alone, for calls that must all be evaluated by the end of the block."""
        with self._lock:
            if self._failure:
                raise UnavailableError(self._failure)
            silent = f"Another rank has not answered for {self._patience:.0f} s. See its log."
            self._deadline = monotonic() + self._patience, silent
            try:
                yield
            except Exception as error:
                self.fail(f"The ranks are out of step ({error}). See the other ranks' logs.")
                raise UnavailableError(str(self._failure)) from error
            finally:
                self._deadline = None

    def broadcast(self, message: Any = None) -> Any:
        """Rank 0's message, on every rank. The others add zeros to it."""
        data = _framed(message) if self.group.rank() == 0 else b""
        frame = self._sum(data[:_FRAME_BYTES], _FRAME_BYTES)
        if (rest := _length(frame) - _FRAME_BYTES) > 0:
            frame += self._sum(data[_FRAME_BYTES:], rest)
        return _unframed(frame)

    def gather(self, message: Any) -> list[Any]:
        """Each rank's message, on every rank."""
        data = _framed(message)
        size = max(map(_length, self._gather(data[:_LENGTH_BYTES], _LENGTH_BYTES)))
        return list(map(_unframed, self._gather(data, size)))

    def _sum(self, data: bytes, size: int) -> bytes:
        # `bytes` would wait with the GIL held, and no thread could notice a silence.
        mx.eval(total := mx.distributed.all_sum(_padded(data, size), group=self.group))
        return bytes(total)[:size]

    def _gather(self, data: bytes, size: int) -> list[bytes]:
        mx.eval(gathered := mx.distributed.all_gather(_padded(data, size), group=self.group))
        joined = bytes(gathered)
        step = len(joined) // self.size
        return [joined[start : start + step] for start in range(0, len(joined), step)]


def _padded(data: bytes, size: int) -> mx.array:
    return mx.array(np.frombuffer(data.ljust(size + -size % 4, b"\0"), np.int32))


def _framed(message: Any) -> bytes:
    text = json.dumps(message, separators=(",", ":")).encode()
    return (_LENGTH_BYTES + len(text)).to_bytes(_LENGTH_BYTES, "little") + text


def _length(frame: bytes) -> int:
    length = int.from_bytes(frame[:_LENGTH_BYTES], "little")
    if not _LENGTH_BYTES < length <= _MOST_BYTES:
        raise ValueError("what came is not a message of mtplxd's")
    return length


def _unframed(frame: bytes) -> Any:
    return json.loads(frame[_LENGTH_BYTES : _length(frame)])


# A method of a cache, the cache's number, and the arguments: ["rollback", 7, 2].
Change = list[Any]


class Message(TypedDict, total=False):
    """What rank 0 broadcasts once the model has loaded."""

    action: Literal["pass", "rest", "stop"]
    changes: list[Change]  # since the last message, and to be made first
    tokens: list[int]
    positions: list[int]
    spans: list[tuple[int, int, bool]]  # a cache's number, its rows, and whether reversible
