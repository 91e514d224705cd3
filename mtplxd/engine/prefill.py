"""Reading the prompt, one chunk at a time, from where the prefix cache leaves off."""

from collections import deque
from collections.abc import Sequence

import mlx.core as mx

from mtplxd.engine.messages import Request
from mtplxd.engine.prefix_cache import PrefixCache
from mtplxd.engine.state import ModelState
from mtplxd.models.protocols import LoadedModel

# A chunk cannot be interrupted, so its size bounds the wait of other requests and of a cancel.
# Without cuDNN, attention on CUDA holds the scores of a whole chunk against the whole context.
CHUNK_TOKENS = {"metal": 2048, "cuda": 512, "cpu-native": 256, "cpu-stock": 64}
# The next turn of a conversation branches off at one of the last few messages.
_RECENT_BOUNDARIES = 3


class Prefill:
    def __init__(self, model: LoadedModel, request: Request, prefixes: PrefixCache) -> None:
        self._trunk = model.trunk
        self._prompt = request.prompt
        self._prefixes = prefixes
        self._chunk = CHUNK_TOKENS[model.info.backend]
        cached, shared = prefixes.lookup(request.prompt)
        self.state = cached or ModelState.empty(model)
        self.cached_tokens = self.state.length
        boundaries = sorted(end for end in request.boundaries if 0 < end < len(self._prompt))
        # With room for few copies, later ones would evict the one that the next turn needs.
        self._keeps_one = (
            bool(boundaries)
            and not self.state.cache.can_cut
            and not prefixes.has_room_for(3 * self._trunk.cache_bytes(len(self._prompt)))
        )
        self._checkpoints = deque(
            length
            for length in self._checkpoint_lengths(boundaries, shared)
            if self.cached_tokens < length < len(self._prompt)
            and prefixes.has_room_for(self._trunk.cache_bytes(length))
        )

    def read_chunk(self) -> mx.array | None:
        """Read one chunk. After the last, return the final token's hidden state [1, H]."""
        start = self.state.length
        stop = self._checkpoints[0] if self._checkpoints else len(self._prompt)
        end = min(start + self._chunk, stop)
        tokens = mx.array(list(self._prompt[start:end]), mx.int32)
        hidden = self._trunk.forward(tokens, self.state.cache)
        self.state.observe(tokens, hidden)
        mx.eval(self.state.arrays())
        if end == len(self._prompt):
            return hidden[-1:]
        if end == stop:
            self._checkpoints.popleft()
            self._prefixes.store(self._prompt, self.state.copy())
        return None

    def leave(self, text: Sequence[int]) -> None:
        """Hand the state, which has gone on to read some of `text`, to the prefix cache."""
        has_its_one = self._keeps_one and not self._checkpoints
        if self.state.length > self.cached_tokens and not has_its_one:
            self._prefixes.store(text, self.state)

    def _checkpoint_lengths(self, boundaries: list[int], shared: int) -> list[int]:
        """Where to copy a cache that cannot be cut back. Copies are large, so they are few."""
        if self.state.cache.can_cut:
            return []
        if self._keeps_one:
            return boundaries[-1:]
        lengths = {
            *boundaries[:1],  # the system prompt, which other conversations share
            *boundaries[-_RECENT_BOUNDARIES:],
            shared,  # where an earlier text branched off, a later one may too
            len(self._prompt) - 1,  # for a retry
            *(self._chunk << doublings for doublings in range(len(self._prompt).bit_length())),
        }
        return sorted(lengths)
