"""The head that Qwen, GLM, DeepSeek and `train-head` share: one decoder layer, run again and again.

Row i joins the target's hidden state i to token i + 1, and guesses token i + 2. Each further draft
is one more row, fed the previous draft and the head's own output.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache

from mtplxd import cpu
from mtplxd.drafters.family import LoadedTarget
from mtplxd.drafters.output import DraftOutput, draft_output
from mtplxd.models import adapters
from mtplxd.models.backend import Backend
from mtplxd.models.layers.batch import begin_pass
from mtplxd.models.protocols import Cache, Drafter, DrafterState, DraftPasses, ForwardBatch, Span
from mtplxd.models.rows import join, last_rows, take

# The most rows that wait outside the head's cache.
QUEUE_ROWS = 64
# Up to here, waiting rows join the first draft's pass. More are cheaper in a pass that only fills.
_FEW_ROWS = 8


class HeadLayers(nn.Module):
    """An MTP head's weights, under the names that Qwen gives them."""

    def __init__(self, block: nn.Module, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.pre_fc_norm_embedding = nn.RMSNorm(hidden_size, eps=eps)
        self.pre_fc_norm_hidden = nn.RMSNorm(hidden_size, eps=eps)
        self.fc = nn.Linear(2 * hidden_size, hidden_size, bias=False)
        self.layers = [block]
        self.norm = nn.RMSNorm(hidden_size, eps=eps)

    def join(self, embedded: mx.array, hidden: mx.array) -> mx.array:
        halves = [self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)]
        joined: mx.array = self.fc(mx.concatenate(halves, axis=-1))
        return joined


class Block(Protocol):
    """A head's decoder layer and final norm, fused or on MLX's graph."""

    def __call__(self, batch: ForwardBatch) -> mx.array:
        """Add a batch's embeddings to their caches. Returns the outputs after the head's norm."""

    def fill(self, batch: ForwardBatch) -> None:
        """Add the rows' keys and values, and compute nothing else."""

    def new_cache(self) -> Cache: ...

    def cache_bytes(self, tokens: int) -> int: ...


class _PackedBlock:
    """A `Block` on MLX's graph."""

    def __init__(self, layers: HeadLayers, backend: Backend, kv_bits: int | None) -> None:
        self._layers, self._operations = layers, backend.operations
        self.new_cache = adapters.adapt_layers(layers, [KVCache()], backend, kv_bits)
        self._sample = self.new_cache()

    def __call__(self, batch: ForwardBatch) -> mx.array:
        x, (caches,) = cast(mx.array, batch.embeddings), begin_pass(batch, self._operations)
        output: mx.array = self._layers.norm(self._layers.layers[0](x[:, None], None, caches))
        return output.squeeze(1)

    def fill(self, batch: ForwardBatch) -> None:
        self(batch)  # The output is dropped unevaluated, so it costs nothing.

    def cache_bytes(self, tokens: int) -> int:
        if not self._sample.offset:  # Never evaluated: it only tells the shapes.
            self.fill(
                ForwardBatch([Span(self._sample, 1)], [0], None, self._layers.norm.weight[None])
            )
        return self._sample.bytes_at(tokens, 0)


def attach(
    layers: HeadLayers, target: LoadedTarget, *, vocabulary: mx.array | None = None
) -> tuple[Drafter, int]:
    """Take over a head's layers, as `build_model` does a target's."""
    backend, kv_bits = target.backend, target.settings.kv_bits
    embed, output = target.embedding(), draft_output(target, vocabulary)
    adapters.adapt_weights(layers, backend)
    block: Block = _PackedBlock(layers, backend, kv_bits)
    if backend.native:
        block = cpu.fuse(layers.layers, layers.norm, kv_bits) or block
    return OneLayerHead(embed, layers, block, output), output.nbytes


