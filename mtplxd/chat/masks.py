"""A grammar's token masks, from llguidance in a sandbox. docs/limits.md states each figure."""

import math
import re
import threading
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtplxd.chat.vocabulary import Vocabulary
from mtplxd.errors import RequestError
from mtplxd.sandbox.budget import BUDGET, Budget
from mtplxd.sandbox.process import OverLimitError, Sandbox, Zygote

COMPILE_SECONDS = 1.0
COMPILE_SECONDS_A_SCHEMA = 0.01
# The engine waits for masks. Each row earns CPU time, and a little can be saved for a hard one.
ROW_SECONDS = 0.02
SAVED_SECONDS = 0.25


class Masks:
    """One reply's place in its grammar. Once it follows one, this is the engine's `Grammar`."""

    def __init__(
        self, fork: Callable[[], Sandbox], size: int, eos_tokens: Collection[int], param: str | None
    ) -> None:
        self._fork = fork
        self._sandbox = fork()
        self._source = ""
        self._compile_seconds = COMPILE_SECONDS
        self._size = size
        self._eos_tokens = eos_tokens
        self._param = param
        self._committed: list[int] = []  # and not yet sent
        self._saved_seconds = SAVED_SECONDS
        self._in_use = threading.Lock()
        self._closed = False

    def problems(self, sources: Sequence[str]) -> list[str | None]:
        """What is wrong with each of these grammars, if anything is."""
        self._compile_seconds += COMPILE_SECONDS_A_SCHEMA * len(sources)
        return [problem and _summary(problem) for problem in self._compile("problems", sources)]

    def follow(self, source: str) -> None:
        """Makes the first mask too, to fail while the client can still get a 400."""
        self._source = source
        self._rows(self._compile("compile", source))

    def copy(self) -> "Masks":
        """The same grammar from its start, for another reply. It compiles again."""
        other = Masks(self._fork, self._size, self._eos_tokens, self._param)
        other._compile_seconds = self._compile_seconds
        other.follow(self._source)
        return other

    def masks(self, drafts: Sequence[int]) -> NDArray[np.bool_]:
        with self._in_use:
            if self._closed:  # The engine learns of a hang-up a step later.
                return np.ones((len(drafts) + 1, self._size), np.bool_)
            committed, self._committed = self._committed, []
            allowed = self._saved_seconds + ROW_SECONDS * (len(drafts) + 1)
            before = self._sandbox.cpu_seconds
            rows = self._call("masks", committed, list(drafts), seconds=allowed)
            self._saved_seconds = min(SAVED_SECONDS, allowed - self._sandbox.cpu_seconds + before)
        if self._closed:
            self.close()
        return self._rows(rows)

    def advance(self, token: int) -> None:
        if token not in self._eos_tokens:
            self._committed.append(token)

    def close(self) -> None:
        """End the sandbox, now or after the masks in hand. It never blocks."""
        self._closed = True
        if self._in_use.acquire(blocking=False):
            self._sandbox.close()
            self._in_use.release()

    def _compile(self, method: str, source: object) -> Any:
        budget, before = BUDGET.get(Budget(math.inf)), self._sandbox.cpu_seconds
        left = min(self._compile_seconds - before, budget.left)
        result = self._call(method, source, seconds=left, patient=True)
        budget.sandbox_seconds += self._sandbox.cpu_seconds - before
        return result

    def _call(self, method: str, *arguments: object, seconds: float, patient: bool = False) -> Any:
        try:
            return self._sandbox.call(method, *arguments, seconds=seconds, patient=patient)
        except OverLimitError as error:
            raise self._refusal(f"it {error}") from None

    def _rows(self, rows: list[bytes] | str) -> NDArray[np.bool_]:
        if isinstance(rows, str):
            self._sandbox.close()
            raise self._refusal(_summary(rows))
        bits = np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), -1)
        return np.unpackbits(bits, axis=1, count=self._size, bitorder="little").view(np.bool_)

    def _refusal(self, reason: str) -> RequestError:
        return RequestError(
            f"The schema could not be followed ({reason}); simplify it.",
            param=self._param,
            code="invalid_schema",
        )


class Compiler:
    """Gives each request a sandbox that knows one model's vocabulary."""

    def __init__(
        self, vocabulary: Vocabulary, size: int, eos_tokens: Collection[int], markup: str
    ) -> None:
        self._vocabulary = vocabulary
        self._size = size
        self._eos_tokens = eos_tokens
        setup = partial(_spellings, vocabulary, size, eos_tokens, markup)
        self._zygote = Zygote("mtplxd.sandbox.matcher", setup)

    def start(self, param: str | None) -> Masks:
        """`param` is the field to blame for going past a limit."""
        if not self._eos_tokens:
            raise RequestError("This model has no end token, so it cannot follow a schema.")
        fork = partial(self._zygote.fork, self._vocabulary.encode)
        return Masks(fork, self._size, self._eos_tokens, param)


def _spellings(
    vocabulary: Vocabulary, size: int, eos_tokens: Collection[int], markup: str
) -> tuple[list[bytes], list[int]]:
    """Each token's bytes, and the end tokens. Markers are plain text, as they are to the reader."""
    control = {
        token
        for text, token in vocabulary.added.items()
        if text.startswith(("<", "[")) and text not in markup
    }
    # 0xFF, which no text holds, marks the tokens that a grammar never allows as text.
    spellings = [
        data
        if (data := vocabulary.bytes_of(token)) and token not in control
        else b"\xff<%d>" % token
        for token in range(size)
    ]
    return spellings, sorted(eos_tokens)


def _summary(message: str) -> str:
    """The reason alone: llguidance goes on to quote the grammar."""
    first_line = message.strip().partition("\n")[0]
    return re.sub(r"^at \S+: (failed to compile JSON schema: )?", "", first_line)[:300]
