import time
from itertools import chain, count

import pytest
from structlog.testing import capture_logs

from mtplxd.engine.pool import lifecycle
from mtplxd.host import stopwatch
from mtplxd.models.backend import CUDA, METAL
from tests.support.daemon import wait_until


@pytest.mark.parametrize(("backend", "limit"), [(METAL, 300), (CUDA, 1800)])
def test_only_cuda_may_spend_many_minutes_on_a_step(backend, limit, monkeypatch):
    steps = lifecycle.Watchdog(None)
    steps.expect(compiles_kernels=backend.compiles_kernels)
    steps.close()
    # The server looks once a second, but not while the process is paused for an hour.
    seconds = chain([0], count(3600))
    monkeypatch.setattr(stopwatch, "monotonic", lambda: next(seconds))
    steps.arm()
    assert [steps.stuck() for _ in range(limit)] == [False] * (limit - 1) + [True]


def test_a_long_step_on_cuda_is_explained_once(monkeypatch):
    monkeypatch.setattr(lifecycle, "_NOTICE_SECONDS", 0.004)
    steps = lifecycle.Watchdog(None)
    with capture_logs() as lines:
        steps.expect(compiles_kernels=True)
        steps.arm()
        wait_until(lambda: len(lines) > 1)
        time.sleep(0.02)
        steps.close()
    assert [line["event"].split(";")[0] for line in lines] == [
        "warming up",
        "a step is taking long",
    ]
    assert "compiles" in lines[1]["event"]
