"""Loads the native extension, proves that it works, and sizes its thread pool."""

import ctypes
import importlib
import sys
from functools import cache
from itertools import product
from typing import Any

import mlx.core as mx  # first: it loads the library that the extension links against
import numpy as np
import structlog

from mtplxd.host import heap
from mtplxd.host.hardware import usable_cores

# Decoding is bound by memory, which this many threads saturate; more only add hand-offs.
_MOST_THREADS = 16
_REBUILD = (
    "Install a C++20 compiler and Python's headers (on Debian: apt install g++ python3-dev), then "
    "reinstall mtplxd with no cache (in a clone: uv sync --no-cache --reinstall-package mtplxd)."
)
_PROOF_TOLERANCE = 0.03  # of the largest result; rounding inputs to 8 bits comes to about 0.01

log = structlog.get_logger()


def native() -> Any:
    """The extension. Call it only when `unavailable_reason()` is None."""
    return _loaded()[0]


def variant() -> str:
    return _loaded()[1]


@cache
def _loaded() -> tuple[Any, str]:
    module = importlib.import_module("mtplxd.cpu._native")
    name = _proven_variant(module)
    module.configure(name, threads())
    heap.mapped_bytes = module.mapped_bytes
    return module, name


def _proven_variant(module: Any) -> str:
    """The fastest variant that agrees with the portable one, as this compiler built them."""
    *faster, portable = map(str, module.variants())
    # A mismatched nanobind imports well, and fails here, on the first array.
    expected = _trial_results(module, portable)
    for name in faster:
        pairs = zip(_trial_results(module, name), expected, strict=True)
        if all(abs(a - b).max() <= _PROOF_TOLERANCE * abs(b).max() for a, b in pairs):
            return name
        log.warning(f"the {name} kernels compute wrongly here, so slower ones are used")
    return portable


def _trial_results(module: Any, name: str) -> list[Any]:
    module.configure(name, 1)
    with mx.stream(mx.Device(mx.cpu)):
        x = mx.sin(mx.arange(16 * 512.0).square()).reshape(16, 512)
        heads = x.reshape(1, 2, 64, 64)
        results = [module.silu(x), module.attention(heads, heads, heads, 0.1, None)]
        for bits, rows in product((4, 8), (x, x[:, :64])):  # A narrow matrix has other kernels.
            weights = module.Weights(*mx.quantize(rows, 64, bits), None, bits)
            results += [weights.matmul(rows[:count]) for count in (1, 16)]
        return [np.array(each) for each in results]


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
