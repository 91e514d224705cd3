"""How likely drafts are to be accepted.

A draft's log odds are the sum of two parts: the drafter's long-run record for drafts of its class,
learned slowly across requests, and the ease of the present text, which one request follows
quickly. All classes share the ease, so a shallow round also tells what a deep one would gain.
"""

from collections.abc import Sequence
from math import exp, sqrt

# Variances of log odds.
GUESSED = 0.6**2
MEASURED = 0.2**2
RECORD_DRIFT = 0.005**2  # each draft
EASE = 0.7**2  # between texts

EASE_TOKENS = 600  # the length of text over which its ease is mostly forgotten
AGEING_STEP = 16  # tokens
FIRST_TOKENS, RECORD_TOKENS = 100, 3000  # the text that a new and a settled record stand for
LEAST_CHANCE = 0.01  # keeps odds finite, and within reach of new evidence


class Record:
    """A drafter's long-run acceptance by class: the head's depth, or a copy's match length."""

    def __init__(self, chances: Sequence[float], *, measured: bool) -> None:
        bounded = [min(max(chance, LEAST_CHANCE), 1 - LEAST_CHANCE) for chance in chances]
        self.odds = [chance / (1 - chance) for chance in bounded]
        self._variance = [MEASURED if measured else GUESSED] * len(chances)
        self._tokens = RECORD_TOKENS if measured else FIRST_TOKENS

    def chances(self) -> list[float]:
        return [odds / (1 + odds) for odds in self.odds]

    def absorb(self, ease: float, tokens: int) -> float:
        """Ease that lasts is the drafter's own, so take in part of it. Returns the rest."""
        self._tokens = min(self._tokens + tokens, RECORD_TOKENS)
        part: float = ease ** (tokens / self._tokens)
        self.odds = [odds * part for odds in self.odds]
        return ease / part

    def learn(self, index: int, surprise: float, information: float) -> None:
        variance = self._variance[index] + RECORD_DRIFT
        self._variance[index] = variance = variance / (1 + variance * information)
        odds = self.odds[index] * exp(variance * surprise)
        if not LEAST_CHANCE < odds < 1 / LEAST_CHANCE:
            odds = min(max(odds, LEAST_CHANCE), 1 / LEAST_CHANCE)
        self.odds[index] = odds


class Acceptance:
    """A drafter's acceptance in one request: an extended Kalman filter over the text's ease."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._ease = 1.0  # multiplies the odds
        self._variance = EASE
        self._passed = 0

    def chances(self, optimism: float = 0.0) -> list[float]:
        """The chance for each class, raised by `optimism` standard deviations."""
        difficulty = exp(-optimism * sqrt(self._variance)) / self._ease
        return [odds / (odds + difficulty) for odds in self._record.odds]

    def observe(self, classes: Sequence[int], accepted: int) -> None:
        """Note a run of drafts. Those behind the first rejected one say nothing."""
        record = self._record
        total_surprise = total_information = 0.0
        for position, index in enumerate(classes[: accepted + 1]):
            odds = record.odds[index] * self._ease
            chance = odds / (1 + odds)
            surprise, information = (position < accepted) - chance, chance * (1 - chance)
            record.learn(index, surprise, information)
            total_surprise += surprise
            total_information += information
        self._variance /= 1 + self._variance * total_information
        self._ease *= exp(self._variance * total_surprise)

    def advance(self, tokens: int) -> None:
        """The text has moved on, so what it showed earlier counts for less."""
        self._passed += tokens
        if self._passed < AGEING_STEP:
            return
        tokens, self._passed = self._passed, 0
        kept = exp(-tokens / EASE_TOKENS)
        self._ease = self._record.absorb(self._ease, tokens) ** kept
        self._variance = EASE + kept * kept * (self._variance - EASE)
