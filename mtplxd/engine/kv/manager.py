"""The KV cache manager: which earlier cache a sequence starts from, and which it leaves behind."""

from bisect import insort
from collections.abc import Callable, Iterator

import numpy as np

from mtplxd.engine.kv.cache_pool import CachePool
from mtplxd.engine.kv.disk.cache import DiskCache, Restore
from mtplxd.engine.kv.prefix_cache import (
    Entry,
    Hit,
    PrefixCache,
    Tokens,
    shared_length,
    snapshot_lengths,
)
from mtplxd.engine.sequence import SequenceState
from mtplxd.schema.model import MAX_ROUND_TOKENS
from mtplxd.settings import Settings

_WORTH_WAITING_FOR = 64  # tokens of a prompt that another sequence is about to prefill


class KVCacheManager:
    """Finds reusable caches in the prefix cache, on the disk and in running sequences.

    `RequestQueues` keeps `running` and the prefix budget. `size` is a cache's bytes by length.
    """

    def __init__(
        self,
        caches: CachePool,
        running: list[SequenceState],
        size: Callable[[int], int],
        numbers: Iterator[int],
    ) -> None:
        self.prefixes = PrefixCache(caches.free, is_trimmable=caches.is_trimmable)
        self.disk: DiskCache | None = None
        self._caches, self._running, self._size, self._numbers = caches, running, size, numbers

    def look_up(self, sequence: SequenceState) -> Hit:
        if (tokens := _reusable(sequence)) is None:
            return Hit(None, 0, 0)
        client = sequence.request.client
        running = [
            Entry(other.number, other.prompt[: other.num_computed_tokens], 0, client)
            for other in self._sharers(client)
        ]
        return self.prefixes.lookup(client, tokens, running)

    def look_on_disk(self, sequence: SequenceState, hit: Hit, settings: Settings) -> Restore | None:
        tokens = _reusable(sequence) if self.disk and settings.prefix_cache_bytes != 0 else None
        if self.disk is None or tokens is None:
            return None
        client = sequence.request.client
        return self.disk.find(client, tokens, hit.length, with_drafter=sequence.drafter_fits)

    def waits_for_another(self, sequence: SequenceState, hit: Hit) -> bool:
        """Whether a running sequence is about to prefill much of this one's prompt."""
        request, length = sequence.request, len(sequence.prompt)
        for other in [] if request.on_prompt else self._sharers(request.client):
            if other.num_output_tokens or other.request.priority > request.priority:
                continue
            shared = shared_length(sequence.prompt, other.prompt)
            usable, twins = (
                min(shared, length - 1, len(other.prompt) - 1),
                shared == length == len(other.prompt),
            )
            if usable - hit.length < (1 if twins else _WORTH_WAITING_FOR):
                continue
            if self.prefixes.is_trimmable:
                if other.num_computed_tokens < shared:
                    return True
            elif other.num_computed_tokens < usable and self._size(usable) <= self.prefixes.budget:
                if usable not in other.snapshots:
                    insort(other.snapshots, usable)
                return True
        return False

    def allocate(self, sequence: SequenceState, hit: Hit) -> None:
        entry, number, capacity = hit.entry, sequence.number, len(sequence.token_ids)
        cached = entry is not None and self.prefixes.touch(entry)
        if entry is None:
            self._caches.create(number, capacity)
        else:
            # Without memory for both, the entry becomes the sequence's cache.
            consume = cached and self.prefixes.nbytes > self.prefixes.budget
            try:
                self._caches.fork(entry.cache, number, hit.length, capacity, consume=consume)
            finally:
                if consume:
                    self.prefixes.remove(entry)
        sequence.num_computed_tokens = hit.length

    def schedule_snapshots(self, sequence: SequenceState, start: int, shared: int) -> None:
        """Choose snapshots past `start`. An earlier prompt has the first `shared` tokens too."""
        length, budget = len(sequence.prompt), self.prefixes.budget
        sequence.snapshots = []
        if self.prefixes.is_trimmable:
            return
        boundaries = sequence.boundaries
        lengths = snapshot_lengths(length, boundaries, shared)
        # With memory for few copies, later ones would evict the one that the next turn needs.
        if boundaries and 3 * self._size(length) > budget:
            lengths, sequence.caches_end = {boundaries[-1]}, False
        wanted = (each for each in lengths if start < each < length)
        sequence.snapshots = sorted(each for each in wanted if self._size(each) <= budget)

    def take_snapshot(self, sequence: SequenceState) -> None:
        """Copy a sequence's cache to the prefix cache, if it has reached a length for that."""
        length = sequence.num_computed_tokens
        if not sequence.snapshots or sequence.snapshots[0] != length:
            return
        del sequence.snapshots[0]
        if self._size(length) <= self.prefixes.budget:
            self.prefixes.evict_for(self._size(length))
            number = next(self._numbers)
            self._caches.fork(sequence.number, number, length, capacity=0)
            self._store(number, sequence)

    def free(self, sequence: SequenceState) -> None:
        """Make an ended sequence's cache an entry, if it holds anything new, or else free it."""
        number, length = sequence.number, sequence.num_computed_tokens
        is_new = length > sequence.usage.prompt_tokens_details.cached_tokens
        wanted = sequence.caches_end or sequence.snapshots
        if not (is_new and wanted) or sequence.error:
            return self._caches.free(number)
        if (
            sequence.num_uncomputed_tokens > MAX_ROUND_TOKENS
        ):  # Its cache is sized for the whole prompt.
            number = next(self._numbers)
            self._caches.fork(sequence.number, number, length, 0, consume=True)
        return self._store(number, sequence)

    def _store(self, number: int, sequence: SequenceState) -> None:
        tokens = np.asarray(sequence.token_ids[: sequence.num_computed_tokens], np.int32)
        try:
            entry = Entry(number, tokens, self._caches.evaluate(number), sequence.request.client)
            self.prefixes.store(entry)
        except BaseException:
            self._caches.free(number)
            raise
        if self.disk:
            self.disk.saver.note(entry, sequence, is_last=sequence not in self._running)

    def _sharers(self, client: str) -> list[SequenceState]:
        """The running sequences whose work a client's other requests may start from."""
        running = self._running if self.prefixes.budget else []
        return [each for each in running if each.request.client == client and not each.has_ended]


def _reusable(sequence: SequenceState) -> Tokens | None:
    """The tokens to find a cache for, or None if all must be computed anew."""
    request = sequence.request
    if request.on_prompt and not sequence.num_output_tokens:
        return None
    # A resumed sequence must prefill a token first: a trimmed MTP head has no row to draft from.
    return np.asarray(
        sequence.token_ids[:-1] if sequence.num_output_tokens else sequence.token_ids, np.int32
    )
