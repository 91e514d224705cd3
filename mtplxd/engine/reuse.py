"""Which earlier work a sequence starts from, and what it leaves for later ones."""

from bisect import insort
from collections.abc import Callable, Iterator

import numpy as np

from mtplxd.engine.disk.cache import DiskCache
from mtplxd.engine.disk.restoring import Restore
from mtplxd.engine.prefix_cache import (
    Entry,
    Hit,
    PrefixCache,
    Tokens,
    checkpoint_lengths,
    shared_length,
)
from mtplxd.engine.sequence import LONGEST_ROUND, Sequence
from mtplxd.engine.states import States
from mtplxd.settings import Settings

_WORTH_WAITING_FOR = 64  # tokens of a prompt that another sequence is about to read


class Reuse:
    """That work may be in the prefix cache, on the disk, or in a sequence that is still running.

    Admission keeps `running` and the prefix cache's budget. `size` is a state's bytes by length.
    """

    def __init__(
        self,
        states: States,
        running: list[Sequence],
        size: Callable[[int], int],
        numbers: Iterator[int],
    ) -> None:
        self.prefixes = PrefixCache(states.free, can_cut=states.can_cut)
        self.disk: DiskCache | None = None
        self._states, self._running, self._size, self._numbers = states, running, size, numbers

    def look_up(self, sequence: Sequence) -> Hit:
        if (tokens := _reusable(sequence)) is None:
            return Hit(None, 0, 0)
        running = [
            Entry(other.number, other.prompt[: other.num_computed_tokens], 0)
            for other in self._sharers()
        ]
        return self.prefixes.lookup(tokens, running)

    def look_on_disk(self, sequence: Sequence, hit: Hit, settings: Settings) -> Restore | None:
        tokens = _reusable(sequence) if self.disk and settings.prefix_cache_bytes != 0 else None
        if self.disk is None or tokens is None:
            return None
        return self.disk.find(tokens, hit.length, with_drafter=sequence.drafter_fits)

    def waits_for_another(self, sequence: Sequence, hit: Hit) -> bool:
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

    def make_state(self, sequence: Sequence, hit: Hit) -> None:
        entry, number, room = hit.entry, sequence.number, len(sequence.token_ids)
        cached = entry is not None and self.prefixes.touch(entry)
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

    def plan_checkpoints(self, sequence: Sequence, start: int, shared: int) -> None:
        """Its state holds `start` tokens, and some earlier text shares `shared` of its prompt."""
        length, budget = len(sequence.prompt), self.prefixes.budget
        sequence.checkpoints = []
        if self.prefixes.can_cut or not sequence.request.use_drafter:
            return
        boundaries = sequence.boundaries
        lengths = checkpoint_lengths(length, boundaries, shared)
        # With room for few copies, later ones would evict the one that the next turn needs.
        if boundaries and 3 * self._size(length) > budget:
            lengths, sequence.leaves_state = {boundaries[-1]}, False
        wanted = (each for each in lengths if start < each < length)
        sequence.checkpoints = sorted(each for each in wanted if self._size(each) <= budget)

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

    def leave(self, sequence: Sequence) -> None:
        """Make an ended sequence's state an entry, if it holds anything new, or else free it."""
        number, length = sequence.number, sequence.num_computed_tokens
        is_new = length > sequence.usage.prompt_tokens_details.cached_tokens
        wanted = sequence.leaves_state or sequence.checkpoints
        if not (is_new and wanted and sequence.request.use_drafter) or sequence.error:
            return self._states.free(number)
        if sequence.unread > LONGEST_ROUND:  # It has room for all of a prompt that was cut short.
            number = next(self._numbers)
            self._states.fork(sequence.number, number, length, 0, consume=True)
        return self._store(number, sequence)

    def save(self, idle: float, interrupted: Callable[[], bool]) -> bool:
        """Write what is due to the disk cache. Says whether all of it has been."""
        return self.disk.saver.save(self.prefixes.entries, idle, interrupted) if self.disk else True

    def _store(self, state: int, sequence: Sequence) -> None:
        tokens = np.asarray(sequence.token_ids[: sequence.num_computed_tokens], np.int32)
        try:
            self.prefixes.store(entry := Entry(state, tokens, self._states.settle(state)))
        except BaseException:
            self._states.free(state)
            raise
        if self.disk:
            self.disk.saver.note(entry, sequence, is_last=sequence not in self._running)

    def _sharers(self) -> list[Sequence]:
        """The running sequences whose work others may start from."""
        running = self._running if self.prefixes.budget else []
        return [each for each in running if each.request.use_drafter and not each.has_ended]


def _reusable(sequence: Sequence) -> Tokens | None:
    """The text to find a state for, unless it must all be read anew."""
    request = sequence.request
    if (request.on_prompt and not sequence.written) or not request.use_drafter:
        return None
    # One that resumes must not go straight to a round: a cut head has no row to draft from.
    return np.asarray(sequence.token_ids[:-1] if sequence.written else sequence.token_ids, np.int32)
