"""What the trunk and the drafter remember of each text. Others know a state by its number."""

from dataclasses import dataclass

import mlx.core as mx

from mtplxd.models.protocols import Cache, DrafterState, LoadedModel


@dataclass(frozen=True)
class State:
    cache: Cache
    drafter: DrafterState | None

    def arrays(self) -> list[mx.array]:
        return [*self.cache.arrays(), *(self.drafter.arrays() if self.drafter else ())]


class States:
    def __init__(self, model: LoadedModel) -> None:
        self.can_cut = model.trunk.new_cache().can_cut
        self._model = model
        self._states: dict[int, State] = {}

    def __getitem__(self, number: int) -> State:
        return self._states[number]

    def create(self, number: int, room: int, *, drafts: bool) -> None:
        """An empty state, with room for this many tokens."""
        cache, drafter = self._model.trunk.new_cache(), self._model.drafter
        cache.reserve(room)
        self._states[number] = State(cache, drafter.new_state() if drafter and drafts else None)

    def fork(
        self, source: int, number: int, length: int, room: int, *, consume: bool = False
    ) -> None:
        """A copy of a state's first `length` tokens. `consume` frees the source on the way."""
        state = self._states.pop(source) if consume else self._states[source]
        cut = None if length == state.cache.offset else length
        drafter = state.drafter.copy(cut) if state.drafter else None
        self._states[number] = State(state.cache.copy(cut, room, consume=consume), drafter)

    def settle(self, number: int) -> int:
        """Evaluate a state that is to be left alone, and return its size in bytes."""
        state = self._states[number]
        mx.eval(state.arrays())
        return state.cache.nbytes + (state.drafter.nbytes if state.drafter else 0)

    def backlog(self, number: int) -> int:
        drafter = self._states[number].drafter
        return drafter.backlog if drafter else 0

    def catch_up(self, number: int, tokens: int) -> None:
        """Let the drafter read some of its backlog, and wait for it."""
        drafter = self._states[number].drafter
        assert drafter
        drafter.catch_up(tokens)
        mx.eval(drafter.arrays())
        mx.synchronize()

    def release_drafter(self, number: int) -> None:
        if (state := self._states.get(number)) and state.drafter:
            state.drafter.release()

    def free(self, number: int) -> None:
        self._states.pop(number, None)
