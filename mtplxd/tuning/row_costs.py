"""What a pass of the target costs by its number of rows, which decides how far drafting pays."""

from statistics import median
from time import perf_counter

import mlx.core as mx

from mtplxd.models.protocols import ForwardBatch, LoadedModel, Span

MOST_ROWS = 8
_CONTEXT_TOKENS, _REPEATS = 64, 5


def row_seconds(model: LoadedModel) -> list[float]:
    """The time of a pass and its logits for 1 to 8 rows. Call it on the model's thread."""
    target, cache = model.target, model.target.new_cache()
    context = min(_CONTEXT_TOKENS, model.info.context_length - MOST_ROWS)
    tokens = mx.arange(1, context + 1, dtype=mx.int32) % model.info.vocab_size
    mx.eval(target.forward(ForwardBatch.appending([Span(cache, context)], tokens)), cache.arrays())

    def timed(rows: int) -> float:
        started = perf_counter()
        mx.eval(
            target.logits(
                target.forward(ForwardBatch.appending([Span(cache, rows, True)], tokens[:rows]))
            )
        )
        seconds = perf_counter() - started
        cache.rollback(rows)
        return seconds

    # The counts take turns, so that heat and load fall on all alike. A first use may compile.
    _, *turns = ([timed(rows + 1) for rows in range(MOST_ROWS)] for _ in range(_REPEATS + 1))
    return [median(each) for each in zip(*turns, strict=True)]
