from statistics import fmean

import pytest

from mtplxd.tuning import simulation
from mtplxd.tuning.simulation import (
    BATCH_MACHINES,
    MACHINES,
    WORKLOADS,
    Machine,
    Workload,
    batch_contest,
    contest,
    simulate,
)


def test_a_fixed_depth_runs_at_the_speed_that_the_arithmetic_gives(monkeypatch):
    for name in ("DRIFT", "STEP_PER_TOKEN", "DRAFT_PER_TOKEN"):
        monkeypatch.setattr(simulation, name, 0)
    monkeypatch.setattr(simulation, "NEIGHBOUR", 1)
    speed = simulate(Machine("m", 10, (1, 1.2, 1.5)), Workload("w", [(0.8, 0.5)]), 20_000, 2)
    assert speed == pytest.approx((1 + 0.8 + 0.4) / 0.015, rel=0.01)


def test_the_policy_keeps_up_with_the_best_fixed_depth_from_a_cold_start():
    shares = {
        (machine.name, workload.name): contest(machine, workload, 8000).share_of_best
        for machine in MACHINES
        for workload in WORKLOADS
    }
    assert fmean(shares.values()) >= 0.99
    assert {case: share for case, share in shares.items() if share < 0.97} == {}
    assert shares["m5-max-27b-stock", "alternating"] > 1


def test_the_policy_keeps_up_in_batches_too():
    shares = [
        batch_contest(machine, size, 3000).share_of_best
        for machine in BATCH_MACHINES
        for size in (2, 8)
    ]
    assert fmean(shares) >= 0.98
    assert min(shares) >= 0.97
