from random import Random

import pytest

from mtplxd.tuning import selftest
from mtplxd.tuning.benchmarks import inflection
from mtplxd.tuning.timing import noise_band
from mtplxd.tuning.tune import Comparison, Row, decide


def rows(*speedups, failed=()):
    return [
        Row(
            depth=depth,
            speed=10 * speedup,
            spread=0,
            speedup=speedup,
            tokens_per_round=1 + 0.92 * depth,
            acceptance=0.92,
            break_even=0.3,
            quality="failed" if depth in failed else "exact",
        )
        for depth, speedup in enumerate([1, *speedups])
    ]


@pytest.mark.parametrize(
    ("measured", "noise", "depth"),
    [
        (rows(1.3, 1.5, 1.47), 0.03, 3),
        (rows(1.3, 1.5, 1.4), 0.03, 2),
        (rows(1.3, 1.5, 1.9, failed=[3]), 0.03, 2),
        (rows(1.3, failed=[1]), 0.03, 0),
        (rows(1.04, 1.02), 0.03, 1),
        (rows(1.02, 0.9), 0.03, 0),
        (rows(0.6, 0.5), 0.2, 0),
        (rows(1.05, 0.9), 0.08, None),
        (rows(1.3, 1.5), 0.25, None),
        (rows(2.4, 2.5), 0.03, None),
    ],
)
def test_the_verdict(measured, noise, depth):
    assert decide(measured, noise).depth == depth


@pytest.mark.parametrize("noise", [0, 0.03, 0.06, 0.3])
@pytest.mark.parametrize("tokens_per_round", [1, 1.03])
def test_a_depth_cannot_win_because_plain_decoding_was_slowed(noise, tokens_per_round):
    plain, drafted = rows(tokens_per_round * 2 / 1.9)
    drafted.tokens_per_round = tokens_per_round
    assert not decide([plain, drafted], noise).depth


@pytest.mark.parametrize(
    ("noise", "status", "words"), [(0.02, "ok", "1.35× at D1"), (0.3, "note", "inconclusive")]
)
def test_the_self_test_judges_by_the_same_rule(noise, status, words):
    *_, speed = selftest._drafting(Comparison(rows(1.35), noise, [0.9]))
    assert speed.status == status
    assert speed.detail.startswith(words)


def test_the_verdict_lines():
    assert decide(rows(1.3, 1.8, 2.35), 0).line == (
        "[tune] best MTP depth: 3 (speed 23.5 t/s, draft-accept 92 %)"
    )
    assert decide(rows(0.9), 0).line == "No quality-passed MTP depth beat AR; falling back to AR"
    assert "acceptance explains only 1.92×" in decide(rows(2.4), 0).line
    assert "noise of 30%" in decide(rows(1.1), 0.3).line


def test_what_slows_a_whole_repeat_is_no_noise():
    assert noise_band([[100, 50, 80], [150, 75, 120]]) == pytest.approx(0, abs=1e-9)


def test_equal_variants_differ_by_more_than_the_noise_band_one_time_in_twenty():
    random, false_alarms = Random(0), 0
    for _ in range(1000):
        speeds = [[random.lognormvariate(0, 0.02) for _ in range(3)] for _ in range(4)]
        false_alarms += abs(sum(speeds[1]) / sum(speeds[0]) - 1) > noise_band(speeds)
    assert 25 < false_alarms < 75


def test_the_inflection_is_where_one_more_draft_gains_under_five_percent():
    assert inflection(list(enumerate([1, 1.4, 1.6, 1.67, 1.9]))) == 2
    assert inflection(list(enumerate([1, 0.9]))) == 0
    assert inflection(list(enumerate([1, 1.4, 1.6]))) is None
