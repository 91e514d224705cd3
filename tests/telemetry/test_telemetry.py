import pytest
from structlog.testing import capture_logs

from mtplxd.schema.model import DepthRange, ModelInfo
from mtplxd.schema.stats import DepthCost, Stats
from mtplxd.telemetry import (
    ACCEPTANCE_WINDOW,
    FEED_CAPACITY,
    HISTORY,
    Telemetry,
    acceptance_by_depth,
)

MODEL = ModelInfo.model_construct(depths=DepthRange(minimum=1, default=2, maximum=3))


def snapshot(telemetry):
    costs = [DepthCost(depth=0, expected_tokens_per_second=50)]
    stats = Stats(version="1", status="ready", time=0, uptime_seconds=0, model=MODEL, costs=costs)
    return telemetry.fill(stats)


def run(telemetry, count, source, depth, accepted, seconds=0.01):
    for _ in range(count):
        telemetry.round("r", source, depth, accepted, seconds)


def test_acceptance_is_in_the_unit_of_break_even_and_untried_is_not_zero():
    telemetry = Telemetry()
    run(telemetry, 2, "head", 2, 0)
    run(telemetry, 6, "head", 2, 1)
    run(telemetry, 2, "head", 2, 2)
    first, second, third = snapshot(telemetry).acceptance.recent
    assert (first.drafted, first.reached, first.accepted, first.acceptance) == (10, 10, 8, 0.8)
    assert (second.drafted, second.reached, second.position_acceptance) == (10, 8, 0.25)
    assert second.acceptance == pytest.approx(10 / 20)
    assert (third.drafted, third.acceptance, third.position_acceptance) == (0, None, None)


def test_the_recent_window_forgets_and_the_totals_do_not():
    telemetry = Telemetry()
    run(telemetry, ACCEPTANCE_WINDOW, "head", 1, 1)
    run(telemetry, ACCEPTANCE_WINDOW, "head", 1, 0)
    acceptance = snapshot(telemetry).acceptance
    assert (acceptance.recent[0].acceptance, acceptance.total[0].acceptance) == (0, 0.5)


def test_drafts_from_the_context_are_counted_apart():
    telemetry = Telemetry()
    run(telemetry, 2, "context", 8, 5)
    run(telemetry, 1, "head", 3, 1)
    stats = snapshot(telemetry)
    assert stats.totals.context_drafts.model_dump() == {"drafted": 16, "accepted": 10}
    assert (stats.totals.accepted_draft_tokens, stats.totals.rejected_draft_tokens) == (1, 2)
    assert [row.drafted for row in stats.acceptance.total] == [1, 1, 1]


def test_plain_speed_is_an_estimate_until_enough_plain_rounds_have_run():
    telemetry = Telemetry()
    assert snapshot(telemetry).speed.speedup is None
    run(telemetry, 30, "head", 2, 2, seconds=0.02)
    speed = snapshot(telemetry).speed
    assert (speed.speedup, speed.plain_is_estimate) == (pytest.approx(150 / 50), True)
    run(telemetry, 30, "none", 0, 0, seconds=0.01)
    speed = snapshot(telemetry).speed
    assert (speed.plain_tokens_per_second, speed.plain_is_estimate) == (pytest.approx(100), False)


@pytest.mark.parametrize(("accepted_in_20", "mismatched"), [(0, True), (3, False)])
def test_a_head_that_is_almost_never_accepted_is_reported_once(accepted_in_20, mismatched):
    telemetry = Telemetry()
    with capture_logs() as logs:
        run(telemetry, 10, "head", 3, 0)
        assert not snapshot(telemetry).head_probably_mismatched
        for _ in range(10):
            run(telemetry, 20 - accepted_in_20, "head", 3, 0)
            run(telemetry, accepted_in_20, "head", 3, 1)
    assert snapshot(telemetry).head_probably_mismatched == mismatched
    assert ["mismatched" in log["event"] for log in logs] == [True] * mismatched


def test_a_reader_that_falls_behind_misses_the_oldest_events():
    telemetry = Telemetry()
    run(telemetry, 3 * FEED_CAPACITY, "head", 1, 1)
    telemetry.decision(0, "D1 → D0")
    (rounds, decision), position = telemetry.feed.read(0)
    assert (len(rounds.rounds), decision.reason) == (FEED_CAPACITY - 1, "D1 → D0")
    assert telemetry.feed.read(position) == ([], position)


def test_finished_requests_leave_a_bounded_history():
    telemetry = Telemetry()
    for index in range(100):
        telemetry.request_queued(str(index), prompt_tokens=5)
        telemetry.request_finished(str(index), "cancelled")
    stats = snapshot(telemetry)
    assert (stats.running_requests, stats.totals.requests) == ([], {"cancelled": 100})
    assert (len(stats.recent_requests), stats.recent_requests[-1].id) == (HISTORY, "99")


def test_no_gain_is_shown_beyond_what_acceptance_explains():
    telemetry = Telemetry()
    run(telemetry, 49, "none", 0, 0, seconds=0.02)
    run(telemetry, 50, "context", 1, 0, seconds=0.01)  # The machine's load has changed.
    run(telemetry, 1, "context", 2, 2, seconds=0.01)
    speed = snapshot(telemetry).speed
    assert (speed.speedup, speed.plain_is_estimate) == (pytest.approx(1.02), True)


def test_speed_is_that_of_batches_like_the_latest():
    telemetry = Telemetry()
    run(telemetry, 50, "head", 2, 1, seconds=0.01)
    for _ in range(24):
        telemetry.round("r", "none", 0, 0, 0.002, batch=8)
    speed = snapshot(telemetry).speed
    assert (speed.decode_tokens_per_second, speed.speedup) == pytest.approx((500, 1))


def test_a_position_counts_only_the_drafts_that_were_reached():
    rows = acceptance_by_depth({(3, 0): 1, (3, 1): 2, (3, 3): 1}, 3)
    assert [row.position_acceptance for row in rows] == pytest.approx([0.75, 1 / 3, 1])
