"""The policy on made-up rounds: costs are plain numbers, and acceptance is a seeded coin."""

import re
from itertools import pairwise
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtplxd.controller import DepthController
from mtplxd.controller.defaults import Start
from mtplxd.controller.value import accepted_share, break_even, expected_tokens
from mtplxd.settings import Settings

GENTLE = (1, 1.15, 1.3, 1.45)
STEEP = (1, 1.42, 1.9, 2.34)
NEVER_PAYS = (1, 2.25, 3.4, 4.5)


class Request:
    def __init__(self, controller, seed=0, context=100):
        self.policy, self.random, self.context = controller.start_request(), Random(seed), context
        self.controller, self.reasons = controller, []
        controller.on_decision = lambda decision: self.reasons.append(decision.reason)

    def write(self, tokens, costs, chance, noise=0.0):
        """The depth of each round. Sets `speed`, in tokens for each plain step."""
        depths, written, spent = [], 0, 0.0
        while written < tokens:
            depth = self.policy.choose(self.context)
            accepted = self.accepted(depth, chance)
            seconds = 0.01 * costs[depth] * self.random.lognormvariate(0, noise)
            self.policy.observe(
                depth=depth, accepted=accepted, seconds=seconds, context_tokens=self.context
            )
            depths.append(depth)
            written, spent = written + accepted + 1, spent + costs[depth]
        self.speed = written / spent
        return depths

    def accepted(self, drafts, chance):
        return [*(self.random.random() < chance for _ in range(drafts)), False].index(False)

    def run_at(self, depth, *seconds):
        for each in seconds:
            self.policy.observe(depth=depth, accepted=0, seconds=each, context_tokens=self.context)


def controller(max_depth=3, start=None, **settings):
    return DepthController(max_depth, Settings(**settings), start)


def relative_costs(of):
    return [each.seconds / of.estimates()[0].seconds for each in of.estimates()]


def test_the_arithmetic():
    assert expected_tokens([0.5, 0.5, 0.8]) == pytest.approx([1, 1.5, 1.75, 1.95])
    assert accepted_share(1.75, 2) == 0.375
    assert break_even(1.9, 2) == pytest.approx(0.45)


def test_drops_to_plain_decoding_when_every_depth_loses_and_says_why():
    request = Request(controller())
    request.write(2000, NEVER_PAYS, 0.8, noise=0.1)
    assert request.controller.depth == 0
    assert request.speed > 0.95
    assert re.fullmatch(r"D\d → D0: \d+% accepted, break-even 1\d\d%", request.reasons[-1])


@pytest.mark.parametrize("costs", [GENTLE, STEEP])
@pytest.mark.parametrize("seed", range(10))
def test_depth_falls_on_hard_text_and_rises_within_500_tokens_of_easy_text(costs, seed):
    request = Request(controller(), seed)
    request.write(200, costs, 0.1, noise=0.1)
    request.write(300, costs, 0.1, noise=0.1)
    assert request.controller.depth <= 1
    request.write(500, costs, 0.9, noise=0.1)
    assert request.controller.depth > 0
    easy = request.write(1800, costs, 0.9, noise=0.1)
    assert sum(easy) / len(easy) > 1.5


def test_finds_a_cheap_depth_behind_a_dear_one():
    request = Request(controller(start=Start(depth=1)))
    request.write(4000, (1, 1.29, 2.4, 1.47), 0.8, noise=0.1)
    assert request.controller.depth == 3


def test_notices_that_a_cliff_has_appeared():
    request = Request(controller())
    request.write(3000, GENTLE, 0.9, noise=0.05)
    assert request.controller.depth == 3
    request.write(1000, (1, 1.15, 1.3, 2.6), 0.9, noise=0.05)
    assert request.controller.depth == 2


