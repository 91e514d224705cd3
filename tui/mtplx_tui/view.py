"""What the panels draw. It depends on the events alone, so a replay gives the same picture."""

from collections import deque
from dataclasses import dataclass

from mtplxd.schema.events import Event, RoundRecord, RoundsEvent, StatsEvent
from mtplxd.schema.stats import Stats

KEPT_ROUNDS = 512
KEPT_SAMPLES = 120
SAMPLE_SECONDS = 1.0


@dataclass
class Sample:
    """About a second of decoding. Idle time is left out, so the charts outlast a quiet spell."""

    seconds: float = 0.0
    tokens: int = 0
    plain_speed: float | None = None
    # The rest leave out the rounds of n-gram drafts.
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    needed: float = 0.0  # the accepted drafts at which these rounds would have broken even

    def add(self, round: RoundRecord, stats: Stats) -> None:
        self.seconds += round.seconds
        self.tokens += round.accepted + 1
        self.plain_speed = stats.speed.plain_tokens_per_second
        if round.source != "context":
            self.rounds += 1
            self.drafted += round.depth
            self.accepted += round.accepted
            self.needed += round.depth * (break_even(stats, round.depth) or 0.0)


class View:
    """The latest stats, and the history of rounds that the panels draw."""

    def __init__(self) -> None:
        self.stats = Stats(version="", status="loading", time=0.0, uptime_seconds=0.0)
        self.rounds: deque[RoundRecord] = deque(maxlen=KEPT_ROUNDS)
        self.samples: deque[Sample] = deque(maxlen=KEPT_SAMPLES)
        self.show_totals = False
        self.frozen = False  # a replay that is paused or over
        self._open_sample = Sample()

    @property
    def max_depth(self) -> int:
        return len(self.stats.acceptance.recent)

    @property
    def place(self) -> int:
        """The index of the model that is shown, among the daemon's models."""
        return next((i for i, m in enumerate(self.stats.models) if m.id == self.stats.about), 0)

    def add(self, event: Event) -> None:
        """Requests and decisions need no handling, since the stats list the latest ones."""
        if isinstance(event, StatsEvent):
            if event.stats.about != self.stats.about:  # The history is another model's.
                self.rounds.clear()
                self.samples.clear()
                self._open_sample = Sample()
            self.stats = event.stats
        elif isinstance(event, RoundsEvent):
            self.rounds.extend(event.rounds)
            for round in event.rounds:
                self._open_sample.add(round, self.stats)
                if self._open_sample.seconds >= SAMPLE_SECONDS:
                    self.samples.append(self._open_sample)
                    self._open_sample = Sample()


def break_even(stats: Stats, depth: int) -> float | None:
    return stats.costs[depth].break_even if 0 < depth < len(stats.costs) else None
