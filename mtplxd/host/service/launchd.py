"""The launchd LaunchAgent. Only launchctl's exit status is used, as its text is not stable."""

import os
import plistlib
from pathlib import Path

from mtplxd import paths
from mtplxd.errors import MtplxError
from mtplxd.host.commands import wait_until
from mtplxd.host.service.launch import Launch
from mtplxd.host.service.manager import Manager, call

LABEL = "local.mtplxd"
_LOG, _CRASH_LOG = "mtplxd.log", "stderr.log"
# `bootout` returns before the job has gone, which can take the plist's ExitTimeOut.
_UNLOAD_SECONDS = 25
_POLL_SECONDS = 0.25


class Launchd(Manager):
    """The service manager of macOS."""

    name = "launchd"

    def __init__(self) -> None:
        self._domain = f"gui/{os.getuid()}"
        self._job = f"{self._domain}/{LABEL}"
        self.file = Path.home() / "Library/LaunchAgents" / f"{LABEL}.plist"

    def render(self, launch: Launch) -> str:
        job = plistlib.loads(self._template().encode())
        job["ProgramArguments"] = launch.command
        logs = paths.log_dir()
        job["EnvironmentVariables"] = {
            **launch.variables,
            paths.LOG_FILE_VARIABLE: str(logs / _LOG),
        }
        job["StandardOutPath"] = job["StandardErrorPath"] = str(logs / _CRASH_LOG)
        return plistlib.dumps(job, sort_keys=False).decode()

    def _parse(self, content: str) -> tuple[list[str], dict[str, str]]:
        job = plistlib.loads(content.encode())
        return job["ProgramArguments"], job.get("EnvironmentVariables", {})

    def check_available(self) -> None:
        if not call("launchctl", "print", self._domain, check=False):
            raise MtplxError(
                f"launchd has no desktop login for this user ({self._domain}). Log in at the "
                "Mac's desktop, or over SSH run `mtplxd serve` instead."
            )

    def is_active(self) -> bool:
        # A job that keeps crashing stays loaded. Only a running job takes a signal, and SIGCONT
        # does it no harm.
        return call("launchctl", "kill", "SIGCONT", self._job, check=False)

    def start(self) -> None:
        if self._is_loaded():
            call("launchctl", "kickstart", self._job)
            return
        # launchd does not create the folder of StandardErrorPath.
        self._log_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
        call("launchctl", "enable", self._job)
        bootstrap = ("launchctl", "bootstrap", self._domain, str(self.file))
        if not wait_until(lambda: call(*bootstrap, check=False), _UNLOAD_SECONDS, _POLL_SECONDS):
            call(*bootstrap)

    def stop(self) -> None:
        call("launchctl", "bootout", self._job, check=False)  # It fails if nothing is loaded.
        if not wait_until(lambda: not self._is_loaded(), _UNLOAD_SECONDS, _POLL_SECONDS):
            raise MtplxError(f"launchd has not stopped {self._job}. See `mtplxd service logs`.")

    def restart(self) -> None:
        # `kickstart -k` would be one step, but does not read the plist again.
        self.stop()
        self.start()

    def logs_command(self, lines: int, follow: bool) -> list[str]:
        logs = self._log_dir()
        files = [str(path) for path in (logs / _LOG, logs / _CRASH_LOG) if path.exists()]
        if not files:
            raise MtplxError(f"The service has written no log in {logs} yet.")
        return ["tail", "-n", str(lines), *(["-F"] if follow else []), *files]

    def _is_loaded(self) -> bool:
        return call("launchctl", "print", self._job, check=False)

    def _log_dir(self) -> Path:
        """The installed service's log folder. It may have another MTPLX_HOME than this shell."""
        log = self.file.exists() and self.installed().variables.get(paths.LOG_FILE_VARIABLE)
        return Path(log).parent if log else paths.log_dir()

    def install(self, launch: Launch) -> None:
        super().install(launch)
        self.restart()

    def uninstall(self) -> None:
        self.stop()
        super().uninstall()
