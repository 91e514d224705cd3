"""A local language model daemon that writes faster, with exact multi-token prediction."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from mtplxd.host.imports import ImportHook

if TYPE_CHECKING:
    from mtplxd.client import AsyncMTPLXClient, MTPLXClient, image_part

__version__ = "0.1.0"
__all__ = ["AsyncMTPLXClient", "MTPLXClient", "__version__", "image_part"]

sys.meta_path.insert(0, ImportHook())


def __getattr__(name: str) -> object:
    # The clients load on first use, which keeps `import mtplxd` and `--help` instant.
    if name in __all__:
        return getattr(import_module("mtplxd.client"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
