"""The back end that this process computes on, and all that depends on which it is."""

import os
from dataclasses import dataclass
from importlib.metadata import version
from math import inf

import mlx.core as mx
import structlog

from mtplxd import cpu
from mtplxd.checkpoints import hub
from mtplxd.host.hardware import total_memory
from mtplxd.models.operations import GpuOperations, MetalOperations, NativeOperations, Operations
from mtplxd.paths import state_dir
from mtplxd.schema.model import Backend as BackendName

log = structlog.get_logger()


@dataclass(frozen=True)
class Backend:
    """A device and its kernels: Metal, CUDA, or a CPU with or without the native ones."""

    name: BackendName
    operations: Operations
    # A prefill chunk is a multiple of the first, below which rows get dearer. The second bounds
    # its activations: without cuDNN, attention on CUDA holds all of a chunk's scores.
    least_chunk: int
    most_chunk: int
    # The bits to which `quantize=auto` cuts a target. Stock MLX on a CPU is faster without.
    target_bits: int | None = None
    # The least active parameters of a target for which the general drafter may pay. On a GPU its
    # many small kernels cost more than its size suggests.
    least_to_draft_for: float = 2.5e9
    memory_key: str | None = None  # in `mx.device_info()`, for a device with a limit of its own
    pool_bytes: int = 2**26  # of freed buffers that MLX may keep
    compiles_kernels: bool = False  # at first use, which takes minutes

    @property
    def native(self) -> bool:
        return isinstance(self.operations, NativeOperations)

    @property
    def on_gpu(self) -> bool:
        return isinstance(self.operations, GpuOperations)

    def capacity(self) -> int:
        """The bytes of memory that the device offers."""
        return int(mx.device_info().get(self.memory_key or "") or total_memory())

    def prepare(self) -> None:
        """Call this before a thread's first operation: MLX reads its variables only once."""
        if self is CPU_STOCK:
            log.warning("running on MLX's slow stock CPU kernels", reason=cpu.unavailable_reason())
        elif self is CUDA:
            # cuDNN builds a plan for each length of context, so every drafted round would need one.
            os.environ.setdefault("MLX_CUDA_USE_CUDNN_SDPA", "0")
            # Prompts come in every length, and MLX raises once too many shapes miss its caches.
            os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")
            # Kernels take minutes to compile, and a restart may empty the temporary folder.
            kernels = state_dir() / "kernels" / version("mlx")
            os.environ.setdefault("MLX_PTX_CACHE_DIR", str(kernels))

    def limit_memory(self) -> None:
        """Bound the pool of freed buffers, and on a Mac keep the weights from being paged out."""
        capacity = self.capacity()
        mx.set_cache_limit(min(capacity // 16, self.pool_bytes))
        if self is METAL:
            mx.set_wired_limit(capacity)


METAL = Backend(
    "metal",
    MetalOperations(),
    least_chunk=256,
    most_chunk=2048,
    memory_key="max_recommended_working_set_size",
    pool_bytes=2**31,
)
CUDA = Backend(
    "cuda",
    GpuOperations(),
    least_chunk=256,
    most_chunk=512,
    memory_key="total_memory",
    pool_bytes=2**31,
    compiles_kernels=True,
)
CPU_NATIVE = Backend(
    "cpu-native",
    NativeOperations(),
    least_chunk=24,
    most_chunk=240,
    target_bits=8,
    least_to_draft_for=1e9,
)
CPU_STOCK = Backend("cpu-stock", Operations(), least_chunk=8, most_chunk=64, least_to_draft_for=inf)


def current_backend() -> Backend:
    if mx.default_device().type == mx.gpu:
        return METAL if mx.metal.is_available() else CUDA
    return CPU_NATIVE if cpu.active() else CPU_STOCK


def default_model() -> str:
    return hub.GPU_MODEL if current_backend().on_gpu else hub.CPU_MODEL
