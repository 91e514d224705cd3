import io
import json
from functools import partial

import pytest

from mtplxd.cli import main
from mtplxd.loader.engines import create_engine
from tests.support.models import golden, golden_case, tiny_model
from tests.support.scripted import ScriptedModel

CASE = golden_case("qwen3_5_hf")
GREEDY = ["--model", golden("qwen3_5_hf").model, "--quantize", "none", "--temperature", "0"]


@pytest.fixture
def generate(capsys):
    def generate(*arguments, status=0):
        assert main(["generate", *map(str, arguments)]) == status
        return capsys.readouterr()

    return generate


@pytest.fixture(scope="module")
def headless(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("headless"), max_position_embeddings=64).folder


def test_json_and_trace_describe_the_same_rounds(generate, tmp_path):
    trace = tmp_path / "trace.jsonl"
    trace.write_text("an older trace\n")
    flags = ["--max-tokens", 24, "--depth", 3, "--no-context-drafts", "--draft-lm-head", "full"]
    result = json.loads(generate(CASE["prompt"], *GREEDY, *flags, "--json", "--trace", trace).out)
    assert (result["token_ids"], result["finish_reason"]) == (CASE["greedy_tokens"], "length")
    assert {"text", "model", "backend", "timings"} <= set(result)
    rounds = [json.loads(line) for line in trace.read_text().splitlines()]
    assert list(rounds[0]) == ["source", "depth", "drafts", "accepted", "seconds"]
    assert [round["drafts"] for round in rounds[:8]] == CASE["round_drafts"][:8]
    assert sum(round["accepted"] for round in rounds) == result["usage"]["accepted_draft_tokens"]


def test_the_text_goes_to_stdout_and_the_figures_to_stderr(generate):
    flags = [CASE["prompt"], *GREEDY, "--max-tokens", 12, "--depth", 2]
    out, err = generate(*flags)
    assert out == json.loads(generate(*flags, "--json").out)["text"] + "\n"
    assert "12 tokens (cut off at the token limit)" in err
    assert "drafts accepted: D1 " in err


@pytest.mark.parametrize("terminal", [False, True])
def test_escape_codes_reach_a_pipe_but_not_a_terminal(generate, monkeypatch, terminal):
    model = ScriptedModel("a\x1b[2Jb")
    monkeypatch.setattr("mtplxd.generation.create_engine", partial(create_engine, load=model.load))
    monkeypatch.setattr("sys.stdout.isatty", lambda: terminal)
    assert generate("Hi").out == ("a[2Jb\n" if terminal else "a\x1b[2Jb\n")


def test_a_model_without_a_drafter_says_so(generate, headless):
    assert "no drafter" in generate("Hi", "--model", headless, "--max-tokens", 2).err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_raw_prompt_from_stdin_is_used_as_it_is(generate, headless, monkeypatch, encoding):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("añb\n".encode(encoding))))
    out, _ = generate("-", "--raw", "--model", headless, "--max-tokens", 1, "--json")
    assert json.loads(out)["usage"]["prompt_tokens"] == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "empty"),
        (["x" * 100], "64 tokens"),
        (["Hi", "--max-tokens", 0], "max_tokens"),
        (["Hi", "--top-p", 7], "top"),
        (["Hi", "--trace", "/no/such/folder/trace"], "Cannot write the trace"),
    ],
)
def test_bad_input_gets_one_line(generate, headless, arguments, message):
    out, err = generate(*arguments, "--model", headless, status=2)
    assert out == ""
    assert message in err.splitlines()[-1]
