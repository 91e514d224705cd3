"""Getting glibc to give freed memory back. With another C library, nothing happens."""

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Where glibc's own thresholds end up once a large block has been freed.
_USUAL_MMAP_BYTES, _USUAL_TRIM_BYTES = 2**25, 2**26
_EAGER_TRIM_BYTES = 2**18

# The weights that are mapped from files, which no allocator counts. The native kernels set it.
mapped_bytes: Callable[[], int] = lambda: 0  # noqa: E731


def trim() -> None:
    """Give back all free pages, except those at the top of a thread's own heap."""
    _call("malloc_trim", 0)


def trim_eagerly(*, on: bool) -> None:
    """While this is on, the pages at the top of a heap are given back as soon as they are freed."""
    _call("mallopt", _M_MMAP_THRESHOLD, _USUAL_MMAP_BYTES)
    _call("mallopt", _M_TRIM_THRESHOLD, _EAGER_TRIM_BYTES if on else _USUAL_TRIM_BYTES)


def _call(name: str, *arguments: int) -> None:
    if sys.platform == "linux":
        with suppress(AttributeError):
            getattr(ctypes.CDLL(None), name)(*arguments)
