import os
import time

import psutil
from structlog.testing import capture_logs

from mtplxd.host.power import KeepAwake


def test_one_caffeinate_runs_while_held(home):
    program, calls = home / "caffeinate", home / "calls"
    program.write_text(f'#!/bin/sh\necho $$ "$@" >> {calls}\nexec sleep 60\n')
    program.chmod(0o700)
    calls.touch()
    awake = KeepAwake(str(program))
    awake.hold()
    awake.hold()
    while not calls.read_text():
        time.sleep(0.01)
    awake.release()
    awake.release()
    pid, *arguments = calls.read_text().split()
    assert arguments == ["-i", "-w", str(os.getpid())]
    assert not psutil.pid_exists(int(pid))


def test_a_missing_caffeinate_is_one_warning(home):
    awake = KeepAwake(str(home / "missing"))
    with capture_logs() as log:
        awake.hold()
        awake.hold()
    assert [line["log_level"] for line in log] == ["warning"]
