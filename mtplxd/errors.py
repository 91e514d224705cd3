"""The failures that users can cause or fix. Each message names the cause and the fix."""


class MtplxError(Exception):
    """A failure that is shown as one line, with no traceback."""

    exit_status = 1


class UsageError(MtplxError):
    """A wrong flag, setting or input file."""

    exit_status = 2


class ModelError(MtplxError):
    """A model or head that cannot be found, downloaded or loaded."""


class RequestError(UsageError):
    """A request that cannot be served as it stands. `param` and `code` are OpenAI's fields."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class BusyError(MtplxError):
    """The queue is full; the same request may succeed later."""


class UnavailableError(MtplxError):
    """The engine is not running, or is shutting down."""


def printable(text: str) -> str:
    """Text for one line of a terminal or a log, with control characters spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def missing_backend_advice(error: BaseException) -> str | None:
    """What to do, if this is how importing MLX fails on Linux with no back end installed."""
    if not isinstance(error, ImportError) or "libmlx" not in str(error):
        return None
    return (
        "MLX has no back end. Install mtplxd again with one of its extras: "
        "mtplxd[cpu], or for an NVIDIA GPU mtplxd[cuda12] or mtplxd[cuda13]."
    )
