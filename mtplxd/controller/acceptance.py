"""The chance that a draft is accepted: by its class for the model, and scaled for each request."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cache

from mtplxd.schema.model import MAX_DRAFTS

# N-gram matches of at least each length form a class. The chances are first guesses.
MATCH_LENGTHS = (0, 3, 4, 6, 8, 12, 16, 32)
MATCH_CHANCES = (0.2, 0.3, 0.4, 0.5, 0.65, 0.75, 0.88, 0.95)

_MODEL_DRAFTS, _REQUEST_ROUNDS = 1000, 100  # how much each remembers
_GUESS_DRAFTS = 10  # for how many a first guess counts


class Acceptance:
    """A drafter's fading counts of drafts, by class: a position, a margin or a length of match."""

    def __init__(
        self, chances: Sequence[float], measured: bool = False, *, in_line: bool = False
    ) -> None:
        """With `in_line`, a class that has had no draft fares as the one before it."""
        self.chances, self._unseen = list(chances), 0 if in_line and not measured else len(chances)
        self._drafts = [_GUESS_DRAFTS * (10 if measured else 1)] * len(chances)

    def observe(self, index: int, accepted: bool) -> None:
        self._drafts[index] = min(self._drafts[index] + 1, _MODEL_DRAFTS)
        self.chances[index] += (accepted - self.chances[index]) / self._drafts[index]
        if index + 1 >= self._unseen:
            self.chances[index:] = [self.chances[index]] * len(self.chances[index:])
            self._unseen = index + 1


class RequestAcceptance:
    """A drafter's acceptance in one request, whose text may be easier or harder than most."""

    def __init__(self, of_model: Acceptance) -> None:
        self._of_model = of_model
        self._rejected = self._expected = 0.0  # rejections, and those that the model would have

    def chances(self) -> list[float]:
        scale = (_GUESS_DRAFTS + self._rejected) / (_GUESS_DRAFTS + self._expected)
        return [max(0.01, 1 - scale * (1 - chance)) for chance in self._of_model.chances]

    def observe(self, classes: Iterable[int], accepted: int) -> None:
        """Count a round's drafts. Those behind the first rejected one say nothing."""
        for position, index in zip(range(accepted + 1), classes, strict=False):
            self._rejected += position == accepted
            self._expected += 1 - self._of_model.chances[index]
            self._of_model.observe(index, position < accepted)

    def fade(self) -> None:
        """The text has moved on by a round."""
        self._rejected -= self._rejected / _REQUEST_ROUNDS
        self._expected -= self._expected / _REQUEST_ROUNDS


@cache
def match_classes(length: int) -> list[int]:
    """The class of each draft from a match. Each one accepted makes the match a token longer."""
    return [bisect_right(MATCH_LENGTHS, length + n) - 1 for n in range(MAX_DRAFTS)]
