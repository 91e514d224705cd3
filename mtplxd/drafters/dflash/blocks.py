"""Runs a drafter that guesses a whole block of tokens in one pass.

The block is the last token and then masks. It attends to a context, which is made from the target's
auxiliary hidden states and is all that the cache keeps, so a rejection has nothing to undo.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import mlx.core as mx

from mtplxd.drafters.family import LoadedTarget
from mtplxd.drafters.layers import new_cache
from mtplxd.drafters.mtp.one_layer import QUEUE_ROWS
from mtplxd.drafters.output import DraftOutput, draft_output
from mtplxd.models import adapters
from mtplxd.models.caches.layers import LayerCaches
from mtplxd.models.layers.batch import begin_pass
from mtplxd.models.protocols import Drafter, DrafterState, DraftPasses, ForwardBatch, Span
from mtplxd.models.rows import join, split, take

if TYPE_CHECKING:
    from mtplxd.drafters.dflash.dflash import DFlash

# This many rows share one read of the output matrix at little more than the cost of one.
_OUTPUT_ROWS = 8


def attach(layers: "DFlash", target: LoadedTarget) -> tuple[Drafter, int]:
    # A round reads the output matrix only once or twice. On a GPU, a cheaper copy would save less
    # than its errors cost along a block.
    copied = None if target.backend.on_gpu else target.stored_output
    embed, output = target.embedding(), draft_output(replace(target, stored_output=copied), None)
    adapters.adapt_weights(layers, target.backend)
    adapters.adapt_layers(layers, [], target.backend)
    drafter = BlockDrafter(layers, embed, output, target)
    target.language_model.capture(layers.config.target_layer_ids)
    return drafter, output.nbytes


class BlockDrafter(Drafter):
    """DFlash, DFlash2 or DSpark as a `Drafter`."""

    def __init__(
        self,
        layers: "DFlash",
        embed: Callable[[mx.array], mx.array],
        output: DraftOutput,
        target: LoadedTarget,
    ) -> None:
        config = layers.config
        self.output, self.width = output, config.hidden_size
        self._layers, self._embed, self._operations = layers, embed, target.backend.operations
        self._block: int = config.block_size
        self._masks = [config.mask_token_id] * (self._block - 1)
        self._is_trimmable = target.language_model.new_cache().is_trimmable
        self._most_rows = target.backend.most_chunk + QUEUE_ROWS + self._block  # in one pass
        # Never evaluated: they only tell the shapes.
        aux = embed(mx.array(config.target_layer_ids) * 0).reshape(1, -1)
        self._sample, self._queue_bytes = self.new_state().cache, QUEUE_ROWS * aux.nbytes
        self.fill(self._sample, aux)

    def new_state(self) -> "BlockState":
        return BlockState(self, new_cache(self._layers.layers, is_trimmable=self._is_trimmable))

    def cache_bytes(self, tokens: int) -> int:
        return self._sample.bytes_at(tokens + self._block, self._most_rows) + self._queue_bytes

    def fill(self, cache: LayerCaches, aux: mx.array) -> None:
        context = self._layers.context(aux)
        caches = begin_pass(ForwardBatch.appending([Span(cache, len(aux))]), self._operations)
        for layer, own in zip(self._layers.layers, caches, strict=True):
            layer.self_attn.append(context, own)

    def draft(
        self,
        states: Sequence["BlockState"],
        last_tokens: Sequence[int],
        target_caches: Sequence[Any],
    ) -> DraftPasses:
        output = self.output.for_share(max(state.rare_share for state in states))
        hidden = self._forward_blocks(states, last_tokens)
        previous = mx.array(list(last_tokens), mx.int32)
        first = end = 0  # the rows whose logits are at hand
        for row in range(hidden.shape[1]):
            if row == end:
                first, end = row, row + max(1, _OUTPUT_ROWS // len(hidden))
                rows = hidden[:, first:end]
                logits = output(rows.flatten(0, 1)).reshape(*rows.shape[:2], -1)
            scored = self._layers.rescore(logits[:, row - first], hidden[:, row], previous)
            going, previous = yield scored
            hidden, logits = take(hidden, going), take(logits, going)

    def _forward_blocks(
        self, states: Sequence["BlockState"], last_tokens: Sequence[int]
    ) -> mx.array:
        """One pass over each sequence's block, with its queued context."""
        queues = [state.take_queue() for state in states]
        counts = [sum(map(len, queue)) for queue in queues]
        contexts: list[mx.array | None] = [None] * len(states)
        if places := [place for place, count in enumerate(counts) if count]:
            context = self._layers.context(join([aux for queue in queues for aux in queue]))
            for place, own in zip(places, split(context, [counts[p] for p in places]), strict=True):
                contexts[place] = own
        spans = [Span(s.cache, n + self._block, True) for s, n in zip(states, counts, strict=True)]
        tokens = mx.array([token for last in last_tokens for token in (last, *self._masks)])
        blocks = self._embed(tokens).reshape(len(states), self._block, -1)
        hidden: mx.array = self._layers(
            blocks, contexts, begin_pass(ForwardBatch.appending(spans), self._operations)
        )
        for state in states:
            state.cache.rollback(self._block)
        return hidden


class BlockState(DrafterState):
    """The keys and values of the context, and a short queue of the rows that follow them."""

    cache: LayerCaches

    def __init__(self, drafter: BlockDrafter, cache: LayerCaches, rare_share: float = 0.0) -> None:
        self.cache, self.rare_share = cache, rare_share
        self._drafter = drafter
        self._queue: list[mx.array] = []

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes + sum(aux.nbytes for aux in self._queue)

    def arrays(self) -> list[mx.array]:
        return [*self.cache.arrays(), *self._queue]

    def observe(self, token_ids: Sequence[int], hidden: mx.array) -> None:
        # Contiguous, so that the rows that were rejected are not kept alive.
        self._queue.append(mx.contiguous(hidden[:, self._drafter.width :]))
        self.rare_share = self._drafter.output.rare_share(self.rare_share, token_ids)
        if sum(map(len, self._queue)) >= QUEUE_ROWS:
            self._flush()

    def take_queue(self) -> list[mx.array]:
        queue, self._queue = self._queue, []
        return queue

    def copy(self, length: int | None = None) -> "BlockState":
        self._flush()
        return BlockState(self._drafter, self.cache.copy(length), self.rare_share)

    def export_rest(self) -> list[mx.array]:
        self._flush()
        return []

    def restore_rest(self, token_ids: Sequence[int], rest: list[mx.array] | None) -> None:
        self.rare_share = self._drafter.output.rare_share(0.0, token_ids)

    def _flush(self) -> None:
        if self._queue:
            self._drafter.fill(self.cache, join(self.take_queue()))
            # Now, or a prompt that waits for its next chunk would hold the last one's states.
            mx.async_eval(self.cache.arrays())
