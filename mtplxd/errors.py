"""The failures that users can cause or fix. Each message names the cause and the fix."""

import re
from typing import Self

# MLX has no class for these: its allocators, a Metal command buffer and CUDA each have their words.
_OUT_OF_MEMORY = re.compile(
    r"\[metal::malloc\]|\[malloc\] Unable to allocate|Insufficient Memory|out of memory"
)
# After these, Metal and CUDA refuse all further work from the process.
_DEVICE_LOST = re.compile(
    r"ErrorSubmissionsIgnored|ErrorAccessRevoked|an illegal (memory access|instruction) was enc"
    r"|unspecified launch failure|uncorrectable ECC error|the launch timed out"
)


class MtplxError(Exception):
    """A failure that is shown as one line, with no traceback."""

    exit_status = 1


class UsageError(MtplxError):
    """A wrong flag, setting or input file."""

    exit_status = 2


class ModelError(MtplxError):
    """A model or drafter that cannot be found, downloaded or loaded."""


class RequestError(UsageError):
    """A request that cannot be served as it stands. `param` and `code` are OpenAI's fields."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code

    @classmethod
    def at(cls, param: str, problem: str, code: str | None = None) -> Self:
        """An error in one field, whose name opens the message."""
        return cls(f"{param}: {problem}", param=param, code=code)


class BusyError(MtplxError):
    """The queue is full; the same request may succeed later."""


class UnavailableError(MtplxError):
    """The engine is not running, or is shutting down."""


class UnrunnableError(UnavailableError):
    """A request's model has not been downloaded, or its files cannot be run."""


def printable(text: str) -> str:
    """Text for one line of a terminal or a log, with control characters spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def describe(error: BaseException) -> str:
    """An unexpected exception's type and message."""
    return f"{type(error).__name__}: {error}"


def out_of_memory_advice(error: BaseException) -> str | None:
    """What to do, if this is how MLX says that the device has no memory left."""
    said = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
    if not said and not isinstance(error, MemoryError):
        return None
    return (
        f"the device ran out of memory ({str(error).rstrip('.') or 'no details'}). Close other "
        "programs, or use a shorter text, a lower --context-length or a smaller model."
    )


def is_device_lost(error: BaseException) -> bool:
    """Whether this is how MLX says that only a new process can use the device."""
    return isinstance(error, RuntimeError) and bool(_DEVICE_LOST.search(str(error)))


def missing_backend_advice(error: BaseException) -> str | None:
    """What to do, if this is how importing MLX fails on Linux with no back end installed."""
    if not isinstance(error, ImportError) or "libmlx" not in str(error):
        return None
    return (
        "MLX has no back end. Install mtplxd again with one of its extras: "
        "mtplxd[cpu], or for an NVIDIA GPU mtplxd[cuda12] or mtplxd[cuda13]."
    )
