"""The head that Qwen, GLM, DeepSeek and `train-head` share: one decoder layer, run again and again.

Row i joins the trunk's hidden state i to token i + 1, and guesses token i + 2. Each further draft
is one more row, fed the previous draft and the head's own output.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache

from mtplxd import cpu
from mtplxd.errors import ModelError
from mtplxd.models import weights
from mtplxd.models.anatomy import part
from mtplxd.models.cache import LayerCaches
from mtplxd.models.draft_output import DraftOutput, draft_output
from mtplxd.models.family import Host
from mtplxd.models.protocols import Head, Pick, TrunkCache
from mtplxd.schema.model import Backend

# The most rows that wait outside the head's cache.
QUEUE_ROWS = 64
# Up to here, one pass over the waiting rows is cheaper than filling the cache in a pass of its own.
_FEW_ROWS = 8


class HeadLayers(nn.Module):
    """The weights, under the names that Qwen gives them."""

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
    def new_cache(self) -> TrunkCache: ...

    def fill(self, x: mx.array, cache: Any) -> None:
        """Add the keys and values of rows [S, H], and compute nothing else."""

    def last(self, x: mx.array, cache: Any) -> mx.array:
        """Add rows [S, H], and return the output [1, H] of the last, after the head's norm."""


class _ModelBlock:
    def __init__(self, layers: HeadLayers) -> None:
        self._layers = layers

    def new_cache(self) -> TrunkCache:
        return LayerCaches([KVCache()])

    def fill(self, x: mx.array, cache: LayerCaches) -> None:
        # The output is dropped unevaluated, so it needs no mask and costs nothing.
        self._run(x, cache)

    def last(self, x: mx.array, cache: LayerCaches) -> mx.array:
        if len(x) > 1:
            self.fill(x[:-1], cache)
            x = x[-1:]
        output: mx.array = self._layers.norm(self._run(x, cache).squeeze(0))
        return output

    def _run(self, x: mx.array, cache: LayerCaches) -> Any:
        cache.begin_pass(len(x))
        return self._layers.layers[0](x[None], None, cache.layers[0])


class _FusedBlock:
    def __init__(self, fused: cpu.FusedBlocks) -> None:
        self._fused = fused

    def new_cache(self) -> TrunkCache:
        return self._fused.new_cache()

    def fill(self, x: mx.array, cache: Any) -> None:
        self._fused.fill(x, cache)

    def last(self, x: mx.array, cache: Any) -> mx.array:
        if len(x) > _FEW_ROWS:
            self.fill(x[:-1], cache)
            x = x[-1:]
        output = self._fused(x, cache)
        return output[-1:] if len(x) > 1 else output


def attach(
    layers: HeadLayers, host: Host, *, vocabulary: mx.array | None = None, fusible: bool = False
) -> tuple[Head, int]:
    """Take over a head's layers, as `build_trunk` does a trunk's."""
    if host.anatomy.embedding is None or host.anatomy.projection is None:
        raise ModelError("this model has no embedding and output matrix that a head could share")
    output = draft_output(host, vocabulary)
    fusible = fusible and host.backend == "cpu-native"
    fused = cpu.fuse(layers.layers, layers.norm) if fusible else None
    if fused is not None:
        layers.layers = []
    weights.adapt(layers, host.backend)
    block = _ModelBlock(layers) if fused is None else _FusedBlock(fused)
    embed = part(host.model, host.anatomy.embedding)
    return OneLayerHead(embed, layers, block, output, host.backend), output.nbytes


@dataclass(frozen=True)
class OneLayerHead:
    embed: Callable[[mx.array], mx.array]
    layers: HeadLayers
    block: Block
    output: DraftOutput
    backend: Backend

    def new_state(self) -> "OneLayerState":
        return OneLayerState(self, self.block.new_cache())


class OneLayerState:
    """The head's cache, and a queue of the rows that follow it.

    The queue holds one token fewer than hidden states, as the last state's token is yet to come.
    It is empty only at the start and after a cut, when the next token has no row to complete.
    """

    def __init__(self, head: OneLayerHead, cache: TrunkCache) -> None:
        self._head, self._cache = head, cache
        self._tokens: list[mx.array] = []
        self._hidden: list[mx.array] = []
        self._queued = 0
        self._rare_share = 0.0

    @property
    def nbytes(self) -> int:
        return self._cache.nbytes + sum(each.nbytes for each in self._tokens + self._hidden)

    def arrays(self) -> list[mx.array]:
        return [*self._cache.arrays(), *self._tokens, *self._hidden]

    def observe(self, tokens: mx.array, hidden: mx.array) -> None:
        self._tokens.append(tokens if self._hidden else tokens[1:])
        self._hidden.append(hidden)
        self._queued += len(hidden)
        self._rare_share = self._head.output.rare_share(self._rare_share, tokens)
        if self._queued > QUEUE_ROWS:
            hidden = _joined(self._hidden)
            with weights.operations(self._head.backend):
                self._head.block.fill(self._rows(_joined(self._tokens), hidden[:-1]), self._cache)
            # Contiguous, so that one row does not keep a whole prefill chunk alive.
            self._restart_queue(mx.contiguous(hidden[-1:]))

    def draft(self, last_token: mx.array, depth: int, pick: Pick, cache: TrunkCache) -> mx.array:
        head = self._head
        tokens, hidden = _joined([*self._tokens, last_token]), _joined(self._hidden)
        self._restart_queue(hidden[-1:])
        output, drafts = head.output.for_share(self._rare_share), []
        for index in range(depth):
            with weights.operations(head.backend):
                hidden = head.block.last(self._rows(tokens, hidden), self._cache)
            tokens = pick(index, output(hidden))
            drafts.append(tokens)
        # The row of `last_token` goes too: the trunk has not read that token for good.
        self._cache.rollback(depth)
        return _joined(drafts)

    def copy(self, length: int | None = None) -> "OneLayerState":
        cached = self._cache.offset
        queued = self._queued if length is None else length - cached
        twin = OneLayerState(self._head, self._cache.copy(length if queued < 0 else None))
        twin._rare_share = self._rare_share
        if queued > 0:
            twin._hidden = [mx.contiguous(_joined(self._hidden)[:queued])]
            twin._tokens = [_joined(self._tokens)[: queued - 1]] if queued > 1 else []
            twin._queued = queued
        return twin

    def _rows(self, tokens: mx.array, hidden: mx.array) -> mx.array:
        return self._head.layers.join(self._head.embed(tokens), hidden)

    def _restart_queue(self, last_hidden: mx.array) -> None:
        self._tokens, self._hidden, self._queued = [], [last_hidden], 1


def _joined(arrays: list[mx.array]) -> mx.array:
    return arrays[0] if len(arrays) == 1 else mx.concatenate(arrays)
