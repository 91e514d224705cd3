"""One model in several processes, which `mlx.launch` starts. The engine does not know of it.

Rank 0 is the leader: a whole daemon, whose target tells the other ranks of each pass before it runs
its own share. They are followers, and only repeat that on their shares.
"""

import os
from contextlib import suppress
from pathlib import Path

from mtplxd.errors import RequestError
from mtplxd.settings import Settings

_RANK_VARIABLES = ("MLX_RANK", "OMPI_COMM_WORLD_RANK")
_REFUSED = {
    "models": "ranks load only one model, together",
    "idle_unload_seconds": "ranks load only once, together",
    "disk_cache_bytes": "each rank holds only a part of a cache",
}


def launched_rank() -> int | None:
    """This process's rank, if `mlx.launch` started it with others."""
    with suppress(KeyError, OSError):
        if not Path(os.environ["MLX_HOSTFILE"]).read_bytes().strip():
            return None  # as the launcher leaves it for a ring of one
    for name in _RANK_VARIABLES:
        if (value := os.environ.get(name, "")).isdecimal():
            return int(value)
    return None


def check_settings(settings: Settings) -> None:
    """Refuse those that cannot work across ranks."""
    for name, reason in _REFUSED.items():
        if getattr(settings, name) not in (None, 0, "auto"):
            message = f"{name} cannot work on several ranks, since {reason}. Leave it out."
            raise RequestError(message, param=name)
