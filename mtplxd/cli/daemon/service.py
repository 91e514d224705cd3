"""`mtplxd service`: install and manage the launchd or systemd service."""

import json
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

from mtplxd import paths
from mtplxd.cli.daemon.status import HEALTHY
from mtplxd.cli.flags import flags_from, settings_from
from mtplxd.client import MTPLXClient
from mtplxd.errors import MtplxError, UsageError
from mtplxd.host.commands import wait_until
from mtplxd.host.service import service_manager
from mtplxd.host.service.launch import make_launch
from mtplxd.host.service.manager import Manager
from mtplxd.host.socket import is_listening
from mtplxd.host.terminal import note, say

_START_SECONDS = 60
_NOT_INSTALLED = "The service is not installed. Run `mtplxd service install`."


def run(args: Namespace) -> int:
    manager = service_manager(args.manager)
    if args.verb == "install":
        return _install(manager, args)
    if args.verb == "status":
        return _status(manager, args)
    if args.verb == "logs":
        return subprocess.run(manager.logs_command(abs(args.lines), args.follow)).returncode
    if not manager.file.exists():
        if args.verb == "uninstall":
            return _report(manager, args, ["The service is not installed."])
        raise MtplxError(_NOT_INSTALLED)
    manager.check_available()
    if args.verb == "uninstall":
        manager.uninstall()
        return _report(manager, args, [f"Stopped the service, and removed {manager.file}."])
    if args.verb == "stop":
        manager.stop()
        return _report(manager, args, ["Stopped the service."])
    # A mistake in the config must not take down a daemon that is serving well.
    socket = manager.installed().check()
    _refuse_another_daemon(manager, socket)
    if args.verb == "start":
        manager.start()
    else:
        manager.restart()
    return _report(manager, args, [_wait_until_listening(socket)])


def _install(manager: Manager, args: Namespace) -> int:
    if args.manager not in (None, service_manager().name) and not args.dry_run:
        raise UsageError(f"This system does not use {args.manager}. Add --dry-run to see the file.")
    settings = settings_from(args)
    launch = make_launch(settings, flags_from(args))
    kept = [*launch.flags, *(f"{name}={value}" for name, value in launch.variables.items())]
    lines = ["Kept for the service:", *(f"  {item}" for item in kept), *launch.notes]
    content = manager.render(launch)
    if args.dry_run and not args.json:
        sys.stdout.buffer.write(content.encode())  # The managers read UTF-8, whatever the locale.
        note(*lines)
        return 0
    if not args.dry_run:
        socket = paths.socket_path(settings)
        manager.check_available()
        _refuse_another_daemon(manager, socket)
        manager.install(launch)
        lines = [f"Wrote {manager.file}.", *lines, _wait_until_listening(socket)]
    return _report(manager, args, lines, kept=kept, notes=launch.notes, content=content)


def _status(manager: Manager, args: Namespace) -> int:
    if not manager.file.exists():
        _report(manager, args, [_NOT_INSTALLED], active=False, daemon=None)
        return 1
    active = manager.is_active()
    lines = [f"{manager.file} is installed, and {'active' if active else 'not active'}."]
    health = None
    if not active:
        lines.append("Run `mtplxd service start`. If it failed, `mtplxd service logs` says why.")
    else:
        try:
            client = MTPLXClient(manager.installed().check())
            health = client.health()
            lines.append(f"mtplxd {health.version} is {health.status} on {client.address}.")
        except MtplxError as error:
            lines.append(f"Cannot reach its daemon; see `mtplxd service logs`. {error}")
    _report(manager, args, lines, active=active, daemon=health and health.model_dump(mode="json"))
    return 0 if health and health.status in HEALTHY else 1


def _refuse_another_daemon(manager: Manager, socket: Path) -> None:
    if is_listening(socket) and not manager.is_active():
        raise MtplxError(
            f"A daemon that was started by hand is running on {socket}. Run `mtplxd stop` first."
        )


def _wait_until_listening(socket: Path) -> str:
    if not wait_until(lambda: is_listening(socket), _START_SECONDS, interval=0.1):
        raise MtplxError(f"The service is not listening on {socket}. See `mtplxd service logs`.")
    return f"The service is listening on {socket}. `mtplxd status` says when the model is ready."


def _report(manager: Manager, args: Namespace, lines: list[str], **details: object) -> int:
    if args.json:
        file = manager.file
        state = {"manager": manager.name, "file": str(file), "installed": file.exists()}
        print(json.dumps({**state, **details}, indent=2))
    else:
        say(*lines)
    return 0
