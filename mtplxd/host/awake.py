"""Keeping a Mac from idle sleep while a request runs."""

import os
import subprocess
import sys

import structlog


class KeepAwake:
    """Holds a `caffeinate` process while there is work. Off a Mac it does nothing."""

    def __init__(self, program: str | None = None) -> None:
        self._program = program or ("/usr/bin/caffeinate" if sys.platform == "darwin" else None)
        self._process: subprocess.Popen[bytes] | None = None

    def hold(self) -> None:
        if self._process is not None or self._program is None:
            return
        # -i prevents idle sleep; -w ends it with this process, even after SIGKILL.
        command = [self._program, "-i", "-w", str(os.getpid())]
        try:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        except OSError as error:
            structlog.get_logger().warning("cannot keep the machine awake", cause=str(error))
            self._program = None

    def release(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None
