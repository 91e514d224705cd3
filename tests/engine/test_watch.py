import time

import pytest
from structlog.testing import capture_logs

from mtplxd.engine import watch
from tests.support.daemon import wait_until


@pytest.mark.parametrize(("backend", "limit"), [("metal", 300), ("cuda", 1800)])
def test_only_cuda_may_spend_many_minutes_on_a_step(backend, limit, monkeypatch):
    steps = watch.StepWatch(None)
    steps.expect(backend)
    steps.close()
    monkeypatch.setattr(watch, "monotonic", lambda: 1)
    steps.step()
    monkeypatch.setattr(watch, "monotonic", lambda: limit)
    assert not steps.stuck()
    monkeypatch.setattr(watch, "monotonic", lambda: limit + 2)
    assert steps.stuck()


def test_a_long_step_on_cuda_is_explained_once(monkeypatch):
    monkeypatch.setattr(watch, "_NOTICE_SECONDS", 0.004)
    steps = watch.StepWatch(None)
    with capture_logs() as lines:
        steps.expect("cuda")
        steps.step()
        wait_until(lambda: len(lines) > 1)
        time.sleep(0.02)
        steps.close()
    assert [line["event"].split(";")[0] for line in lines] == [
        "warming up",
        "a step is taking long",
    ]
    assert "compiles" in lines[1]["event"]
