"""`tune` and `bench`, on a scripted model whose passes move the engine's clock."""

import json
from functools import partial

import mlx.core as mx
import pytest

from mtplxd.cli import bench, main
from mtplxd.generation import generate
from mtplxd.tuning import harness
from mtplxd.tuning.tune import decide
from tests.support.clock import clocked_model
from tests.support.daemon import HELLO, running_daemon
from tests.support.models import tiny_model
from tests.support.scripted import ScriptedModel

BEST_AT_2 = (1, 1.2, 1.5, 3, 4)
NEVER_PAYS = (1, 2.5, 4, 5.5, 7)
SHORT = ["--max-tokens", "25", "--repeats", "2"]


@pytest.fixture
def model(monkeypatch):
    model = clocked_model(monkeypatch, BEST_AT_2)
    scripted = partial(harness.open_bench, load=model.load)
    for module in (harness, bench):
        monkeypatch.setattr(module, "open_bench", scripted)
    return model


@pytest.fixture
def run(capsys):
    def run(*words):
        return main(list(map(str, words))), *capsys.readouterr()

    return run


def stored(home):
    return [json.loads(path.read_text()) for path in home.glob("profiles/*")]


def before_each_pass(model, act):
    charge = model.before_pass
    model.before_pass = lambda tokens: (charge(tokens), act(tokens))


def test_tune_stores_the_best_depth_and_the_daemon_uses_it(model, run, home):
    status, out, err = run("tune", "--depths", "1,2,3,9", *SHORT)
    assert status == 0
    assert out.splitlines()[3].split() == ["D2", "200.0", "±0.0%", "2.00×", "100%", "25%", "exact"]
    assert out.endswith("[tune] best MTP depth: 2 (speed 200.0 t/s, draft-accept 100 %)\n")
    assert "Skipping depth 9" in err
    assert stored(home)[0]["round_cost"] == pytest.approx(BEST_AT_2[:4])
    assert stored(home)[0]["acceptance"] == [1, 1, 1]
    with running_daemon(model.load) as running:
        control = running.client.model_controls().draft_control
    assert (control.default, control.source) == (2, "tuned")

    status, out, _ = run("bench", "policies", "--profile", "--tokens", 400, "--json")
    first = json.loads(out)["results"][0]
    assert (first["machine"], first["workload"]) == ("scripted", "as tuned")
    assert max(first["fixed"]) == first["fixed"][2]


def test_a_new_verdict_replaces_the_old_and_ar_turns_the_head_off(model, run, home):
    run("tune", *SHORT)
    model.round_cost = NEVER_PAYS
    status, out, _ = run("tune", "--json", *SHORT)
    assert status == 0
    assert json.loads(out)["verdict"] == "No quality-passed MTP depth beat AR; falling back to AR"
    assert [profile["depth"] for profile in stored(home)] == [0]
    model.reply = "again and " * 20
    with running_daemon(model.load) as running:
        usage = running.client.chat_completion(HELLO)["usage"]
        asked = running.client.chat_completion(HELLO, draft_block_size=2)["usage"]
    assert not sum(usage["drafted_by_depth"])
    assert usage["context_drafts"]["accepted"]
    assert sum(asked["drafted_by_depth"])


def test_a_depth_that_changes_the_text_is_ruled_out(model, run, home):
    logits = model.logits
    model.logits = lambda hidden: logits(hidden + mx.array([0, len(hidden) == 3]))
    status, out, _ = run("tune", *SHORT)
    assert (status, out.splitlines()[3].split()[-1]) == (0, "failed")
    assert (stored(home)[0]["depth"], stored(home)[0]["ruled_out"]) == (1, [2])


@pytest.mark.parametrize("trouble", ["noise", "failure", "daemon"])
def test_a_troubled_run_keeps_the_old_profile(model, run, home, trouble):
    run("tune", *SHORT)
    old, replies = stored(home), len(model.prompts)
    with running_daemon(ScriptedModel().load) as running:

        def disturb(tokens):
            if len(model.prompts) - replies == 10:
                if trouble == "noise":
                    model.now += 0.2
                elif trouble == "daemon":
                    running.client.chat_completion(HELLO, max_tokens=1)
                else:
                    raise RuntimeError("failure")

        before_each_pass(model, disturb)
        status, out, err = run("tune", *SHORT)
    assert status == 1
    assert trouble in (err if trouble == "failure" else out.splitlines()[-1])
    assert stored(home) == old


def test_a_head_that_is_never_accepted_does_not_win_while_plain_runs_are_slowed(model, run, home):
    model.head, model.round_cost = "bad", (2, 1.9)
    _, out, _ = run("tune", "--depths", "1", *SHORT)
    assert "acceptance explains only 1.00×" in out
    assert stored(home) == []


