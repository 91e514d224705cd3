"""Loads the native extension, proves that it works, and sizes its thread pool."""

import ctypes
import importlib
import sys
from functools import cache
from typing import Any

import mlx.core as mx  # first: it loads the library that the extension links against

from mtplxd.host.hardware import usable_cores

# Decoding is bound by memory, which this many threads saturate; more only add hand-offs.
_MOST_THREADS = 16
_REBUILD = (
    "Install a C++20 compiler and Python's headers (on Debian: apt install g++ python3-dev), then "
    "reinstall mtplxd with no cache (in a clone: uv sync --no-cache --reinstall-package mtplxd)."
)


@cache
def native() -> Any:
    """The extension. Call it only when `unavailable_reason()` is None."""
    module = importlib.import_module("mtplxd.cpu._native")
    module.configure(module.variants()[0], threads())
    # A mismatched nanobind imports well, and fails on the first array.
    mx.eval(module.silu(mx.array([1.0])))
    return module


def threads() -> int:
    return min(usable_cores(), _MOST_THREADS)


@cache
def unavailable_reason() -> str | None:
    """Why the native kernels cannot run and how to fix it, or None if they can."""
    if sys.platform != "linux":
        return "The native CPU kernels are built on Linux alone."
    try:
        native()
    except ModuleNotFoundError:
        return f"The native CPU kernels were not built when mtplxd was installed. {_REBUILD}"
    except (ImportError, TypeError) as error:
        cause = str(error).splitlines()[0]
        return f"The native CPU kernels do not fit this MLX ({cause}). {_REBUILD}"
    return None


def active() -> bool:
    return mx.default_device().type == mx.DeviceType.cpu and unavailable_reason() is None


def variant() -> str:
    return str(native().variants()[0])


def describe() -> str:
    return unavailable_reason() or f"{variant()}, {threads()} threads"


def use_fast_blas() -> None:
    """Give training OpenBLAS, since MLX's Linux wheel bundles the slow reference BLAS.

    MLX must have been imported with RTLD_LAZY, and not yet have multiplied.
    It then looks `cblas_sgemm` up at its first call, and takes one that is global by then. The
    OpenBLAS wheel exports it under another name, so the extension forwards to it.
    """
    if not active():
        return
    import scipy_openblas32

    openblas = ctypes.CDLL(f"{scipy_openblas32.get_lib_dir()}/libscipy_openblas.so")
    openblas.scipy_openblas_set_num_threads(threads())
    forwarder = ctypes.CDLL(native().__file__, mode=ctypes.RTLD_GLOBAL)
    forwarder.mtplx_forward_sgemm(openblas.scipy_cblas_sgemm)
