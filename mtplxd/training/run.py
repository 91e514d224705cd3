"""One run of `mtplxd train-head`: gather text, train, measure, save."""

import hashlib
import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Protocol

import mlx.core as mx
import numpy as np

from mtplxd import cpu
from mtplxd.errors import UsageError
from mtplxd.models.discovery import StoredTrunk
from mtplxd.models.hub import default_model, locate
from mtplxd.models.trained import save_head
from mtplxd.settings import Settings
from mtplxd.training.corpus import Corpus
from mtplxd.training.learner import Learner, new_head
from mtplxd.training.recipe import Recipe
from mtplxd.training.teacher import Teacher, memory_bytes, on_gpu
from mtplxd.training.user_text import read_documents, to_rows
from mtplxd.training.workspace import Workspace
from mtplxd.training.writing import write_rows

_PASSES = 8
_WIDE_HEAD_TOKENS = 3_000_000
_CHECKPOINT_SECONDS = 30


class Progress(Protocol):
    def __call__(self, stage: str, share: float, detail: str) -> None: ...


@dataclass(frozen=True)
class Report:
    model: str
    head: str
    tokens: int
    held_out_tokens: int
    vocabulary: int
    steps: int
    acceptance: list[float]


def train_head(
    settings: Settings, out: Path, recipe: Recipe, data: Path | None, progress: Progress
) -> Report:
    workspace = Workspace(out)
    workspace.check()
    documents = read_documents(data) if data else None
    model, trusted = settings.model or default_model(), settings.trust_remote_code
    stored = StoredTrunk.read(model, locate(model, with_code=trusted))
    cpu.use_fast_blas()
    if not on_gpu():
        # Each batch needs the same large buffers, and fresh pages are slow.
        mx.set_cache_limit(memory_bytes() // 3)
    teacher = Teacher(stored, trust_remote_code=trusted)
    recipe = recipe.fitted(teacher)
    given = digest = None
    if documents:
        digest = hashlib.sha256(json.dumps(documents).encode()).hexdigest()[:16]
        length, limit = recipe.row_length, recipe.tokens
        given = to_rows(documents, teacher.tokenizer, length=length, limit=limit, seed=recipe.seed)

    trunk = {"id": model, "fingerprint": stored.fingerprint}
    identity = {"model": trunk["fingerprint"], "data": digest, **asdict(recipe)}
    del identity["steps"], identity["train_minutes"]  # a run may be resumed with other limits
    with workspace.claim(identity):
        corpus = _gather(teacher, recipe, given, workspace, progress)
        training, held_out = corpus[~corpus.held_out], corpus[corpus.held_out][:256]
        del corpus
        if not len(training) or not len(held_out):
            raise UsageError(
                "Too little text is left once loops are dropped. Choose a new --out, and raise "
                "--tokens or --write-minutes, or pass varied text with --data."
            )
        mx.clear_cache()
        mx.random.seed(recipe.seed)
        tokens, vocabulary = int(training.counted.sum()), training.vocabulary(teacher.vocab_size)
        learner = Learner(teacher, new_head(teacher, tokens >= _WIDE_HEAD_TOKENS), vocabulary)
        steps = _train(learner, training, recipe, teacher.max_positions, workspace, progress)

        progress("Measuring", 0, "")
        acceptance = learner.acceptance(held_out, min(recipe.batch_size, 8))
        progress("Measuring", 1, "")
        report = Report(
            model, str(out), tokens, int(held_out.counted.sum()), len(vocabulary), steps, acceptance
        )
        done = {"data": digest, "trained_tokens": tokens, "trained_steps": steps}
        save_head(out, learner.head, vocabulary.tolist(), trunk, asdict(recipe) | done, acceptance)
    return report


def _gather(
    teacher: Teacher, recipe: Recipe, given: Corpus | None, workspace: Workspace, progress: Progress
) -> Corpus:
    """Have the model write text, or read the user's, one saved batch at a time."""
    keep_states, length = recipe.keeps_states(teacher), recipe.row_length
    if given is not None and not keep_states:
        return given
    stage = "Writing" if given is None else "Reading"
    rows = recipe.rows_at_once if given is None else recipe.batch_size
    total = recipe.tokens if given is None else given.tokens.size
    saved = list(workspace.texts())
    parts = [part for part, _ in saved]
    seconds = saved[-1][1] if saved else 0.0
    started, limit = time.monotonic() - seconds, 60 * recipe.write_minutes

    def go_on(written: int) -> bool:
        done, spent = len(parts) * rows * length + written, time.monotonic() - started
        progress(stage, min(max(done / total, spent / limit), 0.99), f"{done:,} tokens")
        # Rows open with a prompt, so a first batch that is cut too soon holds no reply.
        return spent < limit or done < rows * length // 4

    while len(parts) * rows * length < total and seconds < limit:
        index = len(parts)
        if given is None:
            seed = recipe.seed * 1_000_003 + index
            part = write_rows(
                teacher, rows=rows, length=length, seed=seed, keep_states=keep_states, go_on=go_on
            )
        else:
            part = given[index * rows : (index + 1) * rows]
            states = np.array(teacher.states(mx.array(part.tokens)).astype(mx.float16))
            part = Corpus(part.tokens, part.counted, part.held_out, states)
            go_on(part.tokens.size)
        seconds = time.monotonic() - started
        workspace.add_text(index, part, seconds)
        parts.append(part)
    corpus = Corpus.join(parts)
    progress(stage, 1, f"{corpus.counted.sum():,} usable tokens")
    return corpus


def _train(
    learner: Learner,
    corpus: Corpus,
    recipe: Recipe,
    max_positions: int,
    workspace: Workspace,
    progress: Progress,
) -> int:
    step, seconds = 0, 0.0
    if checkpoint := workspace.checkpoint():
        state, step, seconds = checkpoint
        learner.restore(state)
    steps = recipe.steps or -(-_PASSES * len(corpus) // recipe.batch_size)
    started, saved_at = time.monotonic() - seconds, seconds
    previous, hit_rate = None, 0.0
    while (share := max(step / steps, seconds / (60 * recipe.train_minutes))) < 1:
        # Warm up, hold, then fall to zero at whichever limit comes first.
        rate = min((step + 1) / min(30, steps / 4), 1, (1 - share) / 0.7)
        current = learner.step(batch_at(corpus, recipe, step, max_positions), recipe.unrolled, rate)
        # Wait for the step before this one, so that the device is never idle.
        if previous is not None:
            hit_rate += (float(previous) - hit_rate) / min(step, 20)
        previous, step, seconds = current, step + 1, time.monotonic() - started
        if seconds - saved_at >= _CHECKPOINT_SECONDS:
            workspace.save_checkpoint(learner.state(), step, seconds)
            saved_at = seconds
        progress("Training", share, f"step {step:,}, guessing {hit_rate:.1%} of the text")
    workspace.save_checkpoint(learner.state(), step, seconds)
    progress("Training", 1, f"{step:,} steps")
    return step


def batch_at(corpus: Corpus, recipe: Recipe, step: int, max_positions: int) -> Corpus:
    """The rows of one step: a function of its number, so that a resumed run sees the same."""
    size, length = recipe.batch_size, recipe.row_length
    turn, start = divmod(step * size, len(corpus))
    order = np.random.default_rng([recipe.seed, turn]).permutation(len(corpus))
    # Now and then rows are joined end to end, for a head that also works deep into a context.
    every, longest = (16, 4096) if on_gpu() else (32, 2048)
    joined = min(longest, max_positions) // length if step % every == every - 1 else 1
    batch = corpus[order.take(start + np.arange(max(size // joined, 1) * joined), mode="wrap")]
    if joined == 1:
        return batch
    tokens = batch.tokens.reshape(-1, joined * length)
    no_states = np.zeros((*tokens.shape, 0), np.float16)
    return Corpus(tokens, batch.counted.reshape(tokens.shape), batch.held_out[::joined], no_states)
