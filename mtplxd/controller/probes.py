"""When to spend a round on something other than the best guess."""

from collections.abc import Mapping

# The share of time that probing one kind of round may be expected to lose.
BUDGET = 0.0005
# Even a kind that may well be the best is not free to try.
LEAST_LOSS = 0.01


class Probes:
    """Each kind of round earns its next probe as others run, sooner the less it may lose."""

    def __init__(self, kinds: int) -> None:
        self._round = 0
        self._last_check = 0
        self._last_run = [0] * kinds

    def ran(self, kind: int, *, probing: bool) -> None:
        self._round += 1
        self._last_run[kind] = self._round
        if probing:
            self._last_check = self._round

    def due(self, interval: int) -> bool:
        return self._round - self._last_check >= interval

    def pick(self, losses: Mapping[int, float]) -> int | None:
        """The kind whose probe is the most overdue, given the share of a round each may lose."""
        self._last_check = self._round
        earned = {
            kind: BUDGET * (self._round - self._last_run[kind]) / max(loss, LEAST_LOSS)
            for kind, loss in losses.items()
        }
        kind = max(earned, key=earned.__getitem__, default=None)
        return kind if kind is not None and earned[kind] >= 1 else None
