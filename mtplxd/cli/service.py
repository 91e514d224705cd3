"""`mtplxd service`: install and manage the launchd or systemd service."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from mtplxd import paths
from mtplxd.cli.options import add_json_flag, add_settings_flags, flags_from, settings_from
from mtplxd.errors import MtplxError, UsageError, printable
from mtplxd.host.service import MANAGERS, service_manager
from mtplxd.host.service.launch import plan_launch
from mtplxd.host.service.manager import Manager
from mtplxd.host.socket import is_listening

_START_SECONDS = 60
_VERBS = {
    "install": "Write the service with these flags and your MTPLX_* variables, and start it",
    "uninstall": "Stop and remove the service; config, state and models stay",
    "start": "Start the service",
    "stop": "Stop the service until the next start or login",
    "restart": "Restart the service, which reads config.toml again",
    "status": "Say whether the service is installed and its daemon answers",
    "logs": "Show the service's log",
}


def configure(parser: argparse.ArgumentParser) -> None:
    verbs = parser.add_subparsers(dest="verb", metavar="VERB", required=True)
    for name, summary in _VERBS.items():
        verb = verbs.add_parser(name, help=summary, description=f"{summary}.")
        verb.add_argument("--manager", choices=MANAGERS, help="The default is this system's.")
        if name == "logs":
            verb.add_argument("-n", "--lines", type=int, default=100, help="How many to show.")
            verb.add_argument("-f", "--follow", action="store_true", help="Wait for more.")
        else:
            add_json_flag(verb)
        if name == "install":
            verb.add_argument("--dry-run", action="store_true", help="Only print the file.")
            add_settings_flags(verb)


def run(args: argparse.Namespace) -> int:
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
        raise MtplxError("The service is not installed. Run `mtplxd service install`.")
    manager.check_available()
    if args.verb == "uninstall":
        manager.uninstall()
        return _report(manager, args, [f"Stopped the service, and removed {manager.file}."])
    if args.verb == "stop":
        manager.stop()
        return _report(manager, args, ["Stopped the service."])
    # A mistake in the config must not take down a daemon that is serving well.
    socket = manager.installed().check()
    _refuse_a_rival(manager, socket)
    if args.verb == "start":
        manager.start()
    else:
        manager.restart()
    return _report(manager, args, [_wait_until_listening(socket)])


def _install(manager: Manager, args: argparse.Namespace) -> int:
    if args.manager not in (None, service_manager().name) and not args.dry_run:
        raise UsageError(f"This system does not use {args.manager}. Add --dry-run to see the file.")
    settings = settings_from(args)
    launch = plan_launch(settings, flags_from(args))
    kept = [*launch.flags, *(f"{name}={value}" for name, value in launch.variables.items())]
    lines = ["Kept for the service:", *(f"  {item}" for item in kept), *launch.notes]
    content = manager.render(launch)
    if args.dry_run and not args.json:
        sys.stdout.buffer.write(content.encode())  # The managers read UTF-8, whatever the locale.
        print(*map(printable, lines), sep="\n", file=sys.stderr)
        return 0
    if not args.dry_run:
        socket = paths.socket_path(settings)
        manager.check_available()
        _refuse_a_rival(manager, socket)
        manager.install(launch)
        lines = [f"Wrote {manager.file}.", *lines, _wait_until_listening(socket)]
    return _report(manager, args, lines, kept=kept, notes=launch.notes, content=content)


def _status(manager: Manager, args: argparse.Namespace) -> int:
    from mtplxd.client import MTPLXClient

    if not manager.file.exists():
        lines = ["The service is not installed. Run `mtplxd service install`."]
        _report(manager, args, lines, active=False, daemon=None)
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
    return 0 if health and health.status in ("loading", "ready", "unloaded") else 1


def _refuse_a_rival(manager: Manager, socket: Path) -> None:
    if is_listening(socket) and not manager.is_active():
        raise MtplxError(
            f"A daemon that was started by hand is running on {socket}. Run `mtplxd stop` first."
        )


def _wait_until_listening(socket: Path) -> str:
    deadline = time.monotonic() + _START_SECONDS
    while not is_listening(socket):
        if time.monotonic() > deadline:
            raise MtplxError(
                f"The service is not listening on {socket}. See `mtplxd service logs`."
            )
        time.sleep(0.1)
    return f"The service is listening on {socket}. `mtplxd status` says when the model is ready."


def _report(manager: Manager, args: argparse.Namespace, lines: list[str], **details: object) -> int:
    if args.json:
        file = manager.file
        state = {"manager": manager.name, "file": str(file), "installed": file.exists()}
        print(json.dumps({**state, **details}, indent=2))
    else:
        print(*map(printable, lines), sep="\n")
    return 0
