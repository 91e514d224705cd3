"""Which of MLX's back ends this process computes on."""

import mlx.core as mx

from mtplxd import cpu
from mtplxd.schema.model import Backend


def backend() -> Backend:
    if mx.default_device().type == mx.gpu:
        return "metal" if mx.metal.is_available() else "cuda"
    return "cpu-native" if cpu.active() else "cpu-stock"
