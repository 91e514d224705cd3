"""`mtplxd serve`: run the daemon in the foreground."""

import argparse
import gc

from mtplxd.cli.options import add_settings_flags, settings_from


def configure(parser: argparse.ArgumentParser) -> None:
    add_settings_flags(parser)


def run(args: argparse.Namespace) -> int:
    from mtplxd.api.listening import listen

    settings = settings_from(args)
    with listen(settings) as listeners:
        # These take seconds to import, so a second daemon is refused before them.
        from mtplxd.api.daemon import Daemon
        from mtplxd.api.process import run_until_signalled
        from mtplxd.engine.worker import Engine
        from mtplxd.telemetry import Telemetry
        from mtplxd.tuning.startup import make_controller

        # A full collection would walk the imports' objects for 0.1 s, with every thread waiting.
        gc.freeze()
        telemetry = Telemetry()
        engine = Engine(settings, make_controller, telemetry)
        run_until_signalled(Daemon(settings, engine, telemetry), listeners)
    return 0
