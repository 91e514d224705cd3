"""Drafts copied from the context: their widths, and their acceptance by length of match."""

from bisect import bisect_right

from mtplxd.schema.model import MAX_DRAFTS

# The widths whose costs are stored with what was learned.
COPY_WIDTHS = (1, 2, 3, 5, 7, 11, 15)


# Matches of at least each length form a class. The chances are first guesses.
MATCH_LENGTHS = (0, 3, 4, 6, 8, 12, 16, 32)
COPY_CHANCES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.88, 0.95)
EARLIER_CHANCES = (0.2, 0.2, 0.3, 0.4, 0.55, 0.7, 0.85, 0.95)  # in an earlier reply

_CLASSES = tuple(
    bisect_right(MATCH_LENGTHS, length) - 1 for length in range(MATCH_LENGTHS[-1] + MAX_DRAFTS)
)


def copy_classes(match_length: int, width: int) -> tuple[int, ...]:
    """The class of each draft in a copy. Each one accepted makes the match a token longer."""
    first = min(match_length, MATCH_LENGTHS[-1])
    return _CLASSES[first : first + width]
