"""Sharing rows among requests, and cutting a round short, on made-up costs."""

from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtplxd.controller import DepthController
from mtplxd.controller.acceptance import Record
from mtplxd.controller.allocator import Start
from mtplxd.controller.costs import Curve, Work
from mtplxd.controller.cutoff import MARGIN_CHANCES, Cutoff
from mtplxd.controller.lengths import ReplyLengths
from mtplxd.controller.sharing import Bid, best_shares, fixed_shares
from mtplxd.controller.value import expected_tokens
from mtplxd.settings import Settings

COPIES = [1.05, 1.1, 1.2, 1.6, 2.1, 3.1, 4.1]
CURVE = Curve([1, 1.2, 1.4, 1.65, *COPIES], 0.0)


def shared(bids):
    return best_shares(fixed_shares(bids), bids, CURVE, most_passes=3)


def test_rows_go_to_the_likeliest_drafts_and_a_fixed_depth_is_kept():
    bids = [
        Bid([0.99] * 3),
        Bid([0.1] * 3),
        Bid([0.01] * 2, fixed=True),
        Bid([0.99] * 5, copied=True),
    ]
    counts, work, _ = shared(bids)
    assert counts == [3, 0, 2, 5]
    assert work == Work(sequences=4, rows=14, passes=3, draft_rows=5)


@given(st.lists(st.lists(st.floats(0.01, 0.99), max_size=3), min_size=1, max_size=4))
def test_no_other_choice_of_copies_is_faster(chances):
    def speed(counts):
        tokens = sum(expected_tokens(each)[n] for each, n in zip(chances, counts, strict=True))
        return tokens / CURVE.seconds(len(counts), len(counts) + sum(counts))

    best = max(map(speed, product(*(range(len(each) + 1) for each in chances))))
    assert speed(shared([Bid(each, copied=True) for each in chances]).counts) == pytest.approx(best)


def run(controller, size, steps, row_seconds, masked=False):
    """Drafts with a chance of 0.6, where the first four rows are free. Gives the last counts."""
    decisions = []
    for _ in range(steps):
        allocation = controller.allocator.allocate([Bid([0.6] * 3)] * size, 100, masked=masked)
        work = allocation.shares.work
        seconds = 0.01 + row_seconds * max(0, work.rows - 4) + 0.001 * work.passes
        controller.allocator.observe(
            work, 1, seconds + 0.05 * masked * work.rows, 100, masked=masked
        )
        decisions += filter(None, [allocation.decision])
    return decisions


def test_a_batch_drops_drafts_that_a_lone_request_keeps_and_says_why():
    controller = DepthController(3)
    run(controller, 1, 200, 0.002)
    alone = controller.depth
    decisions = run(controller, 16, 200, 0.002)
    assert (alone, controller.depth) == (3, 0)
    assert "→ D0 for 16 requests: " in decisions[-1].reason
    assert controller.estimates()[1].break_even > 0.6


def test_a_batch_keeps_drafting_where_rows_stay_cheap():
    controller = DepthController(3)
    run(controller, 8, 600, 0.00005)
    assert controller.depth >= 2


@pytest.mark.parametrize(("size", "masked"), [(8, False), (1, True)])
def test_shared_and_masked_rounds_leave_the_costs_of_lone_ones_alone(size, masked):
    controller = DepthController(3, Settings(), Start())
    run(controller, 1, 200, 0.002)
    before = controller.allocator.curve(1, 100).rounds(3)
    run(controller, size, 200, 0.02, masked)
    assert controller.allocator.curve(1, 100).rounds(3) == before


CUTOFF = Cutoff(MARGIN_CHANCES, [0.7] * 4, row_prices=[0.1, 0.2, 0.6, 1.0], draft_price=0.2)


@pytest.mark.parametrize(
    ("margins", "verified", "goes_on"),
    [
        ([8], 1, True),
        ([0.1], 1, False),
        ([8, 8], 2, True),
        ([8, 8, 0.1], 2, False),  # The third row would cost more than that draft is worth.
        ([8, 8, 8, 8], 4, False),
        ([float("nan")], 1, True),
    ],
)
def test_a_round_stops_when_the_next_row_is_not_worth_its_cost(margins, verified, goes_on):
    assert CUTOFF.judge(margins) == (verified, goes_on)


def test_margins_are_calibrated_by_what_is_accepted():
    controller = DepthController(3)
    policy = controller.start_request()
    for _ in range(300):
        policy.learn_head(2, 1, margins=[0.1, 7.0])
    chances = controller.learned().margin_acceptance
    assert chances[0] > 0.8 > chances[-1]


def test_a_class_that_is_never_seen_does_not_drift_without_bound():
    record = Record([0.5, 0.5], measured=False)
    for _ in range(2000):
        record.absorb(1e6, 3000)
    assert all(0 < chance < 1 for chance in record.chances())


def test_fewer_rows_are_not_thought_dearer_than_a_whole_step_of_twice_as_many():
    curve = Curve([1, 1.2, 1.4, 1.65, *COPIES], 0.1)
    for work, seconds in [(Work.at_depth(3), 1.65)] * 10 + [(Work(1, 4), 0.1)] * 10:
        curve.observe(work, seconds)
    assert curve.seconds(1, 2) <= curve.seconds(1, 4) < 0.2


def test_a_reply_is_trusted_to_go_on_as_most_replies_to_such_prompts_did():
    lengths = ReplyLengths()
    assert [lengths.left(700, written) for written in (0, 40, 400)] == [8, 18, 108]
    for reply in [20, 300] * 5:
        lengths.observe(700, reply)
    # Once it has outlived the brief ones, it is one of the long ones.
    assert [lengths.left(800, written) for written in (1, 15, 20, 400)] == [19, 5, 280, 108]
    assert lengths.left(50, 20) == 13


def test_a_batch_that_is_best_plain_loses_little_to_probes_that_cost_more_than_foretold():
    allocator, lost, was_plain = DepthController(4).allocator, 0.0, False
    for step in range(1500):
        allocation = allocator.allocate([Bid([0.5] * 4, hope=1.4)] * 8, 200)
        work, tokens = allocation.shares.work, allocation.shares.tokens
        # The first step to draft again has the head catch up.
        steps = 1 + 0.075 * (work.rows - 8) + 1.5 * bool(work.passes and was_plain)
        allocator.observe(work, round(tokens) - 8, 0.02 * steps, 200)
        lost, was_plain = lost + (steps - tokens / 8) * (step > 20), not work.passes
    assert allocator.depth(8) == 0
    assert lost / 1500 < 0.008


@pytest.mark.parametrize(("seconds", "watched"), [(0.005, False), (0.05, True)])
def test_only_slow_rounds_wait_for_their_margins(seconds, watched):
    allocator = DepthController(3, start=Start(plain_seconds=seconds)).allocator
    assert allocator.allocate([Bid([0.8] * 3)], 200).is_slow == watched
