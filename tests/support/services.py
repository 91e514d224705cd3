"""Stand-ins for systemctl and launchctl, so that no test reaches the user's own manager."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

# They record each call, and keep the one fact that matters in a file: is the service active?
_SYSTEMCTL = """#!/bin/sh
cd "$(dirname "$0")"; shift; echo "$*" >> calls
[ -e "fail-$1" ] && { echo "Job failed" >&2; exit 1; }
case $1 in
  is-active) [ -e active ];;
  start|restart) touch active;;
  stop|disable) rm -f active;;
esac
"""
# Like the real one, it refuses to bootstrap for a moment after a bootout.
_LAUNCHCTL = """#!/bin/sh
cd "$(dirname "$0")"; echo "$1" >> calls
[ -e "fail-$1" ] && { echo "Job failed" >&2; exit 1; }
case $1 in
  print) [ "${2##*/}" != local.mtplxd ] || [ -e active ];;
  kill) [ -e active ] && [ ! -e crashed ];;
  kickstart) [ -e active ] && rm -f crashed;;
  bootout) rm active && rm -f crashed && touch leaving;;
  bootstrap) [ -e "$3" ] && [ ! -e active ] && ! rm leaving && touch active;;
esac
"""


class Machine:
    """A user with an empty home folder, whose path needs quoting in a service file."""

    def __init__(self, folder: Path, manager: str, patch: pytest.MonkeyPatch) -> None:
        self.manager = manager
        self.home = folder / "a b%h&$x"
        self.bin = folder / "bin"
        self.home.mkdir()
        self.bin.mkdir()
        for name, script in {"systemctl": _SYSTEMCTL, "launchctl": _LAUNCHCTL}.items():
            (self.bin / name).write_text(script)
            (self.bin / name).chmod(0o700)
        (self.bin / "calls").touch()
        for name in [name for name in os.environ if name.startswith("XDG_")]:
            patch.delenv(name)
        patch.setenv("HOME", str(self.home))
        patch.setenv("MTPLX_HOME", str(self.home / "m"))
        patch.setenv("PATH", f"{self.bin}:/usr/bin:/bin")
        system = SimpleNamespace(platform="darwin" if manager == "launchd" else "linux")
        patch.setattr("mtplxd.host.service.sys", system)

    @property
    def active(self) -> bool:
        return (self.bin / "active").exists()

    @property
    def crashed(self) -> bool:
        return (self.bin / "crashed").exists()

    def calls(self) -> list[str]:
        return (self.bin / "calls").read_text().splitlines()

    def crash(self) -> None:
        """The daemon has died. launchd keeps its job loaded, to start it again later."""
        if self.manager == "launchd":
            (self.bin / "crashed").touch()
        else:
            (self.bin / "active").unlink()

    def fail(self, verb: str) -> None:
        (self.bin / f"fail-{verb}").touch()
