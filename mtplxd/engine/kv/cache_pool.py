"""The caches of all sequences and prefix cache entries. The scheduler knows each by its number."""

from dataclasses import dataclass

import mlx.core as mx

from mtplxd.models.protocols import Cache, DrafterState, LoadedModel

Blocks = dict[int, int]  # the bytes of each block of memory, by its address


@dataclass(frozen=True)
class SequenceCache:
    """What the target and the drafter hold of one sequence."""

    target: Cache
    drafter: DrafterState | None

    @property
    def nbytes(self) -> int:
        return self.target.nbytes + (self.drafter.nbytes if self.drafter else 0)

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

    def create(self, number: int) -> None:
        cache, drafter = self._model.target.new_cache(), self._model.drafter
        self._caches[number] = SequenceCache(cache, drafter.new_state() if drafter else None)

    def fork(self, source: int, number: int, length: int) -> None:
        """Add a copy of a cache's first `length` tokens, which shares what memory it can."""
        cache = self._caches[source]
        trimmed = None if length == cache.target.offset else length
        drafter = cache.drafter.copy(trimmed) if cache.drafter else None
        self._caches[number] = SequenceCache(cache.target.copy(trimmed), drafter)

    def shrink(self, number: int) -> None:
        """Leave a new copy with no more memory than its tokens need."""
        whole = self._caches[number]
        for cache in filter(None, [whole.target, whole.drafter.cache if whole.drafter else None]):
            cache.reserve(cache.offset)

    def evaluate(self, number: int) -> Blocks:
        """Evaluate a cache that is to be left alone. What it cannot share is one block more."""
        cache, shared = self._caches[number], self.shared_blocks(number)
        mx.eval(cache.arrays())
        return shared | {-number: cache.nbytes - sum(shared.values())}

    def shared_blocks(self, number: int, *, writing: bool = False) -> Blocks:
        if (cache := self._caches.get(number)) is None:
            return {}
        drafter = cache.drafter.shared_blocks(writing=writing) if cache.drafter else {}
        return cache.target.shared_blocks(writing=writing) | drafter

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
