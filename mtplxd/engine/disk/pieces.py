"""MLX's arrays as plain ones that other threads may read and write, and back."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mtplxd.engine.disk.records import Piece

# NumPy has no bfloat16, so every array travels as whole numbers of its own width.
_OF_WIDTH = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}


def pack(**groups: Sequence[mx.array]) -> Piece:
    plain = {}
    for group, arrays in groups.items():
        for index, array in enumerate(arrays):
            dtype = str(array.dtype).rpartition(".")[2]
            plain[f"{group} {index} {dtype}"] = array.view(_OF_WIDTH[array.itemsize])
    mx.eval(plain)
    return {name: np.array(array, order="C") for name, array in plain.items()}


def unpack(piece: Piece, group: str, rows: slice | None = None) -> list[mx.array]:
    arrays = []
    for name, plain in piece.items():
        own_group, _, dtype = name.split()
        if own_group == group:
            array = mx.array(plain if rows is None else plain[rows])
            arrays.append(array.view(mx.bool_ if dtype == "bool" else getattr(mx, dtype)))
    return arrays
