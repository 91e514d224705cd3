"""The trial passes that admit a model to a faster path.

Rounding grows from layer to layer, to several percent by the last, and would hide a fault. So the
pass under trial starts each layer from the reference's input, and is judged a layer at a time.
"""

import random
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from mtplxd.models.halves import Halves
from mtplxd.models.parts import intercepted
from mtplxd.models.protocols import ForwardBatch, LanguageModel, Span

_ROWS = 8
# Far apart, where a rotation or a scale that depends on the position would show.
_FAR_POSITIONS = (0, 1, 700, 701, 9_000, 9_001, 70_000, 70_001)

# The input [R, H] of each layer that a pass calls, and then its hidden states.
Streams = list[mx.array]


class Trial:
    """One model's trial. Each method returns an error as a share of what a layer adds."""

    def __init__(self, halves: Halves) -> None:
        """Make it before the model's layers are adapted."""
        self._halves = halves
        self._tokens = mx.array(random.Random(0).choices(range(halves.parts.vocab_size), k=_ROWS))
        self._own = self._own_pass(_ROWS, [])

    def packed_error(self, packed: LanguageModel) -> float:
        """Two sequences on packed rows, against the model's own pass."""
        spans = [Span(packed.new_cache(), _ROWS) for _ in range(2)]
        batch = ForwardBatch.appending(spans, mx.tile(self._tokens, 2))
        expected = [mx.tile(stream, (2, 1)) for stream in self._own]
        # The median, as rounding may send a row to other experts.
        return _error(self._run(lambda: packed.forward(batch), expected), expected, mx.median)

    def fused_error(self, fused: LanguageModel, packed: LanguageModel) -> float:
        """The fused stack against packed rows, which can be given any positions."""
        batches = [
            ForwardBatch([Span(each.new_cache(), _ROWS)], _FAR_POSITIONS, self._tokens)
            for each in (fused, packed)
        ]
        layers = len(self._own) - 1
        fused.capture(range(-1, layers - 1))
        hidden, *inputs = mx.split(fused.forward(batches[0]), 1 + layers, axis=-1)
        fused.capture([])
        streams = [*inputs, hidden]
        return _error(self._run(lambda: packed.forward(batches[1]), streams), streams, mx.max)

    def causal_error(self) -> float:
        """The model's own pass without its last tokens, against the same rows with them."""
        expected = [stream[: _ROWS // 2] for stream in self._own]
        return _error(self._own_pass(_ROWS // 2, expected), expected, mx.median)

    def _own_pass(self, rows: int, inputs: Streams) -> Streams:
        halves, tokens = self._halves, self._tokens[None, :rows]
        return self._run(lambda: halves.hidden(tokens, make_prompt_cache(halves.model)), inputs)

    def _run(self, forward: Callable[[], mx.array], inputs: Streams) -> Streams:
        """Note what each layer is given, and give it the next of `inputs` instead, if any."""
        seen: Streams = []

        def call(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if args and isinstance(x := args[0], mx.array) and x.ndim == 3:
                seen.append(x.flatten(0, 1))
                if len(seen) < len(inputs):
                    args = inputs[len(seen) - 1].reshape(x.shape), *args[1:]
            return layer(*args, **kwargs)

        with intercepted(self._halves.aux.layers, call):
            hidden = forward()
        return [*seen, hidden.reshape(-1, hidden.shape[-1])]


def _error(found: Streams, expected: Streams, over_rows: Callable[[mx.array], mx.array]) -> float:
    """The worst layer's. A tenth of the stream counts as added, since rounding scales with that."""
    errors = []
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        is_inner = 0 < index < len(expected) - 1 and expected[index - 1].shape == theirs.shape
        added = _lengths(theirs - expected[index - 1] if is_inner else theirs)
        errors.append(over_rows(_lengths(ours - theirs) / (added + _lengths(theirs) / 10)))
    return float(mx.stack(errors).max())


def _lengths(rows: mx.array) -> mx.array:
    return mx.linalg.norm(rows.astype(mx.float32), axis=-1)
