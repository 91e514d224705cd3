"""The first stage of a run: batches of text, until there are enough or the time is up."""

import time
from collections.abc import Callable

import mlx.core as mx
import numpy as np
import structlog

from mtplxd.host.interrupts import saving_on_interrupt
from mtplxd.training.config import LEAST_ROWS, USEFUL_TOKENS, TrainingConfig
from mtplxd.training.corpus import Corpus
from mtplxd.training.teacher import Teacher
from mtplxd.training.workspace import Workspace
from mtplxd.training.writing import write_rows

log = structlog.get_logger()

_SAVING_SECONDS = 20
# Gets the stage's name, the share of it that is done, and a detail to show.
Progress = Callable[[str, float, str], None]


class TextGatherer:
    """Adds batches to those in the workspace: the user's `given` text, or else the model's."""

    def __init__(
        self,
        teacher: Teacher,
        config: TrainingConfig,
        given: Corpus | None,
        workspace: Workspace,
        progress: Progress,
    ) -> None:
        self._teacher, self._config, self._given = teacher, config, given
        self._workspace, self._progress = workspace, progress
        self._stage = "Writing" if given is None else "Reading"
        self._wanted = config.tokens if given is None else given.tokens.size
        self._limit = 60 * config.write_minutes
        saved = list(workspace.texts(teacher.vocab_size))
        self._parts = [part for part, _ in saved]
        # Rows that loop are dropped, and still count.
        rows = config.rows_at_once if given is None else config.batch_size
        self._done = sum(metadata.tokens or rows * config.row_length for _, metadata in saved)
        self._in_batch, self._step_seconds = 0, dict[int, float]()
        self._started = time.monotonic() - (saved[-1][1].seconds if saved else 0.0)

    def run(self) -> Corpus:
        """Gather what is missing, one saved batch at a time, and return all of the text."""
        # Training must go on with the text that it began with.
        if not (self._parts and self._workspace.has_checkpoint()):
            with saving_on_interrupt(_SAVING_SECONDS):
                while not self._parts or (self._done < self._wanted and self._seconds_left > 0):
                    self._add(self._write() if self._given is None else self._prefill(self._given))
        corpus = Corpus.join(self._parts)
        self._progress(self._stage, 1, f"{corpus.counted.sum():,} usable tokens")
        return corpus

    def _write(self) -> Corpus:
        config = self._config
        if not self._step_seconds:
            self._step_seconds = _time_steps(self._teacher, config.rows_at_once, self._limit / 20)
            log.info(_forecast(self._step_seconds, self._limit, config.tokens))
        # Rows open with a prompt, so a few whole ones hold more reply than many that are cut.
        longest_step = self._seconds_left / config.row_length
        fitting = [rows for rows, seconds in self._step_seconds.items() if seconds <= longest_step]
        return write_rows(
            self._teacher,
            rows=max(fitting, default=min(self._step_seconds)),
            length=config.row_length,
            seed=config.seed * 1_000_003 + len(self._parts),
            keep_states=config.keeps_states(self._teacher),
            on_step=self._report,
            on_interrupt=lambda part: self._add(part) if len(part) else None,
        )

    @property
    def _seconds_left(self) -> float:
        return self._started + self._limit - time.monotonic()

    def _prefill(self, given: Corpus) -> Corpus:
        start = len(self._parts) * self._config.batch_size
        part = given[start : start + self._config.batch_size]
        states = np.array(self._teacher.states(mx.array(part.tokens)).astype(mx.float16))
        self._report(part.tokens.size)
        return Corpus(part.tokens, part.counted, part.held_out, states)

    def _report(self, tokens: int) -> bool:
        """Show the progress at this many tokens of a batch. Returns whether time is left."""
        self._in_batch, done = tokens, self._done + tokens
        share = max(done / self._wanted, 1 - self._seconds_left / self._limit)
        self._progress(self._stage, min(share, 0.99), f"{done:,} tokens")
        return self._seconds_left > 0

    def _add(self, part: Corpus) -> None:
        seconds = time.monotonic() - self._started
        self._workspace.add_text(len(self._parts), part, seconds, self._in_batch)
        self._parts.append(part)
        self._done += self._in_batch


def _time_steps(teacher: Teacher, most_rows: int, seconds: float) -> dict[int, float]:
    """The time of a decoding step by its rows, for ever wider steps within about this long."""

    def time_step() -> float:
        started = time.monotonic()
        states = teacher.states(mx.zeros((rows, 1), mx.int32), teacher.new_cache(rows, 1))
        mx.eval(teacher.logits(states[:, 0]))
        return time.monotonic() - started

    found: dict[int, float] = {}
    rows, deadline = min(LEAST_ROWS, most_rows), time.monotonic() + seconds
    while rows not in found:
        found[rows] = min(time_step(), time_step())  # A shape's first pays for buffers and kernels.
        if time.monotonic() + 4 * found[rows] < deadline:
            rows = min(2 * rows, most_rows)
    return found


def _forecast(step_seconds: dict[int, float], seconds: float, tokens: int) -> str:
    rate = max(rows / step for rows, step in step_seconds.items())
    text = (
        f"This model writes at most {rate:,.0f} tokens a second here. A useful head needs about "
        f"{USEFUL_TOKENS:,}, which take {_duration(USEFUL_TOKENS / rate)} or more, before training."
    )
    if rate * seconds < min(tokens, USEFUL_TOKENS):
        text += f" --write-minutes allows at most {rate * seconds:,.0f}; raise it for more."
    return text


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"
