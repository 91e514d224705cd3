"""`mtplxd stop`: stop a daemon that was started by hand."""

import argparse
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from mtplxd import paths
from mtplxd.cli.connection import add_socket_flag
from mtplxd.errors import MtplxError, printable
from mtplxd.host.service import service_manager
from mtplxd.host.socket import is_claimed, listening_process
from mtplxd.settings import load_settings

_PATIENCE_SECONDS = 10.0


def configure(parser: argparse.ArgumentParser) -> None:
    add_socket_flag(parser)


def run(args: argparse.Namespace) -> int:
    """By a signal, which also reaches a daemon of another version, or one that does not answer."""
    socket = paths.absolute(args.socket) if args.socket else paths.socket_path(load_settings())
    if not is_claimed(socket):
        print(printable(f"No daemon is running at {socket}."))
        return 0
    if _is_the_service(socket):
        raise MtplxError(
            "This daemon runs as a service. Stop it with `mtplxd service stop`, "
            "or for good with `mtplxd service uninstall`."
        )
    process = listening_process(socket)
    try:
        with suppress(ProcessLookupError):
            os.kill(process, signal.SIGTERM)
    except PermissionError:
        raise MtplxError(f"The daemon, process {process}, belongs to another user.") from None
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while is_claimed(socket):
        if time.monotonic() > deadline:
            raise MtplxError(f"The daemon has not stopped. End it with `kill -9 {process}`.")
        time.sleep(0.02)
    print("Stopped the daemon.")
    return 0


def _is_the_service(socket: Path) -> bool:
    manager = service_manager()
    if not (manager.file.exists() and manager.is_active()):
        return False
    try:
        return manager.installed().check().resolve() == socket.resolve()
    except MtplxError:
        return True
