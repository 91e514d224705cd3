"""The scheduler's queues: which sequences wait and which run, and the memory that they hold."""

from collections.abc import Iterator
from functools import lru_cache
from math import inf
from time import perf_counter

from mtplxd.engine.kv import memory
from mtplxd.engine.kv.cache_pool import CachePool
from mtplxd.engine.kv.disk.cache import Restore, RestoreError
from mtplxd.engine.kv.manager import KVCacheManager
from mtplxd.engine.kv.prefix_cache import Hit
from mtplxd.engine.runner.images import ImageEncoder
from mtplxd.engine.sequence import SequenceState
from mtplxd.errors import RequestError
from mtplxd.models.protocols import LoadedModel
from mtplxd.settings import Settings

_RUNNING_REQUESTS = 16
_IMAGE_BYTES = 2**29  # of encoded images that no running request needs
_PATIENCE_SECONDS = 30.0  # after which a request goes before all newer ones, whatever its priority
_DISK_SECONDS = 0.02  # between looks at new requests, while there is nothing to do but restore


def max_running(settings: Settings) -> int:
    return settings.max_running_requests or _RUNNING_REQUESTS


class RequestQueues:
    """The waiting and the running sequences of one model."""

    def __init__(
        self,
        caches: CachePool,
        plan: memory.MemoryPlan,
        model: LoadedModel,
        numbers: Iterator[int],
        images: ImageEncoder | None = None,
    ) -> None:
        whole_size = lru_cache(maxsize=256)(model.cache_bytes)

        def size(tokens: int) -> int:
            """A sequence too long for both caches goes without its draft model."""
            whole = whole_size(tokens)
            return whole if whole <= plan.cache_bytes else model.least_bytes(tokens)

        self.waiting: list[SequenceState] = []
        self.running: list[SequenceState] = []
        self.kv = KVCacheManager(caches, self.running, size, numbers)
        self.restoring: dict[SequenceState, Restore] = {}  # running, but not yet fit for a step
        self._caches = caches
        self._plan, self._images = plan, images
        self._spare_image_bytes = 0
        self._size, self._whole_size = size, whole_size
        self._prefix_ceiling = plan.most_cache_bytes  # lower while the machine is short of memory

    def startable(self, settings: Settings) -> Iterator[tuple[SequenceState, Hit]]:
        """The sequences that may start now. Each must be passed to `start` before the next."""
        now = perf_counter()
        for sequence in sorted(self.waiting, key=lambda each: _place_in_queue(each, now)):
            if len(self.running) >= max_running(settings):
                return
            if self.running and self._held(sequence) > self._plan.cache_bytes:
                return  # It stays first in the queue, since smaller ones could starve it.
            self.fit_prefixes(settings)  # its budget is a live setting
            hit = self.kv.look_up(sequence)
            if not self.kv.waits_for_another(sequence, hit):
                yield sequence, hit

    def start(self, sequence: SequenceState, hit: Hit, settings: Settings) -> None:
        """Give a sequence its memory and its cache."""
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._reserve(sequence)
        if restore := self.kv.look_on_disk(sequence, hit, settings):
            self.restoring[sequence], hit = restore, Hit(None, 0, hit.shared)
        self.kv.allocate(sequence, hit)
        self._release_drafter(sequence)
        if sequence.images_left and not restore:
            self._require_memory_for_images(sequence)
        self.fit_prefixes(settings)
        self._caches[sequence.number].target.reserve(len(sequence.token_ids))
        self.kv.schedule_snapshots(sequence, restore.length if restore else hit.length, hit.shared)

    def restore(self) -> SequenceState | None:
        """Go on with the oldest restore, and return its sequence if its cache is now whole."""
        sequence, restore = next(iter(self.restoring.items()))
        patience = _DISK_SECONDS if len(self.restoring) == len(self.running) else 0.0
        try:
            if not restore.advance(self._caches[sequence.number], patience):
                return None
        except RestoreError:
            self.preempt(sequence)  # It starts again from what is left.
            return None
        del self.restoring[sequence]
        sequence.num_computed_tokens = restore.length
        # Sequences that wait for this one may have asked for snapshots.
        sequence.snapshots = [each for each in sequence.snapshots if each > restore.length]
        return sequence

    def grow(self, settings: Settings) -> None:
        """Set memory aside for the next step. If there is none, preempt the least urgent."""
        for sequence in [each for each in self.running if each.needs_more_memory]:
            if sequence in self.running:
                self._reserve(sequence)
            while len(self.running) > 1 and self._held() > self._plan.cache_bytes:
                self.preempt(max(self.running, key=_urgency))
            self.fit_prefixes(settings)

    def may_change(self, settings: Settings) -> bool:
        """Whether a waiting sequence might start, or has ended."""
        has_room = len(self.running) < max_running(settings)
        return any(has_room or sequence.has_ended for sequence in self.waiting)

    def demand(self) -> tuple[int, int]:
        """The bytes that are set aside, and the most tokens that one sequence needs."""
        lengths = [_tokens_to_reserve(each) for each in self.waiting if not each.has_ended]
        for each in self.running:
            if not each.has_ended:
                lengths.append(
                    _tokens_to_reserve(each) if each.needs_more_memory else each.reserved_tokens
                )
        return self._held(), max(lengths, default=0)

    def preempt(self, sequence: SequenceState) -> None:
        """Free a sequence's cache. The sequence waits, prefills again and goes on as before."""
        self.kv.prefixes.resize(self.kv.prefixes.budget)  # to measure the blocks that it has grown
        self.running.remove(sequence)
        self.restoring.pop(sequence, None)
        self.waiting.append(sequence)
        self._caches.free(sequence.number)
        sequence.num_computed_tokens, sequence.waiting_since = 0, perf_counter()

    def retire(self, sequence: SequenceState, settings: Settings) -> None:
        """Remove an ended sequence, and offer its cache to the prefix cache."""
        if sequence in self.waiting:
            return self.waiting.remove(sequence)
        self.running.remove(sequence)
        self.restoring.pop(sequence, None)
        self.kv.free(sequence, self._prefix_budget(settings))  # Its memory can become an entry.
        return self.fit_prefixes(settings)

    def check_machine(self, settings: Settings) -> None:
        """Running sequences come first, then the rest of the machine, then the prefix cache."""
        shortage = memory.shortage()
        self._prefix_ceiling = (
            self.kv.prefixes.nbytes - shortage if shortage else self._plan.most_cache_bytes
        )
        self.fit_prefixes(settings)
        if shortage:
            memory.release_pool()

    def fit_prefixes(self, settings: Settings) -> None:
        if self._images:
            left = min(self._plan.cache_bytes - self._held(), self._prefix_ceiling)
            needed = {key for each in self.running for key in each.images_left}
            self._spare_image_bytes = self._images.fit(needed, left, min(left // 8, _IMAGE_BYTES))
        self.kv.prefixes.resize(self._prefix_budget(settings))

    def _prefix_budget(self, settings: Settings) -> int:
        left = self._plan.cache_bytes - self._held() - self._spare_image_bytes
        left = min(left, self._prefix_ceiling)
        cap = settings.prefix_cache_bytes
        return left if cap is None else min(cap, left)

    def _held(self, *joining: SequenceState) -> int:
        """The bytes that are set aside, or would be if these sequences ran too."""
        held = sum(sequence.reserved_bytes for sequence in self.running)
        held += sum(self._size(_tokens_to_reserve(sequence)) for sequence in joining)
        return held + self._image_bytes([*self.running, *joining])

    def _image_bytes(self, sequences: list[SequenceState]) -> int:
        if not self._images:
            return 0
        images = {key: image for each in sequences for key, image in each.images_left.items()}
        return self._images.bytes_for(images.values())

    def _require_memory_for_images(self, sequence: SequenceState) -> None:
        if sequence.reserved_bytes + self._image_bytes([sequence]) > self._plan.most_cache_bytes:
            raise RequestError(
                "this machine lacks the memory for this prompt with its images; send fewer or "
                "smaller ones, lower max_image_tokens, or use a smaller model",
                code="context_length_exceeded",
            )

    def _reserve(self, sequence: SequenceState) -> None:
        sequence.reserved_tokens = tokens = _tokens_to_reserve(sequence)
        sequence.reserved_bytes = self._size(tokens)
        sequence.drafter_fits = sequence.reserved_bytes == self._whole_size(tokens)
        self._release_drafter(sequence)

    def _release_drafter(self, sequence: SequenceState) -> None:
        if not sequence.drafter_fits:
            self._caches.release_drafter(sequence.number)


def _tokens_to_reserve(sequence: SequenceState) -> int:
    return memory.tokens_to_reserve(len(sequence.token_ids), sequence.remaining)


def _urgency(sequence: SequenceState) -> tuple[float, int]:
    """Lower goes first."""
    return sequence.request.priority, sequence.number


def _place_in_queue(sequence: SequenceState, now: float) -> tuple[float, int]:
    is_overdue = now - sequence.waiting_since > _PATIENCE_SECONDS
    return (-inf, sequence.number) if is_overdue else _urgency(sequence)
