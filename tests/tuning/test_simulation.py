from statistics import fmean

import pytest

from mtplxd.settings import Settings
from mtplxd.tuning.simulation.contest import contest, simulate
from mtplxd.tuning.simulation.machines import MACHINES, WORKLOADS, Machine, Workload


def speed(machine, depth):
    settings = Settings(draft_block_size=depth, context_drafts=False)
    return simulate(machine, Workload("w", [(0.8, 0.5)]), 4000, 0, 1, settings).tokens_per_second


def test_a_fixed_depth_runs_at_the_speed_that_the_arithmetic_gives():
    machine = Machine("m", {1: 10, 3: 13, 100: 13}, draft=1)
    assert speed(machine, 2) == pytest.approx((1 + 0.8 + 0.4) / 0.015, rel=0.03)


def test_plain_steps_hide_the_host_and_rounds_do_not():
    machine = Machine("m", {1: 10, 100: 10}, draft=0, host=4)
    assert speed(machine, 0) == pytest.approx(1 / 0.01, rel=0.01)
    assert speed(machine, 1) == pytest.approx(1.8 / 0.014, rel=0.03)


def test_the_policy_keeps_up_with_the_best_fixed_depth_from_a_cold_start():
    shares = {
        (machine.name, workload.name): contest(machine, workload, 3200).share_of_best
        for machine, workload in zip(MACHINES[2:], WORKLOADS[::-1], strict=True)
    }
    assert fmean(shares.values()) >= 0.99
    assert {case: share for case, share in shares.items() if share < 0.97} == {}
