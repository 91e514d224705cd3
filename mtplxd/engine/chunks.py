"""How much of which prompts a step reads. A step cannot be interrupted, so it is sized by time."""

from mtplxd.engine.sequence import Sequence

_STEP_SECONDS = 0.25  # the wait of a request that arrives, or of a cancel
_PLAIN_STEPS = 4  # the wait of a reply that is being written
_STRETCH = 1.5  # of a chunk, to finish a prompt
_MOST_PASSED_OVER = 8  # steps


class Chunker:
    def __init__(self, least: int, most: int) -> None:
        """Chunks are multiples of `least` rows."""
        self._least, self._most = least, most
        self._row_seconds = 0.0

    def plan(
        self, reading: list[Sequence], plain_seconds: float | None, room: int
    ) -> dict[Sequence, int]:
        """The tokens that each sequence reads. `plain_seconds` is given if others are decoding.

        The shortest of the most urgent goes first, and one that has waited long before any.
        `room` is the most tokens that memory allows.
        """
        budget, chunks = min(self._budget(plain_seconds), room), dict[Sequence, int]()
        most = min(room, int(budget * _STRETCH))
        for sequence in sorted(reading, key=_turn):
            sequence.passed_over += 1
            left = sequence.unread
            if sequence.checkpoints:
                left = sequence.checkpoints[0] - sequence.num_computed_tokens
            # Only whole prompts join another's chunk: part of one would just hold that one up.
            if left <= most or not chunks:
                chunks[sequence] = tokens = left if left <= most else budget
                most, sequence.passed_over = most - tokens, 0
        return chunks

    def observe(self, rows: int, seconds: float) -> None:
        """Note a step that read prompts."""
        if rows >= self._least:
            each = seconds / rows
            self._row_seconds = (each + (self._row_seconds or each)) / 2

    def _budget(self, plain_seconds: float | None) -> int:
        if not self._row_seconds:
            return self._least
        seconds = min(_STEP_SECONDS, _PLAIN_STEPS * (plain_seconds or _STEP_SECONDS))
        multiples = int(seconds / self._row_seconds) // self._least
        return min(max(multiples, 1) * self._least, self._most)


def _turn(sequence: Sequence) -> tuple[int, int, int]:
    overdue = max(0, sequence.passed_over + 1 - _MOST_PASSED_OVER)
    return -overdue, sequence.request.priority, sequence.unread
