"""Which of MLX's back ends this process computes on, and how it is set up for decoding."""

import os
from importlib.metadata import version

import mlx.core as mx
import structlog

from mtplxd import cpu
from mtplxd.paths import state_dir
from mtplxd.schema.model import Backend

log = structlog.get_logger()


def backend() -> Backend:
    if mx.default_device().type == mx.gpu:
        return "metal" if mx.metal.is_available() else "cuda"
    return "cpu-native" if cpu.active() else "cpu-stock"


def prepare(device: Backend) -> None:
    """Call this before a thread's first operation: MLX reads its variables only once."""
    if device == "cpu-stock":
        log.warning("running on MLX's slow stock CPU kernels", reason=cpu.unavailable_reason())
        # Each compiled function would cost a run of g++, and fail if that is broken.
        mx.disable_compile()
    elif device == "cuda":
        # cuDNN builds a plan for each length of context, so every drafted round would need one.
        os.environ.setdefault("MLX_CUDA_USE_CUDNN_SDPA", "0")
        # Prompts come in every length, and MLX raises once too many shapes have missed its caches.
        os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")
        # Kernels take minutes to compile, and a restart may empty the temporary folder.
        os.environ.setdefault("MLX_PTX_CACHE_DIR", str(state_dir() / "kernels" / version("mlx")))
