"""The systemd user unit."""

import re
import shlex
from pathlib import Path

from mtplxd import paths
from mtplxd.errors import MtplxError
from mtplxd.host.service.launch import Launch
from mtplxd.host.service.manager import Manager, call

UNIT = "mtplxd.service"
_THROUGH_SH = ["/bin/sh", "-c", 'exec "$@"', "sh"]


class Systemd(Manager):
    """The user's own service manager on Linux."""

    name = "systemd"

    def __init__(self) -> None:
        config = paths.xdg_dir("XDG_CONFIG_HOME") or Path.home() / ".config"
        self.file = config / "systemd/user" / UNIT

    def render(self, launch: Launch) -> str:
        command = launch.command
        if re.search(r"""[$'"\\]""", command[0]):
            # systemd allows these in an argument, but not in the program's own path.
            command = [*_THROUGH_SH, *command]
        # `$` is special in a command, and not in Environment.
        lines = ["ExecStart=" + " ".join(_quote(word).replace("$", "$$") for word in command)]
        lines += ["Environment=" + _quote(f"{k}={v}") for k, v in launch.variables.items()]
        return re.sub(r"(?m)^ExecStart=.*", lambda _: "\n".join(lines), self._template())

    def _parse(self, content: str) -> tuple[list[str], dict[str, str]]:
        content = content.replace("%%", "%")
        command = shlex.split(re.findall(r"(?m)^ExecStart=(.+)", content)[0].replace("$$", "$"))
        if command[: len(_THROUGH_SH)] == _THROUGH_SH:
            del command[: len(_THROUGH_SH)]
        assignments = shlex.split(" ".join(re.findall(r"(?m)^Environment=(.+)", content)))
        return command, dict(assignment.split("=", 1) for assignment in assignments)

    def check_available(self) -> None:
        if not _systemctl("show-environment", check=False):
            raise MtplxError(
                "No systemd user manager answers `systemctl --user`. Log in as this user directly "
                "rather than through su or sudo. In a container, run `mtplxd serve` instead."
            )

    def is_active(self) -> bool:
        return _systemctl("is-active", "--quiet", UNIT, check=False)

    def start(self) -> None:
        self._forget_failures()
        _systemctl("start", UNIT)

    def stop(self) -> None:
        _systemctl("stop", UNIT)

    def restart(self) -> None:
        self._forget_failures()
        _systemctl("restart", UNIT)

    def logs_command(self, lines: int, follow: bool) -> list[str]:
        command = ["journalctl", f"--user-unit={UNIT}", "--no-pager", "--output=cat"]
        return [*command, f"--lines={lines}", *(["--follow"] if follow else [])]

    def install(self, launch: Launch) -> None:
        super().install(launch)
        _systemctl("daemon-reload")
        _systemctl("enable", UNIT)
        self.restart()

    def uninstall(self) -> None:
        _systemctl("disable", "--now", UNIT)
        super().uninstall()
        _systemctl("daemon-reload")
        self._forget_failures()

    def _forget_failures(self) -> None:
        """A unit that has reached its start limit refuses to start until this is done."""
        _systemctl("reset-failed", UNIT, check=False)


def _systemctl(*arguments: str, check: bool = True) -> bool:
    return call("systemctl", "--user", *arguments, check=check)


def _quote(word: str) -> str:
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
