"""How likely drafts are to be accepted.

A draft's log odds are the sum of two parts: the drafter's long-run record for drafts of its class,
learned slowly across requests, and an offset for the present text, which one request follows
quickly. All classes share the offset, so a shallow round also tells what a deep one would gain.
"""

from collections.abc import Sequence
from math import exp, sqrt

# Variances of log odds.
GUESSED = 0.6**2
MEASURED = 0.2**2
RECORD_DRIFT = 0.005**2  # each draft
TEXT_VARIANCE = 0.7**2  # between texts

TEXT_TOKENS = 600  # the length of text over which its offset is mostly forgotten
AGEING_STEP = 16  # tokens
FIRST_TOKENS, RECORD_TOKENS = 100, 3000  # the text that a new and a settled record stand for
LEAST_CHANCE = 0.01  # keeps odds finite, and within reach of new evidence


class Record:
    """A drafter's long-run acceptance by class: a draft's depth, margin or length of match."""

    def __init__(self, chances: Sequence[float], *, measured: bool) -> None:
        bounded = [min(max(chance, LEAST_CHANCE), 1 - LEAST_CHANCE) for chance in chances]
        self.odds = [chance / (1 - chance) for chance in bounded]
        self._variance = [MEASURED if measured else GUESSED] * len(chances)
        self._tokens = RECORD_TOKENS if measured else FIRST_TOKENS

    def chances(self) -> list[float]:
        return [odds / (1 + odds) for odds in self.odds]

    def absorb(self, odds_ratio: float, tokens: int) -> float:
        """A lasting odds ratio is the drafter's own, so take in part of it. Returns the rest."""
        self._tokens = min(self._tokens + tokens, RECORD_TOKENS)
        part: float = odds_ratio ** (tokens / self._tokens)
        self.odds = [_bounded(odds * part) for odds in self.odds]
        return odds_ratio / part

    def learn(self, index: int, surprise: float, information: float) -> None:
        variance = self._variance[index] + RECORD_DRIFT
        self._variance[index] = variance = variance / (1 + variance * information)
        self.odds[index] = _bounded(self.odds[index] * exp(variance * surprise))


def _bounded(odds: float) -> float:
    return min(max(odds, LEAST_CHANCE), 1 / LEAST_CHANCE)


class Acceptance:
    """A drafter's acceptance in one request: an extended Kalman filter over its text's offset."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._odds_ratio = 1.0
        self._variance = TEXT_VARIANCE
        self._passed = 0

    def chances(self, optimism: float = 0.0) -> list[float]:
        """The chance for each class, raised by `optimism` standard deviations."""
        inverse = 1 / (self.factor(optimism) * self._odds_ratio)
        return [odds / (odds + inverse) for odds in self._record.odds]

    def factor(self, sigmas: float) -> float:
        """What this many standard deviations multiply the odds by."""
        return exp(sigmas * sqrt(self._variance))

    def observe(self, classes: Sequence[int], accepted: int) -> None:
        """Note a run of drafts. Those behind the first rejected one say nothing."""
        record = self._record
        total_surprise = total_information = 0.0
        for position, index in enumerate(classes[: accepted + 1]):
            odds = record.odds[index] * self._odds_ratio
            chance = odds / (1 + odds)
            surprise, information = (position < accepted) - chance, chance * (1 - chance)
            record.learn(index, surprise, information)
            total_surprise += surprise
            total_information += information
        self._variance /= 1 + self._variance * total_information
        self._odds_ratio *= exp(self._variance * total_surprise)

    def advance(self, tokens: int) -> None:
        """The text has moved on, so what it showed earlier counts for less."""
        self._passed += tokens
        if self._passed < AGEING_STEP:
            return
        tokens, self._passed = self._passed, 0
        kept = exp(-tokens / TEXT_TOKENS)
        self._odds_ratio = self._record.absorb(self._odds_ratio, tokens) ** kept
        self._variance = TEXT_VARIANCE + kept * kept * (self._variance - TEXT_VARIANCE)
