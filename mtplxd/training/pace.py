"""How fast this machine writes, so that each batch is one that it can finish in time."""

import time
from dataclasses import dataclass

import mlx.core as mx

from mtplxd.training.teacher import Teacher

# Two rows of each batch are held out.
LEAST_ROWS = 4
# The text that the CPU's defaults gather.
USEFUL_TOKENS = 400_000


@dataclass(frozen=True)
class Pace:
    step_seconds: dict[int, float]  # by the number of rows

    @classmethod
    def measure(cls, teacher: Teacher, most_rows: int, seconds: float) -> "Pace":
        """Time ever wider steps, for about this long."""
        found: dict[int, float] = {}
        rows, deadline = min(LEAST_ROWS, most_rows), time.monotonic() + seconds
        while rows not in found:
            # The first step of a shape pays for buffers and kernels.
            found[rows] = min(_time_step(teacher, rows) for _ in range(2))
            if time.monotonic() + 4 * found[rows] < deadline:
                rows = min(2 * rows, most_rows)
        return cls(found)

    def rows_for(self, length: int, seconds: float) -> int:
        """Rows open with a prompt, so a few whole ones hold more reply than many that are cut."""
        fitting = [rows for rows, step in self.step_seconds.items() if step * length <= seconds]
        return max(fitting, default=min(self.step_seconds))

    def forecast(self, seconds: float, tokens: int) -> str:
        rate = max(rows / step for rows, step in self.step_seconds.items())
        text = (
            f"This model writes at most {rate:,.0f} tokens a second here. A useful head needs "
            f"about {USEFUL_TOKENS:,}, which take {_duration(USEFUL_TOKENS / rate)} or more, "
            "before training."
        )
        if rate * seconds < min(tokens, USEFUL_TOKENS):
            text += f" --write-minutes allows at most {rate * seconds:,.0f}; raise it for more."
        return text


def _time_step(teacher: Teacher, rows: int) -> float:
    started = time.monotonic()
    states = teacher.states(mx.zeros((rows, 1), mx.int32), teacher.new_cache(rows, 1))
    mx.eval(teacher.logits(states[:, 0]))
    return time.monotonic() - started


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"
