"""A draft model whose vocabulary is not the target's."""

from dataclasses import replace
from itertools import product

import mlx.core as mx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx_lm.utils import load_tokenizer
from structlog.testing import capture_logs

from mtplxd.checkpoints.hub import CPU_MODEL
from mtplxd.drafters import draft_model, pairs
from mtplxd.drafters.translation import Translation
from mtplxd.engine.request import Request, SamplingParams
from mtplxd.loader.inspection import inspect
from mtplxd.loader.loading import load_model
from mtplxd.models import backend
from mtplxd.settings import Settings
from tests.support.driver import Driver, assert_close
from tests.support.engines import engine_for
from tests.support.hub import local_hub
from tests.support.models import tiny_model
from tests.support.vocabularies import CORPUS, foreign_pair, write_merging_tokenizer

KINDS = list(product(("bytes", "sentencepiece"), repeat=2))
PROMPT = [token * 7 % 250 for token in range(90)]


@pytest.fixture(scope="module", params=KINDS, ids="-".join)
def translated(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    foreign_pair(folder, *request.param)
    target, drafter = (load_tokenizer(folder / name / "model") for name in ("large", "small"))
    return target, drafter, Translation(target, 320, drafter, 352)


def after_a_line(tokenizer, text):
    """The tokens of a text that does not open a document."""
    opening = tokenizer.encode("\0", add_special_tokens=False)
    return tokenizer.encode("\0" + text, add_special_tokens=False)[len(opening) :]


def decoded(tokenizer, tokens):
    return tokenizer.decode(tokenizer.encode("x", add_special_tokens=False) + tokens)[1:]


@given(st.lists(st.sampled_from([*" ".join(CORPUS).split(" "), " ", "\n", "🙂"]), min_size=1))
def test_text_survives_translation_in_both_directions(translated, words):
    target, drafter, translation = translated
    text = "a" + " ".join(words)
    tokens = after_a_line(target, text)
    assert decoded(drafter, translation.to_pieces(tokens)) == text
    columns = [translation.columns[piece] for piece in after_a_line(drafter, text)]
    if -1 not in columns:  # The draft model has more pieces than the target has columns.
        drafts, margins = translation.to_tokens(columns, [1.0] * len(columns))
        assert (decoded(target, drafts), margins) == (text, [1.0] * len(drafts))


def test_drafted_pieces_join_into_the_targets_own_tokens(tmp_path):
    tiny_model(tmp_path / "small")
    write_merging_tokenizer(tiny_model(tmp_path / "large").folder, "bytes")
    target, drafter = (load_tokenizer(tmp_path / name / "model") for name in ("large", "small"))
    translation = Translation(target, 320, drafter, 320)
    columns = [translation.columns[piece] for piece in [*b" the cat", drafter.eos_token_id]]
    drafts, margins = translation.to_tokens(columns, [5, 4, 1, 3, 7, 6, 8, 9, 2])
    assert drafts == [*target.encode(" the cat"), target.eos_token_id]
    assert margins == [1, 6, 2]


def test_the_draft_model_reads_turns_in_its_own_control_tokens(tmp_path):
    template = (
        "{% for m in messages %}<turn>{{ m.role }}<sep>{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant<sep>{% endif %}"
    )
    tiny_model(tmp_path / "small")
    folder = tiny_model(tmp_path / "large").folder
    write_merging_tokenizer(folder, "bytes", 40, ["<turn>", "<sep>", "<end>"], template)
    target, drafter = load_tokenizer(folder), load_tokenizer(tmp_path / "small/model")
    tokens = target.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True
    )
    pieces = Translation(target, 320, drafter, 320).to_pieces(tokens)
    assert drafter.decode(pieces) == "<|im_start|>user\nHi<|im_end|><|im_start|>assistant\n"


