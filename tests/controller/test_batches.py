"""Batches, n-gram drafts, block drafters and margins, mostly on simulated machines."""

from dataclasses import replace

import pytest
from structlog.testing import capture_logs

from mtplxd.controller import DepthController
from mtplxd.controller.costs import PLAIN, Work
from mtplxd.controller.cutoff import MARGIN_CHANCES, Cutoff, margin_class, margin_for
from mtplxd.controller.value import thresholds
from mtplxd.settings import Settings
from mtplxd.tuning.simulation.contest import simulate
from mtplxd.tuning.simulation.machines import CODE, RECORDED, WEAK, Machine, Workload

SMALL, WITH_DRAFT_MODEL = RECORDED
CHAT = Workload("chat", [(0.5, 0.45)])
EDITS = Workload("edits", [WEAK], repeat_tokens=60, prompt_tokens=600)


def speed(machine, workload, tokens, clients=1, **settings):
    return simulate(machine, workload, tokens, 0, clients, Settings(**settings)).tokens_per_second


def run(controller, size, steps, row_seconds, masked=False):
    """Every other first draft is accepted, and the first four rows are free. Gives the reasons."""
    reasons, policies = [], [controller.start_request() for _ in range(size)]
    controller.on_decision = lambda decision: reasons.append(decision.reason)
    for step in range(steps):
        depth = controller.choose(policies, 100, masked=masked).depth
        rows, accepted = size * (depth + 1), min(depth, 2 * (step % 2))
        for policy in policies:
            policy.head.observe(range(depth), accepted)
        seconds = 0.01 + row_seconds * max(0, rows - 4) + 0.001 * depth + 0.05 * masked * rows
        tokens = size * (accepted + 1)
        controller.observe(policies, 100, Work(depth), tokens, seconds, masked=masked)
    return reasons


def test_a_batch_is_plain_where_a_lone_request_drafts_until_drafts_prove_faster():
    controller = DepthController(3)
    run(controller, 1, 200, 0.002)
    assert controller.depth == 2
    assert run(controller, 16, 1000, 0.002) == []
    assert (controller.depth, controller.estimates()[1].pays) == (0, False)
    reasons = run(controller, 8, 600, 0.00005)
    assert reasons[0].startswith("D0 → D") and " for 8 requests: " in reasons[0]
    assert controller.depth == 2


@pytest.mark.parametrize(("size", "masked"), [(8, False), (1, True)])
def test_shared_and_masked_rounds_leave_the_costs_of_lone_ones_alone(size, masked):
    controller = DepthController(3)
    run(controller, 1, 200, 0.002)
    before = controller.chooser(1, 100).costs.rounds(3, 1)
    run(controller, size, 200, 0.02, masked)
    assert controller.chooser(1, 100).costs.rounds(3, 1) == before


def test_the_costs_of_batches_survive_a_restart():
    first, second = DepthController(3), DepthController(3)
    run(first, 8, 300, 0.00005)
    second.resume(first.learned())
    before, after = (each.chooser(8, 100) for each in (first, second))
    assert after.depth == before.depth > 0
    for work in PLAIN, Work(after.depth):
        assert after.costs.seconds(work, 8) == pytest.approx(before.costs.seconds(work, 8))


@pytest.mark.parametrize("clients", [4, 16])
def test_a_batch_that_is_best_plain_loses_under_one_percent_and_never_changes_depth(clients):
    auto = simulate(SMALL, CHAT, 9600 // clients, 0, clients, Settings())
    assert auto.tokens_per_second > 0.99 * speed(
        SMALL, CHAT, 9600 // clients, clients, draft_block_size=0
    )
    assert auto.changes == []


def test_the_depth_changes_at_most_once_in_five_seconds_where_two_are_about_equal():
    auto = simulate(SMALL, CHAT, 4000, 0, 2, Settings())
    assert sum(time > 10 for time in auto.changes) <= (auto.seconds - 10) / 5


@pytest.mark.parametrize(("max_depth", "clients"), [(0, 1), (3, 1), (3, 2)])
def test_long_repeats_are_drafted_from_the_text(max_depth, clients):
    machine = replace(Machine.of_rounds("gentle", 20, (1, 1.15, 1.3, 1.45)), max_depth=max_depth)
    without = speed(machine, EDITS, 1200, clients, context_drafts=False)
    assert speed(machine, EDITS, 1200, clients) > 1.3 * without


def test_poor_matches_cost_under_two_percent():
    machine, poor = Machine.of_rounds("steep", 20, (1, 1.5, 2)), replace(CHAT, repeat_tokens=1)
    assert speed(machine, poor, 4000) > 0.98 * speed(machine, poor, 4000, context_drafts=False)


def test_a_block_drafter_goes_deep_since_its_pass_is_paid_once():
    machine = Machine("blocks", {1: 40, 16: 58}, draft=8, max_depth=15, in_blocks=True)
    code = Workload("code", [CODE])
    best = max(speed(machine, code, 8000, draft_block_size=d) for d in (7, 11))
    assert speed(machine, code, 8000) > 0.95 * best


def test_a_drafter_that_never_pays_is_dropped_and_the_log_says_so_once():
    broken = Workload("broken", [(0.0,)])
    with capture_logs() as logs:
        auto = speed(WITH_DRAFT_MODEL, broken, 4000, context_drafts=False)
    assert auto > 0.98 * speed(WITH_DRAFT_MODEL, broken, 4000, draft_block_size=0)
    assert sum("does not pay" in each["event"] for each in logs) == 1


def test_a_round_goes_on_while_its_drafts_are_likely_enough_to_pay_for_the_next():
    # At 1 token a second, the second draft costs 0.2 tokens and is right half of the time. The
    # third costs 1, but the fourth is free, so the two share that.
    least = thresholds([0.5] * 4, [1, 1.2, 1.4, 2.4, 2.4], speed=1)
    assert least == pytest.approx([0.4, 1 / 0.75, 0])
    cutoff = Cutoff(MARGIN_CHANCES, [0.4, 0.5, 0.5])
    margins = [8], [0.1], [8, 8], [8, 0.3], [8] * 4, [float("nan")]
    assert list(map(cutoff.goes_on, margins)) == [True, False, True, False, False, True]


def test_margins_are_calibrated_by_what_is_accepted():
    controller = DepthController(3)
    policy = controller.start_request()
    for _ in range(300):
        policy.margin.observe(map(margin_class, [0.1, 7.0]), 1)
    chances = controller.learned().margin_acceptance
    assert chances[0] > 0.8 > chances[-1]


def test_a_drafters_own_confidence_starts_out_trusted():
    chances = [MARGIN_CHANCES[margin_class(margin_for(odds))] for odds in (-9, 0.1, 1.6, 9)]
    assert chances == [0.3, 0.5, 0.82, 0.98]
