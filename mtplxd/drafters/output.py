"""The draft LM head: a cheaper copy of the target's output matrix, which only drafts go through."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from mtplxd import cpu
from mtplxd.drafters.family import LoadedTarget
from mtplxd.models import adapters, weights
from mtplxd.models.parts import module_at, projection

Output = Callable[[mx.array], mx.array]

_DRAFT_BITS = 4
# The rows of a large vocabulary cost several times as much as the rest of a draft.
# Tokenizers number their merges from the most frequent on, and put special tokens last.
_COMMON_FIRST, _COMMON_FIRST_ON_A_GPU, _COMMON_LAST = 40_960, 65_536, 1024
# Text in which this share of the last tokens is rare (most scripts but Latin) gets all rows back.
_RARE_LIMIT, _RARE_HORIZON = 0.15, 64


@dataclass(frozen=True)
class DraftOutput:
    """A drafter's output matrix: hidden states [N, H] to logits [N, V], -inf where left out."""

    usual: Output
    whole: Output
    rare: range = range(0)
    nbytes: int = 0

    def for_share(self, rare_share: float) -> Output:
        return self.whole if rare_share > _RARE_LIMIT else self.usual

    def rare_share(self, before: float, token_ids: Sequence[int]) -> float:
        """The recent share of rare tokens, after these."""
        for token in token_ids[-4 * _RARE_HORIZON :] if self.rare else ():
            before += ((token in self.rare) - before) / _RARE_HORIZON
        return before


def draft_output(target: LoadedTarget, vocabulary: mx.array | None) -> DraftOutput:
    """`vocabulary` lists the only tokens that the head has learned to draft, if it has a list."""
    project = projection(target.model, target.parts)

    def whole(hidden: mx.array) -> mx.array:
        return project(hidden).astype(mx.float32)

    matrix, size, rare = target.stored_output, target.parts.vocab_size, range(0)
    if matrix is None or target.settings.draft_lm_head == "full":
        return DraftOutput(whole, whole)
    if vocabulary is None and size > 2 * _COMMON_FIRST:
        common = _COMMON_FIRST_ON_A_GPU if target.backend.on_gpu else _COMMON_FIRST
        rare = range(common, size - _COMMON_LAST)
        vocabulary = mx.concatenate([mx.arange(rare.start), mx.arange(rare.stop, size)])
    requantize = target.settings.quantize != "none" and getattr(matrix, "bits", 16) > _DRAFT_BITS
    if vocabulary is None and not requantize:
        return DraftOutput(whole, whole)
    if vocabulary is None and target.backend.native:
        vocabulary = mx.arange(size)  # A list of all, so that the best are scored again.
    output = module_at(target.model, target.parts.projection or "")
    rows = _Rows(matrix, output, vocabulary, requantize)
    nbytes = weights.materialize(rows)
    adapters.adapt_weights(rows, target.backend)
    if vocabulary is None:
        return DraftOutput(rows, whole, rare, nbytes)
    mx.eval(vocabulary)
    native = cpu.shortlist(rows.linear, vocabulary, output)
    return DraftOutput(native or (lambda x: spread(rows(x), vocabulary, size)), whole, rare, nbytes)


class _Rows(nn.Module):
    """Some rows of the output matrix, perhaps in fewer bits."""

    def __init__(
        self, matrix: nn.Module, output: nn.Module, vocabulary: mx.array | None, requantize: bool
    ) -> None:
        """`matrix` is as it was stored, and `output` the same as the back end runs it."""
        super().__init__()
        rows = {
            name: array if vocabulary is None else array[vocabulary]
            for name, array in matrix.parameters().items()
        }
        dense, packing = rows["weight"], None
        if "scales" in rows:
            packing = {"group_size": matrix.group_size, "bits": matrix.bits, "mode": matrix.mode}
            dense = mx.dequantize(dense, rows["scales"], rows.get("biases"), **packing)
        if packing and hasattr(output, "rows"):  # MLX unpacks slowly on a CPU.
            dense = output.rows(vocabulary).astype(dense.dtype)
        self.linear = nn.Linear(dense.shape[1], dense.shape[0], bias="bias" in rows)
        self.linear.weight = dense
        if "bias" in rows:
            self.linear.bias = rows["bias"]
        if requantize:
            weights.quantize(self, _DRAFT_BITS)
        elif packing:
            self.linear = self.linear.to_quantized(**packing)
            self.linear.update(rows)

    def __call__(self, hidden: mx.array) -> mx.array:
        logits: mx.array = self.linear(hidden)
        return logits.astype(mx.float32)


def spread(logits: mx.array, columns: mx.array, size: int) -> mx.array:
    """Logits [N, size] that have these values in these columns, and -inf in the others."""
    excluded = mx.full((len(logits), size), -mx.inf, mx.float32)
    return mx.put_along_axis(excluded, mx.broadcast_to(columns, logits.shape), logits, axis=1)