@dataclass(frozen=True)
class OneLayerHead(Drafter):
    """An MTP head as a `Drafter`."""

    embed: Callable[[mx.array], mx.array]
    layers: HeadLayers
    block: Block
    output: DraftOutput

    def new_state(self) -> "OneLayerState":
        return OneLayerState(self, self.block.new_cache())

    def cache_bytes(self, tokens: int) -> int:
        return self.block.cache_bytes(tokens) + QUEUE_ROWS * int(self.layers.norm.weight.nbytes)

    def draft(
        self,
        states: Sequence["OneLayerState"],
        last_tokens: Sequence[int],
        target_caches: Sequence[Any],
    ) -> DraftPasses:
        output = self.output.for_share(max(state.rare_share for state in states))
        queues = [state.take_queue(last) for state, last in zip(states, last_tokens, strict=True)]
        counts = [len(token_ids) for token_ids, _ in queues]
        tokens = mx.array([token for token_ids, _ in queues for token in token_ids], mx.int32)
        hidden = join([each for _, queued in queues for each in queued])
        while True:
            spans = [Span(state.cache, n, True) for state, n in zip(states, counts, strict=True)]
            hidden = self.block(ForwardBatch.appending(spans, embeddings=self.rows(tokens, hidden)))
            hidden = take(hidden, last_rows(counts))
            for state in states:
                state.speculated += 1
            going, tokens = yield output(hidden), None
            states = [states[i] for i in going]
            hidden = take(hidden, going)
            counts = [1] * len(going)

    def rows(self, tokens: mx.array, hidden: mx.array) -> mx.array:
        return self.layers.join(self.embed(tokens), hidden)


class OneLayerState(DrafterState):
    """The head's cache, and a queue of the rows that follow it.

    The queue holds one token fewer than hidden states, as the last state's token is yet to come.
    It is empty only at the start and after a trim, when the next token has no row to complete.
    """

    cache: Cache

    def __init__(self, head: OneLayerHead, cache: Cache) -> None:
        self.cache = cache
        self.speculated = 0  # rows at the cache's end whose tokens the target has not committed
        self.rare_share = 0.0
        self._head = head
        self._token_ids: list[int] = []
        self._hidden: list[mx.array] = []

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes + sum(each.nbytes for each in self._hidden)

    def arrays(self) -> list[mx.array]:
        return [*self.cache.arrays(), *self._hidden[-1:]]

    def observe(self, token_ids: Sequence[int], hidden: mx.array) -> None:
        if self.speculated:
            self.cache.rollback(self.speculated)
            self.speculated = 0
        self._token_ids += token_ids if self._hidden else token_ids[1:]
        self._hidden.append(hidden)
        self.rare_share = self._head.output.rare_share(self.rare_share, token_ids)
        if len(self._token_ids) >= QUEUE_ROWS:
            self._flush()

    def take_queue(self, last_token: int) -> tuple[list[int], list[mx.array]]:
        """The rows to compute for a first draft. The last hidden state stays queued as well."""
        if len(self._token_ids) >= _FEW_ROWS:
            self._flush()
        queue = [*self._token_ids, last_token], self._hidden
        newest = self._hidden[-1]
        self._token_ids, self._hidden = [], [take(newest, [len(newest) - 1])]
        return queue

    def copy(self, length: int | None = None) -> "OneLayerState":
        cached, queued = self.cache.offset, len(self._token_ids) + bool(self._hidden)
        queued = queued if length is None else length - cached
        twin = OneLayerState(self._head, self.cache.copy(length if queued < 0 else None))
        twin.rare_share = self.rare_share
        if queued > 0:
            twin._hidden = [mx.contiguous(join(self._hidden)[:queued])]
            twin._token_ids = self._token_ids[: queued - 1]
        return twin

    def export_rest(self) -> list[mx.array]:
        if self._token_ids:
            self._flush()
        return self._hidden

    def restore_rest(self, token_ids: Sequence[int], rest: list[mx.array] | None) -> None:
        self._hidden = rest or []
        self.rare_share = self._head.output.rare_share(0.0, token_ids)

    def _flush(self) -> None:
        head, hidden = self._head, join(self._hidden)
        rows = head.rows(mx.array(self._token_ids, mx.int32), hidden[:-1])
        head.block.fill(ForwardBatch.appending([Span(self.cache, len(rows))], embeddings=rows))
        # Contiguous, so that one row does not keep a whole prefill chunk alive.
        self._token_ids, self._hidden = [], [mx.contiguous(hidden[-1:])]
