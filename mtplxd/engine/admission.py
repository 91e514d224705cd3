"""Which sequences run, and the memory that they and the prefix cache hold."""

from collections.abc import Iterator
from functools import lru_cache
from math import inf
from time import perf_counter

from mtplxd.engine import memory
from mtplxd.engine.disk.restoring import Restore, RestoreError
from mtplxd.engine.prefix_cache import Entry, Hit
from mtplxd.engine.reuse import Reuse
from mtplxd.engine.sequence import LONGEST_ROUND, Sequence
from mtplxd.engine.states import States
from mtplxd.models.protocols import LoadedModel
from mtplxd.settings import Settings

_RUNNING_REQUESTS = 16
_PATIENCE_SECONDS = 30.0  # after which a request goes before all newer ones, whatever its priority
_DISK_SECONDS = 0.02  # between looks at new requests, while there is nothing to do but restore


def max_running(settings: Settings) -> int:
    return settings.max_running_requests or _RUNNING_REQUESTS


class Admission:
    def __init__(
        self,
        states: States,
        plan: memory.MemoryPlan,
        model: LoadedModel,
        numbers: Iterator[int],
    ) -> None:
        whole_size = lru_cache(maxsize=256)(model.cache_bytes)

        def size(tokens: int) -> int:
            """A text too long for both goes without its draft model."""
            whole = whole_size(tokens)
            return whole if whole <= plan.cache_bytes else model.least_bytes(tokens)

        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.reuse = Reuse(states, self.running, size, numbers)
        self.prefixes = self.reuse.prefixes
        self.restoring: dict[Sequence, Restore] = {}  # running, but not yet fit for a step
        self._states = states
        self._plan = plan
        self._size, self._whole_size = size, whole_size
        self._prefix_ceiling = plan.most_cache_bytes  # lower while the machine is short of memory

    def admit(self, settings: Settings) -> Iterator[tuple[Sequence, Hit]]:
        """The sequences that may start now. Each must be passed to `start` before the next."""
        now = perf_counter()
        for sequence in sorted(self.waiting, key=lambda each: _place_in_queue(each, now)):
            if len(self.running) >= max_running(settings):
                return
            if (
                self.running
                and self._held() + self._size(_reach(sequence)) > self._plan.cache_bytes
            ):
                return  # It keeps its turn: smaller ones that went past could starve it.
            self.fit_prefixes(settings)  # its budget is a live setting
            hit = self.reuse.look_up(sequence)
            if not self.reuse.waits_for_another(sequence, hit):
                yield sequence, hit

    def start(self, sequence: Sequence, hit: Hit, settings: Settings) -> None:
        """Give a sequence its memory and its state."""
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._reserve(sequence)
        if restore := self.reuse.look_on_disk(sequence, hit, settings):
            self.restoring[sequence], hit = restore, Hit(None, 0, hit.shared)
        self.fit_prefixes(settings, spare=hit.entry)
        self.reuse.make_state(sequence, hit)
        self._release_drafter(sequence)
        self.reuse.plan_checkpoints(sequence, restore.length if restore else hit.length, hit.shared)

    def restore(self) -> Sequence | None:
        """Go on with the oldest restore, and return its sequence if its state is now whole."""
        sequence, restore = next(iter(self.restoring.items()))
        patience = _DISK_SECONDS if len(self.restoring) == len(self.running) else 0.0
        try:
            if not restore.advance(self._states[sequence.number], patience):
                return None
        except RestoreError:
            self.preempt(sequence)  # It starts again from what is left.
            return None
        del self.restoring[sequence]
        sequence.num_computed_tokens = restore.length
        # Others that wait for it may have asked for some.
        sequence.checkpoints = [each for each in sequence.checkpoints if each > restore.length]
        return sequence

    def grow(self, settings: Settings) -> None:
        """Set memory aside for the next step. If there is none, the least urgent gives way."""
        for sequence in [each for each in self.running if self.is_cramped(each)]:
            if sequence in self.running:
                self._reserve(sequence)
            while len(self.running) > 1 and self._held() > self._plan.cache_bytes:
                self.preempt(max(self.running, key=_urgency))
            self.fit_prefixes(settings)

    def has_news(self, settings: Settings) -> bool:
        """Whether a waiting sequence might start, or has ended."""
        has_room = len(self.running) < max_running(settings)
        return any(has_room or sequence.has_ended for sequence in self.waiting)

    def is_cramped(self, sequence: Sequence) -> bool:
        length = len(sequence.token_ids)
        return length + min(sequence.remaining, LONGEST_ROUND) > sequence.reserved_tokens

    def demand(self) -> tuple[int, int]:
        """The bytes that are set aside, and the most tokens that one sequence needs room for."""
        lengths = [_reach(each) for each in self.waiting if not each.has_ended]
        for each in self.running:
            if not each.has_ended:
                lengths.append(_reach(each) if self.is_cramped(each) else each.reserved_tokens)
        return self._held(), max(lengths, default=0)

    def preempt(self, sequence: Sequence) -> None:
        """Take a sequence's state away. It waits, reads its text again and goes on as before."""
        self.running.remove(sequence)
        self.restoring.pop(sequence, None)
        self.waiting.append(sequence)
        self._states.free(sequence.number)
        sequence.num_computed_tokens, sequence.waiting_since = 0, perf_counter()

    def retire(self, sequence: Sequence, settings: Settings) -> None:
        """Leave what an ended sequence has read to the prefix cache."""
        if sequence in self.waiting:
            return self.waiting.remove(sequence)
        self.running.remove(sequence)
        self.restoring.pop(sequence, None)
        self.fit_prefixes(settings)  # its memory is free to become an entry
        return self.reuse.leave(sequence)

    def check_machine(self, settings: Settings) -> None:
        """Running sequences come first, then the rest of the machine, then the prefix cache."""
        shortage = memory.shortage()
        self._prefix_ceiling = (
            self.prefixes.nbytes - shortage if shortage else self._plan.most_cache_bytes
        )
        self.fit_prefixes(settings)
        if shortage:
            memory.release_pool()

    def fit_prefixes(self, settings: Settings, spare: Entry | None = None) -> None:
        budget = settings.prefix_cache_bytes
        budget = self._plan.prefix_cache_bytes if budget is None else budget
        left = self._plan.cache_bytes - self._held()
        self.prefixes.resize(min(budget, left, self._prefix_ceiling), spare)

    def _held(self) -> int:
        return sum(sequence.reserved_bytes for sequence in self.running)

    def _reserve(self, sequence: Sequence) -> None:
        sequence.reserved_tokens = tokens = _reach(sequence)
        sequence.reserved_bytes = self._size(tokens)
        sequence.drafter_fits = sequence.reserved_bytes == self._whole_size(tokens)
        self._release_drafter(sequence)

    def _release_drafter(self, sequence: Sequence) -> None:
        if not sequence.drafter_fits:
            self._states.release_drafter(sequence.number)
            sequence.backlog = sequence.num_computed_tokens


def _reach(sequence: Sequence) -> int:
    return memory.reach(len(sequence.token_ids), sequence.remaining)


def _urgency(sequence: Sequence) -> tuple[float, int]:
    """Lower goes first."""
    return sequence.request.priority, sequence.number


def _place_in_queue(sequence: Sequence, now: float) -> tuple[float, int]:
    is_overdue = now - sequence.waiting_since > _PATIENCE_SECONDS
    return (-inf, sequence.number) if is_overdue else _urgency(sequence)
