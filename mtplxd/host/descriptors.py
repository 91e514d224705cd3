"""The limit on open files."""

import resource
import sys

_WANTED = 4096


def descriptor_limit() -> int:
    """Raise the limit as far as is useful and allowed, and return it. It is never lowered."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (sys.maxsize if each == resource.RLIM_INFINITY else each for each in limits)
    if soft < min(_WANTED, hard):
        soft = min(_WANTED, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, limits[1]))
    return soft
