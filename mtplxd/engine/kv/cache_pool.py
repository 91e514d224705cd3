"""The caches of all sequences and prefix cache entries. The scheduler knows each by its number."""

from dataclasses import dataclass

import mlx.core as mx

from mtplxd.models.protocols import Cache, DrafterState, LoadedModel


@dataclass(frozen=True)
class SequenceCache:
    """What the target and the drafter hold of one sequence."""

    target: Cache
    drafter: DrafterState | None

    def arrays(self) -> list[mx.array]:
        return [*self.target.arrays(), *(self.drafter.arrays() if self.drafter else ())]


class CachePool:
    """The owner of every `SequenceCache` of one model."""

    def __init__(self, model: LoadedModel) -> None:
        self.is_trimmable = model.target.new_cache().is_trimmable
        self._model = model
        self._caches: dict[int, SequenceCache] = {}

    def __getitem__(self, number: int) -> SequenceCache:
        return self._caches[number]

    def create(self, number: int, capacity: int) -> None:
        """Add an empty cache, with space reserved for `capacity` tokens."""
        cache, drafter = self._model.target.new_cache(), self._model.drafter
        cache.reserve(capacity)
        self._caches[number] = SequenceCache(cache, drafter.new_state() if drafter else None)

    def fork(
        self, source: int, number: int, length: int, capacity: int, *, consume: bool = False
    ) -> None:
        """Add a copy of a cache's first `length` tokens. `consume` frees the source on the way."""
        cache = self._caches.pop(source) if consume else self._caches[source]
        trimmed = None if length == cache.target.offset else length
        drafter = cache.drafter.copy(trimmed) if cache.drafter else None
        target = cache.target.copy(trimmed, capacity, consume=consume)
        self._caches[number] = SequenceCache(target, drafter)

    def evaluate(self, number: int) -> int:
        """Evaluate a cache that is to be left alone, and return its size in bytes."""
        cache = self._caches[number]
        mx.eval(cache.arrays())
        return cache.target.nbytes + (cache.drafter.nbytes if cache.drafter else 0)

    def backlog(self, number: int) -> int:
        cache = self._caches.get(number)
        return cache.drafter.backlog if cache and cache.drafter else 0

    def catch_up(self, number: int, tokens: int) -> None:
        """Prefill some of the drafter's backlog, and wait for that."""
        drafter = self._caches[number].drafter
        assert drafter
        drafter.catch_up(tokens)
        mx.eval(drafter.arrays())
        mx.synchronize()

    def release_drafter(self, number: int) -> None:
        if (cache := self._caches.get(number)) and cache.drafter:
            cache.drafter.release()

    def free(self, number: int) -> None:
        self._caches.pop(number, None)
