"""Chunked prefill. A step cannot be interrupted, so its chunks are sized by measured time."""

from mtplxd.engine.sequence import SequenceState

_STEP_SECONDS = 0.25  # the wait of a request that arrives, or of a cancel
_PLAIN_STEPS = 4  # the wait of a reply that is being decoded
_STRETCH = 1.5  # of a chunk, to finish a prompt
_MOST_PASSED_OVER = 8  # steps


class Chunker:
    """Chooses how many tokens of which prompts a step prefills."""

    def __init__(self, least: int, most: int) -> None:
        """Chunks are multiples of `least` rows."""
        self._least, self._most = least, most
        self._row_seconds = 0.0

    def schedule(
        self, prefilling: list[SequenceState], plain_seconds: float | None, limit: int
    ) -> dict[SequenceState, int]:
        """The tokens that each sequence prefills. `plain_seconds` is given if others are decoding.

        A prompt that has waited long goes first, then the shortest of the most urgent.
        `limit` is the most tokens that memory allows.
        """
        budget, chunks = min(self._budget(plain_seconds), limit), dict[SequenceState, int]()
        most = min(limit, int(budget * _STRETCH))
        for sequence in sorted(prefilling, key=_order):
            sequence.passed_over += 1
            left, is_whole = sequence.next_chunk()
            # Only whole prompts join another's chunk: part of one would just hold that one up.
            if left and (left <= most or not chunks):
                chunks[sequence] = tokens = left if left <= most or is_whole else budget
                most, sequence.passed_over = most - tokens, 0
        return chunks

    def observe(self, rows: int, seconds: float) -> None:
        """Note a step that prefilled."""
        if rows >= self._least:
            each = seconds / rows
            self._row_seconds = (each + (self._row_seconds or each)) / 2

    def _budget(self, plain_seconds: float | None) -> int:
        if not self._row_seconds:
            return self._least
        multiples = int(step_seconds(plain_seconds) / self._row_seconds) // self._least
        return min(max(multiples, 1) * self._least, self._most)


def step_seconds(plain_seconds: float | None) -> float:
    """How long a step may spend on prompts."""
    return min(_STEP_SECONDS, _PLAIN_STEPS * (plain_seconds or _STEP_SECONDS))


def _order(sequence: SequenceState) -> tuple[int, int, int]:
    overdue = max(0, sequence.passed_over + 1 - _MOST_PASSED_OVER)
    return -overdue, sequence.request.priority, sequence.num_uncomputed_tokens
