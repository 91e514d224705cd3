import json
import signal
from dataclasses import replace
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import convert
from mlx_lm.models.cache import KVCache
from structlog.testing import capture_logs

from mtplxd.cli import main
from mtplxd.drafters.discovery import read_checkpoint
from mtplxd.drafters.mtp.trained import save_head
from mtplxd.errors import ModelError, UsageError
from mtplxd.loader.loading import load_model
from mtplxd.models.backend import current_backend
from mtplxd.training import gathering, run
from mtplxd.training.config import TrainingConfig
from mtplxd.training.teacher import Teacher
from mtplxd.training.trainer import Trainer, new_head
from mtplxd.training.unroll import unroll
from mtplxd.training.workspace import Workspace
from mtplxd.training.writing import write_rows
from tests.support.driver import forward
from tests.support.models import GOLDEN, Tiny, tiny_model

SMALL = TrainingConfig(
    tokens=1536, steps=4, batch_size=1, row_length=192, rows_at_once=4, unrolled=2
)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return tiny_model(folder, num_hidden_layers=1, max_position_embeddings=256)


@pytest.fixture(scope="module")
def teacher(tiny):
    return Teacher(read_checkpoint("tiny", tiny.folder))


@pytest.fixture(scope="module")
def corpus(teacher):
    return write_rows(
        teacher, rows=12, length=192, seed=1, keep_states=True, on_step=lambda _: True
    )


def train(tiny, out, config=SMALL, progress=lambda *_: None):
    return run.train_head(tiny.settings(), out, config, None, progress)


def interrupt_at(stage, call):
    calls = iter(range(1, 10**6))

    def progress(current, *_):
        if current == stage and next(calls) == call:
            raise KeyboardInterrupt

    return progress


@pytest.mark.skipif(current_backend().on_gpu, reason="needs float32")
def test_written_rows_hold_the_models_own_text_and_states(teacher, corpus):
    states = teacher.states(mx.array(corpus.tokens))
    np.testing.assert_allclose(corpus.states, np.array(states), atol=0.01)
    follows = np.array(teacher.logits(states).argmax(axis=-1))[:, :-1] == corpus.tokens[:, 1:]
    greedy = corpus.counted[:, 1:] & corpus.held_out[:, None]
    assert greedy.sum() > 20
    assert follows[greedy].all()
    assert not follows[corpus.counted[:, 1:]].all()
    assert teacher.tokenizer.decode(corpus.tokens[0].tolist()).startswith("<|im_start|>")


def decode(head, embedded, hidden, mask, cache):
    """A head's pass on mlx-lm's own block."""
    return head.norm(head.layers[0](head.join(embedded, hidden), mask, cache))


def test_unrolling_equals_drafting_one_row_at_a_time(teacher):
    mx.random.seed(0)
    head = new_head(teacher, wide=False)
    attention = head.layers[0].self_attn
    attention.q_proj.weight *= 8  # so that positions matter
    embeddings, states = mx.random.normal((2, 2, 12, 64))
    outputs = list(unroll(head, embeddings, states, 4))
    for origin in (0, 3, 7):
        cache = KVCache()
        output = decode(
            head, embeddings[:, 1 : origin + 2], states[:, : origin + 1], "causal", cache
        )
        for step, unrolled in enumerate(outputs):
            assert mx.allclose(
                output[:, -1], unrolled[:, origin], atol=1e-2 if current_backend().on_gpu else 1e-4
            )
            if step < 3:
                output = decode(
                    head, embeddings[:, origin + step + 2, None], output[:, -1:], None, cache
                )


def test_training_raises_acceptance_and_the_saved_head_drafts_as_predicted(
    tiny, teacher, corpus, tmp_path
):
    mx.random.seed(0)
    vocabulary = corpus.vocabulary(teacher.vocab_size)
    trainer = Trainer(teacher, new_head(teacher, wide=False), vocabulary)
    training, held_out = corpus[~corpus.held_out], corpus[corpus.held_out]
    before = trainer.acceptance(held_out, 2)
    for step in range(40):
        trainer.step(run.batch_at(training, SMALL, step, 256), 2, 2 - step / 20).item()
    after = trainer.acceptance(held_out, 2)
    assert after[0] > before[0] + 0.25
    assert after[1] > before[1] + 0.1

    target = {"id": "tiny", "fingerprint": read_checkpoint("tiny", tiny.folder).fingerprint}
    save_head(tmp_path, trainer.head, vocabulary.tolist(), target, {}, after)
    model = load_model(Tiny(tiny.folder, tmp_path).settings())
    tokens = mx.array(held_out.tokens[:1])
    predicted = mx.stack(trainer.drafts(tokens, teacher.states(tokens), 3), axis=-1)[0].tolist()
    text, cache, state = tokens[0].tolist(), model.target.new_cache(), model.drafter.new_state()
    drafted = []

    for position in range(60):
        state.observe([text[position]], forward(model, [text[position]], cache))
        passes = model.drafter.draft([state], [text[position + 1]], [cache])
        for sent in (None, *(([0], mx.array([text[position + n]])) for n in (2, 3))):
            drafted.append(passes.send(sent)[0].argmax().item())
    assert np.mean(np.ravel(predicted[:60]) == drafted) > 0.9


