"""`mtplxd serve` runs the daemon in the foreground, and `mtplxd stop` ends such a daemon."""

import gc
import os
import signal
from argparse import Namespace
from contextlib import ExitStack, suppress
from pathlib import Path

from mtplxd import paths
from mtplxd.cli.flags import settings_from
from mtplxd.distributed import check_settings, launched_rank
from mtplxd.errors import MtplxError
from mtplxd.host.commands import wait_until
from mtplxd.host.service import service_manager
from mtplxd.host.socket import is_claimed, listening_process
from mtplxd.host.terminal import say
from mtplxd.settings import load_settings

_STOP_SECONDS = 10.0


def serve(args: Namespace) -> None:
    from mtplxd.api.http.listening import listen

    settings, rank = settings_from(args), launched_rank()
    if rank is not None:
        check_settings(settings)
    if rank:
        from mtplxd.distributed.follower import follow

        return follow(settings)
    with ExitStack() as last, listen(settings) as listeners:
        gc.disable()  # Imports leave little garbage, and looking for it takes 0.2 s.
        # These take seconds to import, so a second daemon is refused before them.
        from mtplxd.api.daemon.state import Daemon
        from mtplxd.api.server import run_until_signalled
        from mtplxd.distributed.leader import Leader
        from mtplxd.loader.engines import create_engine
        from mtplxd.loader.pooling import load_any
        from mtplxd.telemetry import Telemetry

        # A full collection would walk the imports' objects for 0.1 s, with every thread waiting.
        gc.freeze()
        gc.enable()
        telemetry, leader = Telemetry(), last.enter_context(Leader()) if rank == 0 else None
        load = leader.load if leader else load_any
        # No name holds the first engine, so that its tokenizer is freed when `use` replaces it.
        daemon = Daemon(settings, create_engine(settings, telemetry, load=load), telemetry, leader)
        run_until_signalled(daemon, listeners)


def stop(args: Namespace) -> None:
    """Uses a signal, which also reaches a daemon of another version, or a silent one."""
    socket = paths.absolute(args.socket) if args.socket else paths.socket_path(load_settings())
    if not is_claimed(socket):
        return say(f"No daemon is running at {socket}.")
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
    if not wait_until(lambda: not is_claimed(socket), _STOP_SECONDS):
        raise MtplxError(f"The daemon has not stopped. End it with `kill -9 {process}`.")
    say("Stopped the daemon.")


def _is_the_service(socket: Path) -> bool:
    manager = service_manager()
    if not (manager.file.exists() and manager.is_active()):
        return False
    try:
        return manager.installed().check().resolve() == socket.resolve()
    except MtplxError:
        return True
