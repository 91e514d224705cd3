"""How much text to gather and how long to train, with defaults that suit the device."""

import math
from dataclasses import dataclass, replace

from mtplxd.models.backend import current_backend
from mtplxd.training.teacher import Teacher

LEAST_ROWS = 4  # in a batch of text, of which two are held out
USEFUL_TOKENS = 400_000  # the text that the CPU's defaults gather
_KEPT_STATE_BYTES = 2**30


@dataclass(frozen=True)
class TrainingConfig:
    """The sizes and limits of a run. Each stage ends at its count or its minutes."""

    tokens: int = 0
    write_minutes: float = 15.0
    steps: int = 0
    train_minutes: float = 20.0
    batch_size: int = 0
    seed: int = 0
    row_length: int = 512
    rows_at_once: int = 0
    unrolled: int = 0

    def fitted(self, teacher: Teacher) -> "TrainingConfig":
        """A copy with a default that suits the model and the device for each count that is 0."""
        gpu, memory = current_backend().on_gpu, current_backend().capacity()
        length = min(self.row_length, teacher.max_positions)
        tokens = self.tokens or (50_000_000 if gpu else USEFUL_TOKENS)
        cache_rows = memory / 3 / (teacher.cache_bytes_per_token * length)
        at_once = min(_power_of_two(cache_rows, 2048 if gpu else 128), -(-tokens // length))
        batch_size = _power_of_two(memory / teacher.hidden_size / 3.5e6, 32 if gpu else 2)
        return replace(
            self,
            tokens=tokens,
            batch_size=self.batch_size or batch_size,
            row_length=length,
            rows_at_once=self.rows_at_once or max(at_once, LEAST_ROWS),
            unrolled=self.unrolled or (4 if gpu else 3),
        )

    def keeps_states(self, teacher: Teacher) -> bool:
        """Whether the target's states fit in memory, so that training need not run it again."""
        return 2 * self.tokens * teacher.hidden_size <= _KEPT_STATE_BYTES


def _power_of_two(wanted: float, most: int) -> int:
    return min(1 << int(math.log2(max(wanted, 1))), most)
