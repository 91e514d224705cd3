"""Native, threaded kernels for MLX on a Linux CPU, and the layers that call them."""

from mtplxd.cpu.blas import use_fast_blas
from mtplxd.cpu.blocks import FusedBlocks, fuse
from mtplxd.cpu.layers import accelerate, shortlist
from mtplxd.cpu.library import active, describe, sample, softmax, unavailable_reason
from mtplxd.cpu.routing import operations

__all__ = [
    "FusedBlocks",
    "accelerate",
    "active",
    "describe",
    "fuse",
    "operations",
    "sample",
    "shortlist",
    "softmax",
    "unavailable_reason",
    "use_fast_blas",
]