def test_a_dry_run_says_when_the_daemon_serves_another_model(run, tmp_path):
    tiny = tiny_model(tmp_path, head=True)
    flags = ["tune", "--dry-run", "--model", tiny.folder, "--head", tiny.head]
    with running_daemon(ScriptedModel().load):
        status, _, err = run(*flags)
    assert status == 0
    assert f"The daemon serves scripted, but this tunes {tiny.folder}." in err
    with running_daemon(model=f"{tiny.folder}/"):
        assert "The daemon serves" not in run(*flags)[2]


def test_tune_uses_the_users_prompts(model, run, tmp_path):
    (tmp_path / "mine.txt").write_text("Mine")
    run("tune", "--prompts", tmp_path / "mine.txt", *SHORT)
    assert set(model.prompts) == {"<|im_start|>user\nMine<|im_end|>\n<|im_start|>assistant\n"}


def test_replies_too_short_to_time_are_an_error(model, run):
    model.reply = ""
    status, _, err = run("tune", *SHORT)
    assert status == 1
    assert "ended too soon" in err


def test_a_real_checkpoint_is_planned_then_tuned_for_generate(run, home, tmp_path, monkeypatch):
    tiny = tiny_model(tmp_path, head=True)
    flags = ["--model", tiny.folder, "--head", tiny.head, "--depths", "6,7", *SHORT]
    with monkeypatch.context() as patch:
        patch.delattr(harness, "open_bench")
        status, out, _ = run("tune", "--dry-run", "--json", *flags)
    assert (status, json.loads(out)["candidates"], stored(home)) == (0, ["AR", "D6"], [])

    def drafts():
        reply = generate("Hi", model=str(tiny.folder), head=str(tiny.head), max_tokens=9, seed=1)
        return sum(reply.usage.drafted_by_depth)

    assert drafts()
    monkeypatch.setattr("mtplxd.tuning.tune.decide", lambda rows, noise: decide(rows[:1], noise))
    assert run("tune", *flags)[0] == 0
    assert not drafts()

    status, _, err = run("tune", "--model", tiny.folder)
    assert status == 1
    assert "without a drafter" in err


@pytest.mark.parametrize("flag", ["--depths=", "--depths=1,x", "--depths=-1", "--repeats=1"])
def test_bad_numbers_are_refused(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["tune", flag])
    assert "is not a whole number from" in capsys.readouterr().err


def test_depth_grid_marks_the_inflection_for_each_kind_and_context(model, run):
    flags = ["--contexts", "0,600,99999", "--prompts-per-kind", 1, "--repeats", 1]
    status, out, err = run("bench", "depth-grid", *flags, "--max-tokens", 25)
    grids = [grid.splitlines() for grid in out.strip().split("\n\n")]
    assert (status, len(grids)) == (0, 4)
    assert grids[3][0] == "prose, 600 tokens of context"
    assert [line.split()[0] for line in grids[3][2:-1]] == ["AR", "D1", "D2", "D3", "D4", "auto"]
    assert grids[3][4].split()[4:] == ["100%", "15.0", "█" * 20, "◀", "inflection"]
    assert "Skipping length 99999" in err


def test_prefill_is_reported_with_the_head_and_without(model, run):
    flags = ["bench", "prefill", "--lengths", "300,400", *SHORT]
    rows = json.loads(run(*flags, "--json")[1])["results"]
    assert [row["prompt_tokens"] for row in rows] == [300, 400]
    assert rows[0]["prefill_ratio"] == pytest.approx(1)
    assert rows[0]["without_head"]["decode_tokens_per_second"] == pytest.approx(100)
    assert rows[0]["with_head"]["decode_tokens_per_second"] > 120
    assert len(run(*flags)[1].splitlines()) == 5


def test_policies_needs_no_model(run):
    status, out, _ = run("bench", "policies", "--tokens", 400)
    assert status == 0
    assert "moe-never-pays, code" in out
    assert run("bench", "policies", "--profile")[0] == 2


def test_bench_concurrency_reports_each_number_of_clients(run, tmp_path, home):
    flags = ["bench", "concurrency", "--model", tiny_model(tmp_path).folder, "--max-tokens", 16]
    status, out, _ = run(*flags, "--clients", "1,3", "--repeats", 1, "--json")
    one, three = json.loads(out)["results"]
    assert (status, one["clients"], one["against_fewest"], three["clients"]) == (0, 1, 1, 3)
    ratio = three["total_tokens_per_second"] / one["total_tokens_per_second"]
    assert three["against_fewest"] == pytest.approx(ratio)
    assert not list(home.glob("learned/*"))
    status, out, _ = run(*flags, "--clients", 2, "--repeats", 1)
    assert [line.split()[0] for line in out.splitlines()] == ["clients", "2"]
    status, _, error = run("bench", "concurrency", "--model", tmp_path / "absent")
    assert status == 1 and "There is no folder" in error
