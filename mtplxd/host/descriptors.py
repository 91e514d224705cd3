"""The limit on open files, which mlx-lm sets as it is imported, and fails if it may not."""

import resource
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_WANTED = 4096


def descriptor_limit() -> int:
    """Raise the limit as far as is useful and allowed, and return it. It is never lowered."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (sys.maxsize if each == resource.RLIM_INFINITY else each for each in limits)
    if soft < min(_WANTED, hard):
        soft = min(_WANTED, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, limits[1]))
    return soft


class FileLimitHook:
    """An import hook that keeps mlx-lm from setting a limit on open files that is not allowed."""

    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "mlx_lm.utils" else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_without_setrlimit(module: ModuleType) -> None:
            descriptor_limit()
            real, resource.setrlimit = resource.setrlimit, lambda *_: None
            try:
                execute(module)
            finally:
                resource.setrlimit = real

        spec.loader.exec_module = execute_without_setrlimit  # type: ignore[method-assign]
        return spec
