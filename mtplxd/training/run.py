"""One run of `mtplxd train-head`: gather text, train, measure, save."""

import hashlib
import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np

from mtplxd import cpu
from mtplxd.checkpoints.hub import locate
from mtplxd.drafters.discovery import read_checkpoint
from mtplxd.drafters.mtp.trained import save_head
from mtplxd.errors import UsageError
from mtplxd.host.interrupts import saving_on_interrupt
from mtplxd.models.backend import default_model
from mtplxd.settings import Settings
from mtplxd.training.corpus import Corpus
from mtplxd.training.gathering import Gathering, Progress
from mtplxd.training.learner import Learner, new_head
from mtplxd.training.recipe import Recipe
from mtplxd.training.teacher import Teacher, memory_bytes, on_gpu
from mtplxd.training.user_text import read_documents, to_rows
from mtplxd.training.workspace import Workspace

_PASSES = 8
_WIDE_HEAD_TOKENS = 3_000_000
_CHECKPOINT_SECONDS = 30
_SAVING_SECONDS = 20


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
    stored = read_checkpoint(model, locate(model, with_code=trusted))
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

    target = {"id": model, "fingerprint": stored.fingerprint}
    identity = {"model": target["fingerprint"], "data": digest, **asdict(recipe)}
    for name in ("steps", "train_minutes", "write_minutes"):  # which a resumed run may change
        del identity[name]
    with workspace.claim(identity):
        corpus = _gather(teacher, recipe, given, workspace, progress)
        training, held_out = corpus[~corpus.held_out], corpus[corpus.held_out][:256]
        del corpus
        if not len(training) or not len(held_out):
            raise UsageError(
                "Too little text is left once loops are dropped. Raise --write-minutes. Or choose "
                "a new --out, and raise --tokens or pass varied text with --data."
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
        save_head(out, learner.head, vocabulary.tolist(), target, asdict(recipe) | done, acceptance)
    return report


def _gather(
    teacher: Teacher, recipe: Recipe, given: Corpus | None, workspace: Workspace, progress: Progress
) -> Corpus:
    """Have the model write text, or read the user's, one saved batch at a time."""
    if given is not None and not recipe.keeps_states(teacher):
        return given
    gathering = Gathering(teacher, recipe, given, workspace, progress)
    # Training must go on with the text that it began with.
    if not (gathering.parts and workspace.has_checkpoint()):
        with saving_on_interrupt(_SAVING_SECONDS):
            gathering.run()
    corpus = Corpus.join(gathering.parts)
    progress(gathering.stage, 1, f"{corpus.counted.sum():,} usable tokens")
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
    if workspace.has_checkpoint():
        step, seconds = workspace.resume(learner.restore, like=learner.state())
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
