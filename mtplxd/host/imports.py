"""An import hook that mends what mlx-lm and transformers do as they are imported."""

import resource
from collections.abc import Callable
from functools import cache, partial
from importlib.machinery import PathFinder
from typing import Any

from mtplxd.host.descriptors import descriptor_limit


def _keep_file_limit(execute: Callable[[Any], None], module: Any) -> None:
    """mlx-lm sets the limit on open files, and fails if it may not."""
    descriptor_limit()
    real, resource.setrlimit = resource.setrlimit, lambda *_: None
    try:
        execute(module)
    finally:
        resource.setrlimit = real


def _scan_once(execute: Callable[[Any], None], module: Any) -> None:
    """transformers reads the source of all its models twice, since its own cache is too small."""
    execute(module)
    if hasattr(module, "create_import_structure_from_path"):
        module.create_import_structure_from_path = cache(module.create_import_structure_from_path)


_MENDS = {"mlx_lm.utils": _keep_file_limit, "transformers.utils.import_utils": _scan_once}


class ImportHook:
    def find_spec(self, name: str, path: Any, target: object = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name in _MENDS else None
        if spec:
            spec.loader.exec_module = partial(_MENDS[name], spec.loader.exec_module)
        return spec
