"""Running the system's programs, and waiting for their effects."""

import shutil
import subprocess
import time
from collections.abc import Callable

from mtplxd.host.stopwatch import Stopwatch


def failure_of(*command: str, seconds: float) -> str | None:
    """Run a command with no input. Returns why it failed, or None if it succeeded."""
    try:
        done = subprocess.run(
            command,
            executable=shutil.which(command[0]),  # With these two, Popen spawns and does not fork.
            close_fds=False,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=seconds,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (done.stderr.strip() or f"exit status {done.returncode}") if done.returncode else None


def wait_until(condition: Callable[[], bool], seconds: float, interval: float = 0.02) -> bool:
    """Poll a condition. Returns whether it came true in time."""
    waited = Stopwatch()
    while not condition():
        if waited.read() > seconds:
            return False
        time.sleep(interval)
    return True
