"""What of a model's caches goes to the disk, and MLX's arrays as NumPy's and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import mlx.core as mx
import numpy as np

from mtplxd.engine.kv.disk.records import Piece
from mtplxd.models.protocols import LoadedModel

_PIECE_BYTES = 2**24  # The engine's thread copies a piece in a few milliseconds.
_LEAST_ROWS, _MOST_ROWS = 16, 1024
_LONG_TEXT = 2**16  # tokens, past any window


@dataclass(frozen=True)
class Layout:
    """The parts of a model's caches that are stored. Saving and restoring must agree on them."""

    has_snapshots: bool  # If not, the rows of any prefix make a cache.
    stores_drafter: bool  # whether the drafter's cache is stored
    needs_drafter: bool  # whether a cache is useless without that
    piece_rows: int

    @classmethod
    def of(cls, model: LoadedModel) -> Self:
        drafter = model.drafter.new_state() if model.drafter else None
        cache = drafter.cache if drafter and drafter.has_target_rows else None
        has_snapshots = not model.target.new_cache().is_trimmable
        growth = model.target.cache_bytes(2 * _LONG_TEXT) - model.target.cache_bytes(_LONG_TEXT)
        rows = _PIECE_BYTES * _LONG_TEXT // max(growth, 1)
        return cls(
            has_snapshots,
            stores_drafter=cache is not None and (cache.is_trimmable or has_snapshots),
            needs_drafter=bool(drafter and cache and not drafter.can_catch_up),
            piece_rows=min(max(rows, _LEAST_ROWS), _MOST_ROWS),
        )


# NumPy has no bfloat16, so every array travels as whole numbers of its own width.
_OF_WIDTH = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}


def pack(**groups: Sequence[mx.array]) -> Piece:
    """Named groups of arrays, as plain ones that another thread may write."""
    plain = {}
    for group, arrays in groups.items():
        for index, array in enumerate(arrays):
            dtype = str(array.dtype).rpartition(".")[2]
            plain[f"{group} {index:05} {dtype}"] = array.view(_OF_WIDTH[array.itemsize])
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
