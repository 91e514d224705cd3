"""Which sequences run, and the memory that they and the prefix cache hold."""

from bisect import insort
from collections.abc import Iterator
from functools import lru_cache
from math import inf
from time import perf_counter

import numpy as np

from mtplxd.controller import MAX_COPY_WIDTH
from mtplxd.engine import memory
from mtplxd.engine.disk.cache import DiskCache
from mtplxd.engine.disk.restoring import Restore, RestoreError
from mtplxd.engine.prefix_cache import (
    Entry,
    Hit,
    PrefixCache,
    Tokens,
    checkpoint_lengths,
    shared_length,
)
from mtplxd.engine.sequence import Sequence
from mtplxd.engine.states import States
from mtplxd.models.protocols import LoadedModel
from mtplxd.settings import Settings

_RUNNING_REQUESTS = 16
_LONGEST_ROUND = MAX_COPY_WIDTH + 1
_PATIENCE_SECONDS = 30.0  # after which a request goes before all newer ones, whatever its priority
_WORTH_WAITING_FOR = 64  # tokens of a prompt that another sequence is about to read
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
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.prefixes = PrefixCache(states.free, can_cut=states.can_cut)
        self.disk: DiskCache | None = None
        self.restoring: dict[Sequence, Restore] = {}  # running, but not yet fit for a step
        self._states = states
        self._plan = plan
        self._whole_size = lru_cache(maxsize=256)(model.cache_bytes)
        self._least_size = model.least_bytes
        self._numbers = numbers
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
            hit = self._look_up(sequence)
            if not self._waits_for_another(sequence, hit):
                yield sequence, hit

    def start(self, sequence: Sequence, hit: Hit, settings: Settings) -> None:
        """Give a sequence its memory and its state."""
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._reserve(sequence)
        if restore := self._look_on_disk(sequence, hit, settings):
            self.restoring[sequence], hit = restore, Hit(None, 0, hit.shared)
        entry, number, room = hit.entry, sequence.number, len(sequence.token_ids)
        cached = entry is not None and self.prefixes.touch(entry)
        self.fit_prefixes(settings, spare=entry)
        if entry is None:
            self._states.create(number, room, drafts=sequence.request.use_drafter)
        else:
            # With no room for both, the entry becomes the sequence's state.
            consume = cached and self.prefixes.nbytes > self.prefixes.budget
            try:
                self._states.fork(entry.state, number, hit.length, room, consume=consume)
            finally:
                if consume:
                    self.prefixes.remove(entry)
        sequence.num_computed_tokens = hit.length
        self._release_drafter(sequence)
        self._plan_checkpoints(sequence, hit._replace(length=restore.length) if restore else hit)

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
        return length + min(sequence.remaining, _LONGEST_ROUND) > sequence.reserved_tokens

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

    def checkpoint(self, sequence: Sequence) -> None:
        """Copy a sequence's state to the prefix cache, if it has reached a length for that."""
        length = sequence.num_computed_tokens
        if not sequence.checkpoints or sequence.checkpoints[0] != length:
            return
        del sequence.checkpoints[0]
        if self._size(length) <= self.prefixes.budget:
            self.prefixes.make_room(self._size(length))
            number = next(self._numbers)
            self._states.fork(sequence.number, number, length, room=0)
            self._store(number, sequence)

    def retire(self, sequence: Sequence, settings: Settings) -> None:
        """Leave what an ended sequence has read to the prefix cache."""
        if sequence in self.waiting:
            return self.waiting.remove(sequence)
        self.running.remove(sequence)
        self.restoring.pop(sequence, None)
        self.fit_prefixes(settings)  # its memory is free to become an entry
        is_new = sequence.num_computed_tokens > sequence.usage.prompt_tokens_details.cached_tokens
        wanted = sequence.leaves_state or sequence.checkpoints
        if is_new and wanted and sequence.request.use_drafter and not sequence.error:
            number = sequence.number
            if (
                sequence.unread > _LONGEST_ROUND
            ):  # It has room for all of a prompt that was cut short.
                number = next(self._numbers)
                self._states.fork(
                    sequence.number, number, sequence.num_computed_tokens, 0, consume=True
                )
            return self._store(number, sequence)
        return self._states.free(sequence.number)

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

    def _size(self, tokens: int) -> int:
        """A text too long for both goes without its draft model."""
        whole = self._whole_size(tokens)
        return whole if whole <= self._plan.cache_bytes else self._least_size(tokens)

    def _held(self) -> int:
        return sum(sequence.reserved_bytes for sequence in self.running)

    def _reserve(self, sequence: Sequence) -> None:
        sequence.reserved_tokens = _reach(sequence)
        sequence.reserved_bytes = self._size(sequence.reserved_tokens)
        sequence.drafter_fits = sequence.reserved_bytes == self._whole_size(
            sequence.reserved_tokens
        )
        self._release_drafter(sequence)

    def _release_drafter(self, sequence: Sequence) -> None:
        if not sequence.drafter_fits:
            self._states.release_drafter(sequence.number)
            sequence.backlog = sequence.num_computed_tokens

    def _store(self, state: int, sequence: Sequence) -> None:
        tokens = np.asarray(sequence.token_ids[: sequence.num_computed_tokens], np.int32)
        try:
            self.prefixes.store(entry := Entry(state, tokens, self._states.settle(state)))
        except BaseException:
            self._states.free(state)
            raise
        if self.disk:
            self.disk.saver.note(entry, sequence, is_last=sequence not in self.running)

    def _look_up(self, sequence: Sequence) -> Hit:
        if (tokens := _reusable(sequence)) is None:
            return Hit(None, 0, 0)
        running = [
            Entry(other.number, other.prompt[: other.num_computed_tokens], 0)
            for other in self._sharers()
        ]
        return self.prefixes.lookup(tokens, running)

    def _look_on_disk(self, sequence: Sequence, hit: Hit, settings: Settings) -> Restore | None:
        tokens = _reusable(sequence) if self.disk and settings.prefix_cache_bytes != 0 else None
        if self.disk is None or tokens is None:
            return None
        return self.disk.find(tokens, hit.length, with_drafter=sequence.drafter_fits)

    def _sharers(self) -> list[Sequence]:
        """The running sequences whose work others may start from."""
        running = self.running if self.prefixes.budget else []
        return [each for each in running if each.request.use_drafter and not each.has_ended]

    def _waits_for_another(self, sequence: Sequence, hit: Hit) -> bool:
        """Whether much of its prompt is about to be read anyway, as that of a twin is."""
        request, length = sequence.request, len(sequence.prompt)
        for other in [] if request.on_prompt or not request.use_drafter else self._sharers():
            if other.written or other.request.priority > request.priority:
                continue
            shared = shared_length(sequence.prompt, other.prompt)
            usable, twins = (
                min(shared, length - 1, len(other.prompt) - 1),
                shared == length == len(other.prompt),
            )
            if usable - hit.length < (1 if twins else _WORTH_WAITING_FOR):
                continue
            if self.prefixes.can_cut:
                if other.num_computed_tokens < shared:
                    return True
            elif other.num_computed_tokens < usable and self._size(usable) <= self.prefixes.budget:
                if usable not in other.checkpoints:
                    insort(other.checkpoints, usable)
                return True
        return False

    def _plan_checkpoints(self, sequence: Sequence, hit: Hit) -> None:
        length, budget = len(sequence.prompt), self.prefixes.budget
        sequence.checkpoints = []
        if self.prefixes.can_cut or not sequence.request.use_drafter:
            return
        boundaries = sorted(end for end in sequence.request.boundaries if 0 < end < length)
        lengths = checkpoint_lengths(length, boundaries, hit.shared)
        # With room for few copies, later ones would evict the one that the next turn needs.
        if boundaries and 3 * self._size(length) > budget:
            lengths, sequence.leaves_state = {boundaries[-1]}, False
        wanted = (each for each in lengths if hit.length < each < length)
        sequence.checkpoints = sorted(each for each in wanted if self._size(each) <= budget)


def _reusable(sequence: Sequence) -> Tokens | None:
    """The text to find a state for, unless it must all be read anew."""
    request = sequence.request
    if (request.on_prompt and not sequence.written) or not request.use_drafter:
        return None
    # One that resumes must not go straight to a round: a cut head has no row to draft from.
    return np.asarray(sequence.token_ids[:-1] if sequence.written else sequence.token_ids, np.int32)


def _reach(sequence: Sequence) -> int:
    return memory.reach(len(sequence.token_ids), sequence.remaining)


def _urgency(sequence: Sequence) -> tuple[float, int]:
    """Lower goes first."""
    return sequence.request.priority, sequence.number


def _place_in_queue(sequence: Sequence, now: float) -> tuple[float, int]:
    is_overdue = now - sequence.waiting_since > _PATIENCE_SECONDS
    return (-inf, sequence.number) if is_overdue else _urgency(sequence)
