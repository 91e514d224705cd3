from dataclasses import replace

import pytest

from mtplxd.engine.kv import memory
from mtplxd.engine.request import Request
from mtplxd.loader.loading import load_model
from mtplxd.models.protocols import Footprint
from mtplxd.settings import Settings
from mtplxd.tuning import timing
from mtplxd.tuning.harness import NO_DRAFTER, POLICY, Variant, fixed, open_bench
from mtplxd.tuning.prompts import CODE
from mtplxd.tuning.quality import judge_quality
from mtplxd.tuning.selftest import self_test
from tests.support.clock import UNREPEATED, clocked_model
from tests.support.engines import WatchedTarget
from tests.support.models import tiny_model
from tests.support.scripted import ScriptedModel

GENTLE = (1, 1.2, 1.4, 1.6, 1.8)


def test_variants_are_interleaved_after_a_warm_up_and_leave_nothing_behind(monkeypatch, home):
    model, order = clocked_model(monkeypatch, GENTLE, "again and " * 20), []
    with open_bench(Settings(draft_block_size=1), 2, 81, model.load) as bench:
        run = bench.run
        bench.run = lambda variant, request: order.append(variant.name) or run(variant, request)
        plain, deep, auto = found = bench.measure([fixed(0), fixed(3), POLICY], CODE[:1])
    assert order == ["AR", "D3", "auto", "D3", "auto", "AR", "auto", "AR", "D3"]
    assert plain.speeds == pytest.approx([100, 100])
    assert deep.speeds == pytest.approx([250, 250])
    assert auto.mean_depth > 3
    usages = [run.completion.outcome.usage for each in found for run in each.runs]
    assert not any(
        u.context_drafts.drafted or u.prompt_tokens_details.cached_tokens for u in usages
    )
    assert list(home.iterdir()) == []


def test_the_variant_with_no_drafter_never_touches_it(monkeypatch):
    model = ScriptedModel()
    with open_bench(Settings(), load=model.load) as bench:
        monkeypatch.setattr("tests.support.scripted._Head.new_state", None)
        assert bench.run(NO_DRAFTER, bench.request(CODE[0], 5)).completion.tokens == model.encode(
            "Hello"
        )


def test_a_prompt_is_padded_to_its_length_inside_the_users_message():
    model = ScriptedModel()
    with open_bench(Settings(), load=model.load) as bench:
        tokens = bench.request("Why?", 5, padded_to=700).prompt
    assert len(tokens) == 700
    text = model.tokenizer.decode(tokens)
    assert text.startswith("<|im_start|>user\n")
    assert text.endswith(".\n\nWhy?<|im_end|>\n<|im_start|>assistant\n")


def test_one_seed_gives_one_text_under_the_policy(tmp_path):
    with open_bench(tiny_model(tmp_path, head=True).settings(temperature=1), 1, 60) as bench:
        plain, default = bench.measure(
            [fixed(0), Variant("default", {"adaptive_ev_base_depth": 2})],
            CODE[:1],
            ignore_eos=True,
        )
        assert len({each.depth for each in default.rounds}) > 1
        assert judge_quality(bench, default.runs, plain.runs) == "exact"


@pytest.mark.parametrize(("gap", "quality"), [(0.0005, "near tie"), (0.01, "failed")])
def test_only_a_near_tie_excuses_another_token(gap, quality):
    model = ScriptedModel(UNREPEATED)
    certain = model.certain

    def with_a_runner_up(tokens):
        logits = certain(tokens)
        logits[:, 7] = 50 - gap
        return logits

    model.certain = with_a_runner_up
    with open_bench(Settings(temperature=0), 1, 20, model.load) as bench:
        (plain,) = bench.measure([fixed(0)], CODE[:1])
        (run,) = plain.runs
        other = run.completion._replace(tokens=[*UNREPEATED[:10], 7, 8, 9])
        assert judge_quality(bench, [replace(run, completion=other)], [run]) == quality


@pytest.mark.parametrize(
    ("head", "passed", "line"),
    [
        ("good", True, "ok     speed-up    2.7"),
        ("bad", False, "failed acceptance  0% of first drafts"),
        (None, True, "note   head        none, so 100.0 t/s"),
    ],
)
def test_the_self_test(monkeypatch, head, passed, line):
    model = clocked_model(monkeypatch, GENTLE, head=head)
    monkeypatch.setattr(timing, "perf_counter", lambda: model.now)
    report = self_test(Settings(), model.load, 41)
    assert report.passed == report.model_dump(mode="json")["passed"] == passed
    assert line in report.text()
    assert "1 to 8 cost 1.00 1.20 1.40 1.60 1.80" in report.text()


def test_a_peak_includes_the_weights_that_are_mapped(tmp_path):
    settings = tiny_model(tmp_path, hidden_size=256, intermediate_size=4096).settings(quantize="8")
    with open_bench(settings) as bench:
        before = memory.in_use()
        assert bench.run(fixed(0), Request("short", [5], max_tokens=1)).peak_bytes > before


def test_the_self_test_notices_rows_that_depend_on_their_batch_and_a_plan_that_is_too_low(tmp_path):
    class Leaky(WatchedTarget):
        def forward(self, batch):
            return super().forward(batch) * (1 if len(batch.spans) == 1 else -1)

    def load(settings):
        return replace(Leaky().install(load_model(settings)), footprint=Footprint(fixed=-(10**9)))

    report = self_test(tiny_model(tmp_path).settings(), load, 41)
    assert "failed memory" in report.text()
    assert "failed batching    4 at once: batching changed the text" in report.text()
