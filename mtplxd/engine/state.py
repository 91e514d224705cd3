"""What the trunk and the head remember of one text, kept in step."""

from dataclasses import dataclass

import mlx.core as mx

from mtplxd.models.protocols import HeadState, LoadedModel, TrunkCache


@dataclass(frozen=True)
class ModelState:
    cache: TrunkCache
    head: HeadState | None

    @classmethod
    def empty(cls, model: LoadedModel) -> "ModelState":
        return cls(model.trunk.new_cache(), model.head.new_state() if model.head else None)

    @property
    def length(self) -> int:
        """The number of tokens that the trunk has read."""
        return self.cache.offset

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes + (self.head.nbytes if self.head else 0)

    def arrays(self) -> list[mx.array]:
        return [*self.cache.arrays(), *self.head.arrays()] if self.head else self.cache.arrays()

    def copy(self, length: int | None = None) -> "ModelState":
        return ModelState(self.cache.copy(length), self.head.copy(length) if self.head else None)

    def keep(self, tokens: mx.array, hidden: mx.array, rows: int) -> None:
        """Keep the first `rows` rows of the reversible pass that read `tokens`."""
        dropped = tokens.size - rows
        self.cache.rollback(dropped)
        if dropped:
            tokens, hidden = tokens[:rows], hidden[:rows]
        self.observe(tokens, hidden)

    def observe(self, tokens: mx.array, hidden: mx.array) -> None:
        """Show the head tokens that the trunk has read for good."""
        if self.head:
            self.head.observe(tokens, hidden)
