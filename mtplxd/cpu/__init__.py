"""Native, threaded kernels for MLX on a Linux CPU, and the layers that call them."""

from mtplxd.cpu.blocks import FusedBlocks, fuse, may_fuse
from mtplxd.cpu.layers import (
    accelerate,
    can_tile,
    class_name,
    shortlist,
    tile,
    unsupported_matrices,
)
from mtplxd.cpu.library import (
    active,
    describe,
    native,
    unavailable_reason,
    use_fast_blas,
    variant,
)

__all__ = [
    "FusedBlocks",
    "accelerate",
    "active",
    "can_tile",
    "class_name",
    "describe",
    "fuse",
    "may_fuse",
    "native",
    "shortlist",
    "tile",
    "unavailable_reason",
    "unsupported_matrices",
    "use_fast_blas",
    "variant",
]
