"""The token masks of one reply's grammar, from a sandbox. docs/limits.md states each figure."""

import copy
import math
import re
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtplxd.chat.grammar.sandbox import CPU_BUDGET, CpuBudget, OverLimitError, Sandbox
from mtplxd.errors import RequestError

COMPILE_SECONDS = 1.0
COMPILE_SECONDS_A_SCHEMA = 0.01
# The engine waits for masks. Each row earns CPU time, and a little can be saved for a hard one.
ROW_SECONDS = 0.02
SAVED_SECONDS = 0.25


class Masks:
    """One reply's place in its grammar. After `compile`, this is the engine's `Grammar`."""

    binds = True

    def __init__(self, sandbox: Sandbox, vocab_size: int, param: str) -> None:
        self._sandbox = sandbox
        self._vocab_size = vocab_size
        self._param = param  # the request's field to blame for a failure
        self._compile_seconds, self._saved_seconds = COMPILE_SECONDS, SAVED_SECONDS
        self._committed: list[int] = []  # tokens that the sandbox has yet to be told of
        # The choices of one request share the sandbox and these two.
        self._in_use = threading.Lock()
        self._open = {0}
        self._choice = 0

    def problems(self, sources: Sequence[str]) -> list[str | None]:
        """What is wrong with each of these grammars, if anything is."""
        self._compile_seconds += COMPILE_SECONDS_A_SCHEMA * len(sources)
        return [problem and _summary(problem) for problem in self._compile("problems", sources)]

    def compile(self, source: str) -> "Masks":
        """Compile a grammar and its first mask, to fail while the client can still get a 400."""
        self._rows(self._compile("compile", source))
        return self

    def for_choice(self, choice: int) -> "Masks":
        """The same grammar from its start, for another reply to the request."""
        other = copy.copy(self)
        other._choice, other._committed = choice, []
        self._open.add(choice)
        return other

    def masks(self, drafts: Sequence[int]) -> NDArray[np.bool_]:
        with self._in_use:
            if self._choice not in self._open:  # The engine learns of a hang-up a step later.
                return np.ones((len(drafts) + 1, self._vocab_size), np.bool_)
            committed, self._committed = self._committed, []
            allowed = self._saved_seconds + ROW_SECONDS * (len(drafts) + 1)
            arguments = (self._choice, self._open.copy(), committed, list(drafts))
            rows, spent = self._call("masks", *arguments, seconds=allowed)
            self._saved_seconds = min(SAVED_SECONDS, allowed - spent)
        if not self._open:
            self.close()
        return self._rows(rows)

    def advance(self, token: int) -> None:
        self._committed.append(token)

    def close(self) -> None:
        """The last choice ends the sandbox, now or after a running `masks`. It never blocks."""
        self._open.discard(self._choice)
        if not self._open and self._in_use.acquire(blocking=False):
            self._sandbox.close()
            self._in_use.release()

    def _compile(self, method: str, source: object) -> Any:
        budget = CPU_BUDGET.get(CpuBudget(math.inf))
        left = min(self._compile_seconds - self._sandbox.cpu_seconds, budget.left)
        result, spent = self._call(method, source, seconds=left, may_pause=True)
        budget.spent += spent
        return result

    def _call(self, method: str, *arguments: object, **limits: Any) -> tuple[Any, float]:
        """The sandbox's result, and the CPU seconds that it took."""
        before = self._sandbox.cpu_seconds
        try:
            result = self._sandbox.call(method, *arguments, **limits)
        except OverLimitError as error:
            raise self._refusal(f"it {error}") from None
        return result, self._sandbox.cpu_seconds - before

    def _rows(self, rows: list[bytes] | str) -> NDArray[np.bool_]:
        if isinstance(rows, str):
            self._sandbox.close()
            raise self._refusal(_summary(rows))
        bits = np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), -1)
        return np.unpackbits(bits, axis=1, count=self._vocab_size, bitorder="little").view(np.bool_)

    def _refusal(self, reason: str) -> RequestError:
        message = f"The schema could not be followed ({reason}); simplify it."
        return RequestError(message, param=self._param, code="invalid_schema")


def _summary(message: str) -> str:
    """The reason alone, without the grammar that llguidance goes on to quote."""
    first_line = message.strip().partition("\n")[0]
    return re.sub(r"^at \S+: (failed to compile JSON schema: )?", "", first_line)[:300]
