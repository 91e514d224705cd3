import pytest
import structlog

from mtplxd.chat.output.deltas import collect
from mtplxd.errors import ModelError, RequestError, UsageError
from mtplxd.generation import generate
from tests.support.models import golden, golden_case

CASE = golden_case("qwen3_5_hf")
MODEL = {"model": golden("qwen3_5_hf").model, "quantize": "none"}


def test_generate_writes_the_models_text_and_streams_it(capsys):
    structlog.reset_defaults()  # as in a script that has set up no logging
    deltas = []
    result = generate(CASE["prompt"], max_tokens=24, temperature=0, on_delta=deltas.append, **MODEL)
    assert result.token_ids == CASE["greedy_tokens"]
    streamed = collect(deltas)
    assert (streamed.content, streamed.reasoning) == (result.text, result.reasoning)
    assert result.text or result.reasoning
    assert result.usage.prompt_tokens == len(CASE["input_ids"])
    assert result.usage.accepted_draft_tokens > 0
    assert min(result.timings.model_dump().values()) > 0
    assert capsys.readouterr().out == ""


def test_a_keyword_beats_a_variable(monkeypatch):
    monkeypatch.setenv("MTPLX_DRAFT_BLOCK_SIZE", "1")
    assert generate("Hi", max_tokens=5, ignore_eos=True, **MODEL).rounds[0].depth == 1
    result = generate("Hi", max_tokens=5, ignore_eos=True, draft_block_size=2, **MODEL)
    assert result.rounds[0].depth == 2


def test_an_error_in_the_callback_is_the_callers():
    with pytest.raises(ZeroDivisionError):
        generate(CASE["prompt"], temperature=0, on_delta=lambda delta: 1 / 0, **MODEL)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_tokens": 0}, RequestError, "max_tokens"),
        ({"temperatur": 1}, UsageError, "temperature"),
        ({"model": "/no/such/model"}, ModelError, "/no/such/model"),
    ],
)
def test_bad_input_is_explained(options, error, message):
    with pytest.raises(error, match=message):
        generate("Hi", **options)


@pytest.mark.real_model
def test_the_default_cpu_model_writes_one_true_answer_at_every_depth():
    plain, drafted = (
        generate(
            "What is the capital of France?",
            model="HuggingFaceTB/SmolLM2-135M-Instruct",
            max_tokens=12,
            temperature=0,
            draft_block_size=depth,
        )
        for depth in (0, 3)
    )
    assert "Paris" in plain.text
    assert drafted.text == plain.text
    assert drafted.usage.accepted_draft_tokens > 0
