"""A block drafter costs the same at any depth, so only the rows to verify are chosen."""

from statistics import fmean

import pytest

from mtplxd.controller import DepthController
from mtplxd.controller.allocator import Start
from mtplxd.controller.copying import COPY_WIDTHS
from mtplxd.controller.costs import Curve, Work
from mtplxd.controller.cutoff import MARGIN_CHANCES, margin_class, margin_for
from mtplxd.controller.sharing import Bid
from mtplxd.tuning.simulation import WORKLOADS, Machine, simulate

DEPTH = 15


def rounds(block, row):
    return [1, *(1 + block + row * depth for depth in range(1, DEPTH + 1))]


def test_the_pass_is_paid_once_and_survives_a_restart():
    costs = [*rounds(0.3, 0.05), *(1 + 0.05 * width for width in COPY_WIDTHS)]
    curve = Curve(costs, 0.0, in_blocks=True)
    for depth in (1, 4, 15):
        drafting = curve.seconds(*Work.at_depth(depth)) - curve.seconds(1, depth + 1)
        assert drafting == pytest.approx(0.3)
    assert curve.rounds(DEPTH) == pytest.approx(costs)


def test_in_a_batch_one_request_may_go_far_deeper_than_the_others():
    start = Start(1, "tuned", round_cost=rounds(0.3, 0.05), in_blocks=True)
    controller = DepthController(DEPTH, start=start)
    controller.resume(controller.learned())
    controller.allocator.steps = 100
    bids = [Bid([0.98] * DEPTH), *[Bid([0.3] * DEPTH)] * 3]
    easy, *hard = controller.allocator.allocate(bids, 100, probing=False).shares.counts
    assert (easy, max(hard)) == (DEPTH, 1)


def test_a_round_that_has_its_block_pays_only_for_rows():
    controller = DepthController(DEPTH, start=Start(in_blocks=True))
    policy = controller.start_request()
    allocation = controller.allocator.allocate([policy.head_bid(100, DEPTH)], 100)
    assert allocation.shares.work.passes
    assert policy.cutoff(allocation, DEPTH).draft_price == 0


def test_a_drafters_own_confidence_starts_out_trusted():
    chances = [MARGIN_CHANCES[margin_class(margin_for(odds))] for odds in (-9, 0.1, 1.6, 9)]
    assert chances == [0.3, 0.5, 0.82, 0.98]


def test_the_policy_keeps_up_with_the_best_fixed_depth():
    machines = [
        Machine("cheap rows", 40, rounds(0.2, 0.03)),
        Machine("dear rows", 40, rounds(0.35, 0.2)),
        Machine(
            "cliff after 8 rows", 40, [c + 0.8 * (d > 7) for d, c in enumerate(rounds(0.3, 0.03))]
        ),
    ]
    shares = []
    for machine in machines:
        for workload in WORKLOADS[0], WORKLOADS[2]:
            fixed = (0, 1, 2, 3, 5, 7, 11, DEPTH)
            best = max(simulate(machine, workload, 8000, depth) for depth in fixed)
            controller = DepthController(DEPTH, start=Start(in_blocks=True))
            shares.append(simulate(machine, workload, 8000, controller) / best)
    assert fmean(shares) >= 0.98
    assert min(shares) >= 0.95