@pytest.mark.parametrize("most", [4096, 60], ids=["whole text", "window"])
def test_its_cache_is_that_of_the_text_after_any_rejection_or_copy(tmp_path, monkeypatch, most):
    monkeypatch.setattr(draft_model, "_MOST_PIECES", most)
    monkeypatch.setattr(draft_model, "_KEPT_PIECES", most // 2)
    model = load_model(foreign_pair(tmp_path))
    sequence = Driver(model, PROMPT[:40])
    for round in range(24):
        drafts, logits = sequence.draft(3)
        text, first = PROMPT[:40] + sequence.tokens, sequence.state.first
        assert sequence.state.cache.offset <= most + 16
        fresh = model.drafter.new_state()
        fresh.observe(text[first:-1], None)
        assert_close(logits[:1], next(model.drafter.draft([fresh], text[-1:], [None]))[0])
        sequence.verify(drafts)
        if round % 8 == 7:
            twin = Driver(model, [0]).go_on_from(sequence)
            twin.tokens, sequence = sequence.tokens, twin
    assert (first > 0) == (most == 60)
    assert sequence.state.copy(3).token_ids == model.drafter.translation.to_pieces(text[:3])


def test_it_drafts_on_after_the_prefix_cache_and_the_disk_cache(tmp_path):
    settings, hot = foreign_pair(tmp_path, drafter="bytes"), SamplingParams(5.0, seed=1)
    asked = Request("test", PROMPT, 60, hot, 2, ignore_eos=True)
    with engine_for(settings, disk_cache_bytes=10**8, context_drafts=False) as engine:
        replies = [engine.run(asked) for _ in range(2)]
        plain = engine.run(replace(asked, draft_block_size=0)).tokens
    with engine_for(settings, disk_cache_bytes=10**8, context_drafts=False) as engine:
        replies.append(engine.run(asked))
    usages = [reply.outcome.usage for reply in replies]
    assert [reply.tokens for reply in replies] == [plain] * 3
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 89, 89]
    assert len({usage.accepted_draft_tokens for usage in usages}) == 1
    assert usages[0].accepted_draft_tokens > 5


@pytest.mark.parametrize(("pieces", "depth", "drafts"), [(1, None, 1), (2, None, 0), (2, 2, 1)])
def test_text_that_it_spells_out_is_drafted_only_at_a_fixed_depth(tmp_path, pieces, depth, drafts):
    settings = foreign_pair(tmp_path)
    write_merging_tokenizer(tmp_path / "small/model", "bytes", merges=0)
    to_pieces = load_model(settings).drafter.translation.to_pieces
    token = next(token for token in range(320) if len(to_pieces([token])) == pieces)
    with engine_for(settings, context_drafts=False) as engine:
        engine.controller.settings = Settings(adaptive_ev_warmup_full_depth_cycles=0)
        reply = engine.run(Request("test", [token] * 8, 4, draft_block_size=depth, ignore_eos=True))
    assert (reply.rounds[0].source == "head") == drafts


def test_a_large_model_gets_the_general_drafter_and_offline_decodes_plainly(tmp_path, monkeypatch):
    settings = foreign_pair(tmp_path).model_copy(update={"head": None})
    generous = replace(backend.current_backend(), least_to_draft_for=1000)
    with local_hub(tmp_path / "hub") as hub:
        assert load_model(settings).info.head is None
        monkeypatch.setattr(pairs, "current_backend", lambda: generous)
        with capture_logs() as logs:
            assert load_model(settings).drafter is None
        assert sum("decoding plainly" in line["event"] for line in logs) == 1
        assert inspect(settings.model, settings).head == CPU_MODEL
        hub.repositories[CPU_MODEL] = tmp_path / "small/model"
        model = load_model(settings)
    assert (model.info.head, model.info.drafter_kind) == (CPU_MODEL, "draft model")
    assert mx.isfinite(Driver(model, PROMPT).draft(2)[1]).any()


@pytest.mark.parametrize(
    ("config", "gigabytes", "expected"),
    [
        ({}, {"mlp": 6}, True),
        ({}, {"mlp": 1.5}, False),
        ({"quantization": {"bits": 4}}, {"mlp": 1.5}, True),
        ({"num_experts": 64, "num_experts_per_tok": 4}, {"mlp": 1, "a.experts.b": 12}, False),
    ],
)
def test_only_active_parameters_count_toward_the_size(config, gigabytes, expected, monkeypatch):
    monkeypatch.setattr(pairs, "current_backend", lambda: backend.METAL)
    sizes = {name: size * 10**9 for name, size in gigabytes.items()}
    assert bool(pairs.drafters_for(["unknown"], config, sizes)) == expected