@pytest.mark.skipif(current_backend().on_gpu, reason="needs repeatable arithmetic")
def test_an_interrupted_run_resumes_to_the_same_head(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_CHECKPOINT_SECONDS", 0)
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    train(tiny, whole)
    for stage, call in (("Writing", 200), ("Training", 2)):
        with pytest.raises(KeyboardInterrupt):
            train(tiny, resumed, progress=interrupt_at(stage, call))
    with pytest.raises(UsageError, match="seed was 0, not 5"):
        train(tiny, resumed, replace(SMALL, seed=5))

    heard = []
    train(tiny, resumed, progress=lambda stage, share, _: heard.append((stage, share)))
    assert heard[:2] == [("Writing", 1), ("Training", 0.5)]
    assert sorted(path.name for path in resumed.iterdir()) == ["config.json", "model.safetensors"]
    for name in ("config.json", "model.safetensors"):
        assert (resumed / name).read_bytes() == (whole / name).read_bytes()


def test_the_clock_ends_training_and_each_stage_finishes_once(tiny, tmp_path):
    config, heard = replace(SMALL, tokens=700, steps=10**6, train_minutes=0.001), []
    report = train(tiny, tmp_path, config, lambda stage, share, _: heard.append((stage, share)))
    assert 0 < report.steps < 1000
    assert [stage for stage, share in heard if share == 1] == ["Writing", "Training", "Measuring"]


def test_writing_ends_on_time_and_first_says_what_a_useful_head_takes(
    teacher, tmp_path, monkeypatch
):
    now, states = [0.0], teacher.states

    def slow_states(tokens, cache=None):
        now[0] += 0.03 * len(tokens)
        return states(tokens, cache)

    monkeypatch.setattr(teacher, "states", slow_states)
    monkeypatch.setattr(gathering, "time", SimpleNamespace(monotonic=lambda: now[0]))
    config = replace(SMALL, tokens=400_000, rows_at_once=128, write_minutes=1)
    text = gathering.TextGatherer(teacher, config, None, Workspace(tmp_path), lambda *_: None)
    with capture_logs() as logs:
        text.run()
    assert 60 <= now[0] < 60.5
    assert text._parts[0].counted[:, -20:].any()  # The rows were few enough to be finished.
    assert "400,000, which take 3 hours or more" in logs[0]["event"]
    assert "allows at most 2,000" in logs[0]["event"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_the_text_of_an_unfinished_batch(tiny, teacher, tmp_path, number):
    calls = iter(range(10**6))

    def progress(*_):
        if next(calls) == 180:
            assert signal.getsignal(number) != signal.SIG_DFL
            signal.raise_signal(number)

    with pytest.raises(KeyboardInterrupt):
        train(tiny, tmp_path, progress=progress)
    [(kept, metadata)] = Workspace(tmp_path).texts(teacher.vocab_size)
    assert kept.counted.sum() > 50
    assert not kept.counted[:, 180:].any()
    assert metadata.tokens == 181 * 4
    report = train(tiny, tmp_path, replace(SMALL, write_minutes=1e-9))
    assert report.tokens + report.held_out_tokens == kept.counted.sum()


def test_other_files_and_running_runs_are_left_alone(tiny, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    for out in (tmp_path, tmp_path / "config.json"):
        with pytest.raises(UsageError, match="new or empty folder"):
            train(tiny, out)
    assert (tmp_path / "config.json").read_text() == "mine"
    with Workspace(tmp_path / "busy").claim({}), pytest.raises(UsageError, match="Another"):
        train(tiny, tmp_path / "busy")


def test_a_damaged_checkpoint_is_named(tmp_path):
    (tmp_path / "unfinished").mkdir()
    (tmp_path / "unfinished/checkpoint.safetensors").write_bytes(b"torn")
    with pytest.raises(UsageError, match=r"checkpoint\.safetensors is damaged"):
        Workspace(tmp_path).resume(print, like={})


@pytest.mark.parametrize("case", ["qwen3_5_hf", "glm4_moe"])
def test_recurrent_and_expert_models_are_refused(case):
    with pytest.raises(ModelError, match="dense attention model"):
        Teacher(read_checkpoint(case, GOLDEN / case / "target"))


def test_the_command_trains_a_quantized_model_on_a_file(tmp_path, capsys):
    plain = tiny_model(tmp_path, model_type="qwen3", tie_word_embeddings=True)
    model, out, data = tmp_path / "8bit", tmp_path / "out", tmp_path / "data.jsonl"
    convert(str(plain.folder), str(model), quantize=True, q_bits=8)
    data.write_text("\n".join(json.dumps({"text": f"{n} squared is {n * n}."}) for n in range(60)))
    capsys.readouterr()
    flags = ["--model", model, "--out", out, "--data", data, "--steps", 1, "--batch-size", 1]
    assert main(["train-head", "--json", *map(str, flags)]) == 0
    printed = capsys.readouterr()
    assert "Training" in printed.err
    config = json.loads((out / "config.json").read_text())
    assert json.loads(printed.out)["acceptance"] == config["acceptance"]
    assert config["recipe"]["trained_steps"] == 1
    assert load_model(Tiny(model, out).settings()).drafter is not None