def test_when_everything_slows_so_do_the_depths_not_being_run():
    learner = controller()
    request = Request(learner)
    request.write(2000, GENTLE, 0.9)
    before = [each.seconds for each in learner.estimates()]
    request.run_at(3, *[2 * 0.0145] * 20)
    after = [each.seconds for each in learner.estimates()]
    assert after == pytest.approx([2 * seconds for seconds in before], rel=0.05)


def test_stalls_first_use_and_switches_are_no_cost():
    learner = controller(start=Start(2, "tuned", 0.01, GENTLE))
    request = Request(learner)
    request.run_at(2, 0.5, *[0.013] * 10)
    request.run_at(3, 0.5, *[0.0145] * 10, 0.07, 0.0145, 0.07, *[0.0145] * 7)
    for _ in range(20):
        request.run_at(0, 0.013, 0.01)  # not pipelined, then pipelined
        request.run_at(1, 0.016, 0.0115)  # catching up, then not
        request.run_at(1, None)
    assert relative_costs(learner) == pytest.approx(GENTLE, rel=0.03)


def test_each_length_of_context_has_its_own_costs():
    learner = controller()
    for _ in range(2):
        Request(learner, context=500).write(1000, GENTLE, 0.8)
        Request(learner, context=50_000).write(1000, [3 * cost for cost in NEVER_PAYS], 0.8)
    assert [learner.chooser(1, context).depth for context in (500, 50_000)] == [3, 0]


def test_a_request_starts_from_what_earlier_ones_showed_and_then_follows_its_own_text():
    learner = controller()
    for seed in range(5):
        Request(learner, seed).write(300, STEEP, 0.1)
    easy, hard = learner.start_request(), learner.start_request()
    assert learner.depth == 0
    assert easy.head.chances()[0] < 0.25
    for _ in range(20):
        easy.observe(depth=1, accepted=1, seconds=None, context_tokens=100)
    assert easy.head.chances()[0] > hard.head.chances()[0] + 0.3


def test_drafts_behind_a_rejected_one_say_nothing():
    shallow, deep = Request(controller()), Request(controller())
    shallow.run_at(1, *[0.01] * 20)
    deep.run_at(3, *[0.01] * 20)
    assert deep.policy.head.chances() == shallow.policy.head.chances()


def test_estimates_give_each_depths_break_even():
    learner = controller()
    assert not any(each.measured for each in learner.estimates())
    request = Request(learner)
    for depth in [*range(4)] * 5:
        request.run_at(depth, *[0.01 * STEEP[depth]] * 6)
    plain, *drafted = learner.estimates()
    assert plain.break_even is None
    assert plain.tokens_per_second == pytest.approx(100, rel=0.02)
    assert [each.break_even for each in drafted] == pytest.approx([0.42, 0.45, 0.447], abs=0.02)
    assert all(each.measured for each in drafted)


def test_warmup_rounds_are_at_the_maximum_once_after_loading():
    learner = controller(adaptive_ev_warmup_full_depth_cycles=7, start=Start(depth=1))
    assert Request(learner).write(32, STEEP, 1) == [3] * 7 + [1] * 2
    assert Request(learner).write(1, STEEP, 0) != [3]


def test_base_depth_starts_every_request():
    learner = controller(adaptive_ev_base_depth=1, adaptive_ev_warmup_full_depth_cycles=0)
    assert (learner.start_depth, learner.source) == (1, "setting")
    for _ in range(2):
        depths = Request(learner).write(500, GENTLE, 0.95)
        assert depths[0] == 1
        assert learner.depth == 3
    assert controller(adaptive_ev_base_depth=9).start_depth == 3


@pytest.mark.parametrize("interval", [5, 100])
def test_exploration_interval_is_the_least_gap_between_probes(interval):
    request = Request(controller(adaptive_ev_exploration_interval=interval))
    request.write(30, GENTLE, 0.6)
    probes = [n for n in range(2000) if request.write(1, GENTLE, 0.6) != [request.controller.depth]]
    gaps = [later - earlier - 1 for earlier, later in pairwise(probes) if later > earlier + 1]
    assert interval <= min(gaps) < 2 * interval + 1


