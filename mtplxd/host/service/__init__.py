"""Running the daemon under launchd or systemd."""

import sys

from mtplxd.host.service.launchd import Launchd
from mtplxd.host.service.manager import Manager
from mtplxd.host.service.systemd import Systemd


def service_manager(name: str | None = None) -> Manager:
    """The manager of that name, or else this system's."""
    return Launchd() if name == "launchd" or (not name and sys.platform == "darwin") else Systemd()
