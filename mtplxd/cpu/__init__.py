"""Native, threaded kernels for MLX on a Linux CPU, and the layers that call them."""

from mtplxd.cpu.blocks import FusedBlocks as FusedBlocks
from mtplxd.cpu.blocks import fuse as fuse
from mtplxd.cpu.blocks import may_fuse as may_fuse
from mtplxd.cpu.layers import accelerate as accelerate
from mtplxd.cpu.layers import can_tile as can_tile
from mtplxd.cpu.layers import class_name as class_name
from mtplxd.cpu.layers import shortlist as shortlist
from mtplxd.cpu.layers import tile as tile
from mtplxd.cpu.layers import unsupported_matrices as unsupported_matrices
from mtplxd.cpu.library import active as active
from mtplxd.cpu.library import describe as describe
from mtplxd.cpu.library import native as native
from mtplxd.cpu.library import unavailable_reason as unavailable_reason
from mtplxd.cpu.library import use_fast_blas as use_fast_blas
from mtplxd.cpu.library import variant as variant