def test_without_cost_feedback_costs_stay_as_they_were_given():
    learner = controller(start=Start(round_cost=GENTLE), adaptive_verify_cost_feedback=False)
    request = Request(learner)
    request.write(1000, NEVER_PAYS, 0.9)
    assert relative_costs(learner) == pytest.approx(GENTLE)
    assert learner.depth == 3
    learner.settings = Settings()
    request.write(300, NEVER_PAYS, 0.9)
    assert learner.depth == 0


def test_policy_none_stays_at_the_starting_depth():
    learner = controller(start=Start(depth=2), adaptive_policy="none")
    assert set(Request(learner).write(300, NEVER_PAYS, 0.1)) == {2}


@pytest.mark.parametrize(
    ("settings", "drafts"),
    [
        ({}, False),
        ({"adaptive_policy": "expected_value"}, True),
        ({"adaptive_ev_base_depth": 1}, True),
    ],
)
def test_after_an_ar_verdict_the_head_is_used_only_on_request(settings, drafts):
    learner = controller(start=Start(0, "tuned"), **settings)
    assert any(Request(learner).write(300, GENTLE, 0.9)) == drafts


def test_ruled_out_depths_and_the_memory_cap_are_never_chosen():
    start = Start(depth=3, ruled_out=frozenset({3}))
    learner = DepthController(3, start=start, depth_cap=lambda context: 1 if context > 999 else 9)
    request = Request(learner)
    assert max(request.write(500, GENTLE, 0.95)) == 2
    request.context = 5000
    assert max(request.write(500, GENTLE, 0.95)) == 1
    assert "memory" in request.reasons[-1]


def test_resumes_from_what_it_learned():
    first, second = controller(), controller(adaptive_ev_warmup_full_depth_cycles=0)
    Request(first).write(1000, NEVER_PAYS, 0.8)
    second.resume(first.learned())
    assert relative_costs(second) == pytest.approx(relative_costs(first))
    assert Request(second).write(5, NEVER_PAYS, 0.8) == [0] * 5


@pytest.mark.parametrize("limit", [2, 6])
def test_what_was_learned_under_another_limit_to_the_depth_is_kept(limit):
    first = controller()
    second = controller(max_depth=limit, adaptive_ev_warmup_full_depth_cycles=0)
    Request(first).write(1000, NEVER_PAYS, 0.8)
    second.resume(first.learned())
    before, after, shared = first.learned(), second.learned(), min(limit, 3)
    assert after.costs[0].by_depth[: shared + 1] == pytest.approx(
        before.costs[0].by_depth[: shared + 1]
    )
    assert after.head_acceptance[:shared] == pytest.approx(before.head_acceptance[:shared])
    assert len(after.head_acceptance) == limit
    assert Request(second).write(5, NEVER_PAYS, 0.8) == [0] * 5


@given(
    st.lists(
        st.tuples(st.integers(0, 4), st.floats(0, 1e4), st.integers(0, 10**6), st.integers(1, 60)),
        max_size=12,
    )
)
def test_any_history_leaves_a_valid_choice_and_a_state_that_can_be_saved(history):
    learner = controller(4)
    policy = learner.start_request()
    for right, seconds, context, rounds in history:
        for _ in range(rounds):
            depth = policy.choose(context)
            assert 0 <= depth <= 4
            policy.observe(
                depth=depth, accepted=min(right, depth), seconds=seconds, context_tokens=context
            )
    controller(4).resume(learner.learned())


@pytest.mark.parametrize("chance", [0, 1])
def test_a_very_long_run_at_an_extreme_can_still_be_unlearned(chance):
    learner = controller()
    Request(learner).write(20_000, GENTLE, chance)
    request = Request(learner)
    request.write(1500, GENTLE, 0.9 - 0.9 * chance)
    assert (request.controller.depth == 0) == bool(chance)
