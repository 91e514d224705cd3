"""The first stage of a run: batches of text, until there are enough or the time is up."""

import time
from functools import partial
from typing import Protocol

import mlx.core as mx
import numpy as np
import structlog

from mtplxd.training.corpus import Corpus
from mtplxd.training.pace import Pace
from mtplxd.training.recipe import Recipe
from mtplxd.training.teacher import Teacher
from mtplxd.training.workspace import Workspace
from mtplxd.training.writing import write_rows

log = structlog.get_logger()


class Progress(Protocol):
    def __call__(self, stage: str, share: float, detail: str) -> None: ...


class Gathering:
    """It starts from the batches that the workspace holds. `given` is the user's text."""

    def __init__(
        self,
        teacher: Teacher,
        recipe: Recipe,
        given: Corpus | None,
        workspace: Workspace,
        progress: Progress,
    ) -> None:
        self._teacher, self._recipe, self._given = teacher, recipe, given
        self._workspace, self._progress = workspace, progress
        self.stage = "Writing" if given is None else "Reading"
        self._wanted = recipe.tokens if given is None else given.tokens.size
        self._limit = 60 * recipe.write_minutes
        saved = list(workspace.texts(teacher.vocab_size))
        self.parts = [part for part, _ in saved]
        # Rows that loop are dropped, and still count.
        rows = recipe.rows_at_once if given is None else recipe.batch_size
        self._done = sum(notes.tokens or rows * recipe.row_length for _, notes in saved)
        self._in_batch = 0
        self._started = time.monotonic() - (saved[-1][1].seconds if saved else 0.0)

    def run(self) -> None:
        recipe, pace = self._recipe, None
        while not self.parts or (self._done < self._wanted and self._seconds_left > 0):
            if self._given is not None:
                self._read(self._given)
                continue
            if pace is None:
                pace = Pace.measure(self._teacher, recipe.rows_at_once, self._limit / 20)
                log.info(pace.forecast(self._limit, recipe.tokens))
            part = write_rows(
                self._teacher,
                rows=pace.rows_for(recipe.row_length, self._seconds_left),
                length=recipe.row_length,
                seed=recipe.seed * 1_000_003 + len(self.parts),
                keep_states=recipe.keeps_states(self._teacher),
                go_on=self._go_on,
                rescue=partial(self._add, if_any=True),
            )
            self._add(part)

    @property
    def _seconds_left(self) -> float:
        return self._started + self._limit - time.monotonic()

    def _read(self, given: Corpus) -> None:
        start = len(self.parts) * self._recipe.batch_size
        part = given[start : start + self._recipe.batch_size]
        states = np.array(self._teacher.states(mx.array(part.tokens)).astype(mx.float16))
        self._go_on(part.tokens.size)
        self._add(Corpus(part.tokens, part.counted, part.held_out, states))

    def _go_on(self, written: int) -> bool:
        self._in_batch, done = written, self._done + written
        share = max(done / self._wanted, 1 - self._seconds_left / self._limit)
        self._progress(self.stage, min(share, 0.99), f"{done:,} tokens")
        return self._seconds_left > 0

    def _add(self, part: Corpus, *, if_any: bool = False) -> None:
        if len(part) or not if_any:
            seconds = time.monotonic() - self._started
            self._workspace.add_text(len(self.parts), part, seconds, self._in_batch)
            self.parts.append(part)
            self._done += self._in_batch
