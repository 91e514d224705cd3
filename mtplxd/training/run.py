"""One run of `mtplxd train-head`: gather text, train, measure, save."""

import hashlib
import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np

from mtplxd import cpu
from mtplxd.drafters.mtp.trained import save_head
from mtplxd.errors import UsageError
from mtplxd.loader.loading import find_checkpoint
from mtplxd.models.backend import current_backend
from mtplxd.settings import Settings
from mtplxd.training.config import TrainingConfig
from mtplxd.training.corpus import Corpus
from mtplxd.training.gathering import Progress, TextGatherer
from mtplxd.training.teacher import Teacher
from mtplxd.training.trainer import Trainer, new_head
from mtplxd.training.user_text import read_documents, to_rows
from mtplxd.training.workspace import Workspace

_EPOCHS = 8
_WIDE_HEAD_TOKENS = 3_000_000
_CHECKPOINT_SECONDS = 30


@dataclass(frozen=True)
class Report:
    """What a finished run trained on, and how often its head's drafts are accepted."""

    model: str
    head: str
    tokens: int
    held_out_tokens: int
    vocabulary: int
    steps: int
    acceptance: list[float]


def train_head(
    settings: Settings, out: Path, config: TrainingConfig, data: Path | None, progress: Progress
) -> Report:
    workspace = Workspace(out)
    workspace.check()
    documents = read_documents(data) if data else None
    stored = find_checkpoint(settings)
    cpu.use_fast_blas()
    if not current_backend().on_gpu:
        # Each batch needs the same large buffers, and fresh pages are slow.
        mx.set_cache_limit(current_backend().capacity() // 3)
    teacher = Teacher(stored, trust_remote_code=settings.trust_remote_code)
    config = config.fitted(teacher)
    given = digest = None
    if documents:
        digest = hashlib.sha256(json.dumps(documents).encode()).hexdigest()[:16]
        length, limit = config.row_length, config.tokens
        given = to_rows(documents, teacher.tokenizer, length=length, limit=limit, seed=config.seed)

    target = {"id": stored.name, "fingerprint": stored.fingerprint}
    identity = {"model": target["fingerprint"], "data": digest, **asdict(config)}
    for name in ("steps", "train_minutes", "write_minutes"):  # which a resumed run may change
        del identity[name]
    with workspace.claim(identity):
        corpus = given
        if corpus is None or config.keeps_states(teacher):
            corpus = TextGatherer(teacher, config, given, workspace, progress).run()
        training, held_out = corpus[~corpus.held_out], corpus[corpus.held_out][:256]
        del corpus
        if not len(training) or not len(held_out):
            raise UsageError(
                "Too little text is left once loops are dropped. Raise --write-minutes. Or choose "
                "a new --out, and raise --tokens or pass varied text with --data."
            )
        mx.clear_cache()
        mx.random.seed(config.seed)
        tokens, vocabulary = int(training.counted.sum()), training.vocabulary(teacher.vocab_size)
        trainer = Trainer(teacher, new_head(teacher, tokens >= _WIDE_HEAD_TOKENS), vocabulary)
        steps = _train(trainer, training, config, teacher.max_positions, workspace, progress)

        progress("Measuring", 0, "")
        acceptance = trainer.acceptance(held_out, min(config.batch_size, 8))
        progress("Measuring", 1, "")
        done = {"data": digest, "trained_tokens": tokens, "trained_steps": steps}
        save_head(out, trainer.head, vocabulary.tolist(), target, asdict(config) | done, acceptance)
    judged = int(held_out.counted.sum())
    return Report(stored.name, str(out), tokens, judged, len(vocabulary), steps, acceptance)


def _train(
    trainer: Trainer,
    corpus: Corpus,
    config: TrainingConfig,
    max_positions: int,
    workspace: Workspace,
    progress: Progress,
) -> int:
    step, seconds = 0, 0.0
    if workspace.has_checkpoint():
        step, seconds = workspace.resume(trainer.restore, like=trainer.state())
    steps = config.steps or -(-_EPOCHS * len(corpus) // config.batch_size)
    started, saved_at = time.monotonic() - seconds, seconds
    previous, hit_rate = None, 0.0
    while (share := max(step / steps, seconds / (60 * config.train_minutes))) < 1:
        # Warm up, hold, then fall to zero at whichever limit comes first.
        rate = min((step + 1) / min(30, steps / 4), 1, (1 - share) / 0.7)
        current = trainer.step(batch_at(corpus, config, step, max_positions), config.unrolled, rate)
        # Wait for the step before this one, so that the device is never idle.
        if previous is not None:
            hit_rate += (float(previous) - hit_rate) / min(step, 20)
        previous, step, seconds = current, step + 1, time.monotonic() - started
        if seconds - saved_at >= _CHECKPOINT_SECONDS:
            workspace.save_checkpoint(trainer.state(), step, seconds)
            saved_at = seconds
        progress("Training", share, f"step {step:,}, guessing {hit_rate:.1%} of the text")
    workspace.save_checkpoint(trainer.state(), step, seconds)
    progress("Training", 1, f"{step:,} steps")
    return step


def batch_at(corpus: Corpus, config: TrainingConfig, step: int, max_positions: int) -> Corpus:
    """The rows of one step: a function of its number, so that a resumed run sees the same."""
    size, length = config.batch_size, config.row_length
    epoch, start = divmod(step * size, len(corpus))
    order = np.random.default_rng([config.seed, epoch]).permutation(len(corpus))
    # Now and then rows are joined end to end, for a head that also works deep into a context.
    every, longest = (16, 4096) if current_backend().on_gpu else (32, 2048)
    joined = min(longest, max_positions) // length if step % every == every - 1 else 1
    batch = corpus[order.take(start + np.arange(max(size // joined, 1) * joined), mode="wrap")]
    if joined == 1:
        return batch
    tokens = batch.tokens.reshape(-1, joined * length)
    no_states = np.zeros((*tokens.shape, 0), np.float16)
    return Corpus(tokens, batch.counted.reshape(tokens.shape), batch.held_out[::joined], no_states)
