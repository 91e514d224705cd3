"""A bound on the memory that reading a chunk of a prompt takes, apart from weights and caches.

Attention that MLX does not fuse holds a score for each head, row and token of context. Its
`force_fused` is no way out: it raises for heads of 512, and on every back end without the kernel.
"""

from bisect import bisect_right
from dataclasses import dataclass

from mtplxd.models.narrow import FEW_ROWS


@dataclass(frozen=True)
class Footprint:
    fixed: int = 0
    per_row: int = 0
    per_score: int = 0  # for each row and token of context
    per_few_score: int = 0  # the same in a pass of few rows, which is fused less often
    per_token: int = 0  # of a context that more than a few rows expand or widen

    def bytes_at(self, rows: int, context: int) -> int:
        """For `rows` that follow `context` tokens."""
        few = min(rows, FEW_ROWS) * self.per_few_score
        many = rows * self.per_score + self.per_token if rows > FEW_ROWS else 0
        return self.fixed + rows * self.per_row + (context + rows) * max(few, many)

    def most_rows(self, budget: int, context: int, most: int) -> int:
        """The longest chunk, up to `most`, that fits. It is never cut below a few rows."""
        if self.bytes_at(most, context) <= budget:
            return most
        sizes = range(FEW_ROWS, most, FEW_ROWS)
        fitting = bisect_right(sizes, budget, key=lambda rows: self.bytes_at(rows, context))
        return min(most, max(fitting, 1) * FEW_ROWS)
