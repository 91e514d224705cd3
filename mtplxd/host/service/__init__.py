"""Running the daemon under launchd or systemd."""

import sys

from mtplxd.host.service.launchd import Launchd
from mtplxd.host.service.manager import Manager
from mtplxd.host.service.systemd import Systemd

MANAGERS: dict[str, type[Manager]] = {"launchd": Launchd, "systemd": Systemd}


def service_manager(name: str | None = None) -> Manager:
    """The manager of that name, or else this system's."""
    return MANAGERS[name or ("launchd" if sys.platform == "darwin" else "systemd")]()
