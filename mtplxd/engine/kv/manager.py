"""The KV cache manager: which earlier cache a sequence starts from, and which it leaves behind."""

from bisect import bisect_right, insort
from collections.abc import Callable, Iterator
from functools import partial

from mtplxd.engine.kv.cache_pool import Blocks, CachePool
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
        # No method, as a cycle would leave the caches for any thread's garbage collection to free.
        self._blocks_in_use = in_use = partial(_blocks_in_use, caches, running)
        self.prefixes = PrefixCache(caches.free, in_use, is_trimmable=caches.is_trimmable)
        self.disk: DiskCache | None = None
        self._caches, self._running, self._size, self._numbers = caches, running, size, numbers

    def look_up(self, sequence: SequenceState) -> Hit:
        if (tokens := _reusable(sequence)) is None:
            return Hit(None, 0, 0)
        client = sequence.request.client
        running = [
            Entry(other.number, other.prompt[: other.num_computed_tokens], client)
            for other in self._sharers(client)
        ]
        return self.prefixes.lookup(client, tokens, running)

    def look_on_disk(self, sequence: SequenceState, hit: Hit, settings: Settings) -> Restore | None:
        tokens = _reusable(sequence) if self.disk and settings.prefix_cache_bytes != 0 else None
        if self.disk is None or tokens is None:
            return None
        client = sequence.request.client
        return self.disk.find(
            client, tokens, hit.length, sequence.token_ids, with_drafter=sequence.drafter_fits
        )

    def waits_for_another(self, sequence: SequenceState, hit: Hit) -> bool:
        """Whether a running sequence is about to prefill much of this one's prompt."""
        request, length = sequence.request, len(sequence.prompt)
        for other in [] if request.on_prompt else self._sharers(request.client):
            if other.num_output_tokens or other.request.priority > request.priority:
                continue
            shared = shared_length(sequence.prompt, other.prompt)
            usable = min(shared, length - 1, len(other.prompt) - 1)
            twins = shared == length == len(other.prompt)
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
        """Start a sequence's cache. It takes no memory of its own until the prefixes are fitted."""
        if hit.entry is None:
            self._caches.create(sequence.number)
        else:
            self.prefixes.touch(hit.entry)
            self._caches.fork(hit.entry.cache, sequence.number, hit.length)
        self.prefixes.remove_outdated(sequence.request.client, sequence.prompt, sequence.anchor)
        sequence.num_computed_tokens = hit.length

    def schedule_snapshots(self, sequence: SequenceState, start: int, shared: int) -> None:
        """Choose snapshots past `start`. An earlier prompt has the first `shared` tokens too."""
        length, sequence.snapshots = len(sequence.prompt), []
        if self.prefixes.budget and not self.prefixes.is_trimmable:
            lengths = snapshot_lengths(length, sequence.boundaries, shared)
            for image in sequence.request.images[-1:]:
                lengths.add(image.stop)  # for another question about it
            for run in sequence.whole_runs:
                lengths.difference_update(run[1:])
            sequence.snapshots = sorted(each for each in lengths if start < each < length)

    def take_snapshot(self, sequence: SequenceState) -> None:
        """Copy a sequence's cache to the prefix cache, if it has reached a length for that."""
        length = sequence.num_computed_tokens
        if not sequence.snapshots or sequence.snapshots[0] != length:
            return
        del sequence.snapshots[0]
        shared = self._caches.shared_blocks(sequence.number)
        nbytes = self._caches[sequence.number].nbytes - sum(shared.values())
        if nbytes > self.prefixes.budget:
            return
        # With memory for few copies, later ones would evict the one that the next turn needs.
        if [length] == sequence.boundaries[-1:] and 3 * nbytes > self.prefixes.budget:
            sequence.snapshots, sequence.caches_end = [], False
        self._caches.fork(sequence.number, number := next(self._numbers), length)
        self._store(number, sequence, length)

    def free(self, sequence: SequenceState, budget: int) -> None:
        """Make an entry of what `budget` allows of an ended sequence's cache, and free the rest."""
        source, length = sequence.number, sequence.num_computed_tokens
        self.prefixes.budget = max(budget, 0)
        try:
            if sequence.error or not (length and sequence.caches_end):
                return
            if self._caches[source].nbytes > budget:
                length = max(bisect_right(range(length + 1), budget, key=self._size) - 1, 0)
                if not self.prefixes.is_trimmable:
                    start = sequence.tokens(length + 1)
                    entry, length, _ = self.prefixes.lookup(sequence.request.client, start)
                    source = entry.cache if entry else source
            if length:
                self._caches.fork(source, number := next(self._numbers), length)
                self._caches.free(sequence.number)
                self._store(number, sequence, length)
        finally:
            self._caches.free(sequence.number)

    def remove_entries_in_use(self) -> None:
        """A pass that failed may have spoilt the arrays that its sequences share with entries."""
        in_use = self._blocks_in_use()
        for entry in [each for each in self.prefixes.entries if in_use.keys() & each.blocks]:
            self.prefixes.remove(entry)

    def _store(self, number: int, sequence: SequenceState, length: int) -> None:
        is_last = sequence not in self._running
        try:
            if is_last and len(sequence.token_ids) - length > MAX_ROUND_TOKENS:
                self._caches.shrink(number)  # It was sized for all the tokens.
            client, blocks = sequence.request.client, self._caches.evaluate(number)
            entry = Entry(number, sequence.tokens(length), client, blocks, sequence.anchor)
            self.prefixes.store(entry)
        except BaseException:
            self._caches.free(number)
            raise
        if self.disk:
            self.disk.saver.note(entry, sequence, is_last=is_last)

    def _sharers(self, client: str) -> list[SequenceState]:
        """The running sequences whose work a client's other requests may start from."""
        running = self._running if self.prefixes.budget else []
        return [each for each in running if each.request.client == client and not each.has_ended]


def _blocks_in_use(caches: CachePool, running: list[SequenceState]) -> Blocks:
    blocks: Blocks = {}
    for sequence in running:
        blocks |= caches.shared_blocks(sequence.number, writing=True)
    return blocks


def _reusable(sequence: SequenceState) -> Tokens | None:
    """The tokens to find a cache for, or None if all must be computed anew."""
    request = sequence.request
    if request.on_prompt and not sequence.num_output_tokens:
        return None
    # A resumed sequence must prefill a token first: a trimmed MTP head has no row to draft from.
    return sequence.tokens(len(sequence.token_ids) - bool(sequence.num_output_tokens))
