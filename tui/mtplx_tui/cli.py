"""The `mtplx-tui` command."""

import argparse
import gc
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from mtplxd import __version__
from mtplxd.cli.flags import add_connection_flags
from mtplxd.cli.parser import Parser
from mtplxd.errors import MtplxError, UsageError, printable
from mtplxd.paths import absolute

if TYPE_CHECKING:
    from mtplx_tui.app import Dashboard

# Stats come twice a second, so after this long the figures on screen are not to be trusted.
SILENCE_SECONDS = 5.0


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    try:
        with ExitStack() as files:
            app = _dashboard(args, files)
            app.run()
    except MtplxError as error:
        print(f"mtplx-tui: {printable(str(error))}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    return app.return_code or 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(
        prog="mtplx-tui",
        description="Watch whether speculation is paying, and why. Press ? inside for the keys.",
    )
    parser.add_argument("--version", action="version", version=f"mtplx-tui {__version__}")
    add_connection_flags(parser)
    files = parser.add_mutually_exclusive_group()
    add_file = partial(files.add_argument, metavar="FILE", type=absolute)
    add_file("--record", help="Also save the events to a new file.")
    add_file("--replay", help="Play a recording, with no daemon.")
    parser.add_argument("--light", action="store_true", help="Start in the light theme.")
    args = parser.parse_args(argv)
    if args.replay and (args.socket or args.url):
        parser.error("--replay uses no daemon, so leave out --socket and --url.")
    return args


def _dashboard(args: argparse.Namespace, files: ExitStack) -> "Dashboard":
    # Imports make no garbage, and looking for garbage is a sixth of the time to open.
    gc.disable()
    try:
        from mtplx_tui.recording import Recorder, Recording

        if args.replay:
            from mtplx_tui.replay import ReplayDashboard

            recording = files.enter_context(Recording(args.replay))
            _need_terminal()
            return ReplayDashboard(recording, light=args.light)

        from mtplx_tui.live import LiveDashboard
        from mtplxd.client import AsyncMTPLXClient

        client = AsyncMTPLXClient(args.socket, url=args.url, timeout=SILENCE_SECONDS)
        _need_terminal()
        recorder = files.enter_context(Recorder(args.record)) if args.record else None
        return LiveDashboard(client, recorder, light=args.light)
    finally:
        gc.freeze()
        gc.enable()


def _need_terminal() -> None:
    # Textual draws on stderr.
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        raise UsageError("The dashboard needs a terminal. In a script, use `mtplxd status --json`.")
