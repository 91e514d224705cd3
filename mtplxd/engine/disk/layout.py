"""What of a model's states goes to the disk. Saving and restoring must agree on it."""

from dataclasses import dataclass
from typing import Self

from mtplxd.models.protocols import LoadedModel

_PIECE_BYTES = 2**24  # The engine's thread copies a piece in a few milliseconds.
_LEAST_ROWS, _MOST_ROWS = 16, 1024
_LONG_TEXT = 2**16  # tokens, past any window


@dataclass(frozen=True)
class Layout:
    has_snapshots: bool  # If not, the rows of any prefix make a state.
    stores_drafter: bool  # whether the drafter's cache is stored
    needs_drafter: bool  # whether a state is useless without that
    piece_rows: int

    @classmethod
    def of(cls, model: LoadedModel) -> Self:
        drafter = model.drafter.new_state() if model.drafter else None
        cache = drafter.cache if drafter else None
        has_snapshots = not model.trunk.new_cache().can_cut
        growth = model.trunk.cache_bytes(2 * _LONG_TEXT) - model.trunk.cache_bytes(_LONG_TEXT)
        rows = _PIECE_BYTES * _LONG_TEXT // max(growth, 1)
        return cls(
            has_snapshots,
            stores_drafter=cache is not None and (cache.can_cut or has_snapshots),
            needs_drafter=bool(drafter and cache and not drafter.can_catch_up),
            piece_rows=min(max(rows, _LEAST_ROWS), _MOST_ROWS),
        )
