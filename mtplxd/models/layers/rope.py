"""The rotary embedding that takes the place of mlx-lm's."""

import math

import mlx.core as mx
import mlx.nn as nn

from mtplxd.checkpoints.rope import Rotation


class Rope(nn.Module):
    """A rotation of each head's first `dims` channels, at fixed frequencies."""

    def __init__(self, rotation: Rotation, dims: int, traditional: bool = False) -> None:
        super().__init__()
        self.dims, self.traditional, self.mscale = dims, traditional, rotation.scale
        self._rotation = rotation
        # The underscore keeps it out of the parameters.
        self._periods = mx.array([1 / each if each else math.inf for each in self.frequencies()])

    def frequencies(self) -> list[float]:
        return self._rotation.frequencies(self.dims)

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        """`offset` is the first position, or one for each entry of the batch axis."""
        if self.mscale != 1:
            is_rotated = mx.arange(x.shape[-1]) < self.dims
            x = (
                x * self.mscale
                if self.dims == x.shape[-1]
                else mx.where(is_rotated, x * self.mscale, x)
            )
        return mx.fast.rope(
            x,
            self.dims,
            traditional=self.traditional,
            base=None,
            scale=1.0,
            offset=offset,
            freqs=self._periods,
        )
