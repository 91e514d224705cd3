"""`mtplxd serve`: run the daemon in the foreground."""

import argparse
import gc
from contextlib import ExitStack

from mtplxd.cli.options import add_settings_flags, settings_from
from mtplxd.distributed import check_settings, launched_rank


def configure(parser: argparse.ArgumentParser) -> None:
    add_settings_flags(parser)


def run(args: argparse.Namespace) -> int:
    from mtplxd.api.listening import listen

    settings, rank = settings_from(args), launched_rank()
    if rank is not None:
        check_settings(settings)
    if rank:
        from mtplxd.distributed.follower import follow

        follow(settings)
        return 0
    with ExitStack() as last, listen(settings) as listeners:
        # These take seconds to import, so a second daemon is refused before them.
        from mtplxd.api.daemon import Daemon
        from mtplxd.api.process import run_until_signalled
        from mtplxd.distributed.leader import Leader
        from mtplxd.loader.engines import create_engine
        from mtplxd.loader.loading import load_model
        from mtplxd.telemetry import Telemetry

        # A full collection would walk the imports' objects for 0.1 s, with every thread waiting.
        gc.freeze()
        telemetry, leader = Telemetry(), last.enter_context(Leader()) if rank == 0 else None
        engine = create_engine(settings, telemetry, load=leader.load if leader else load_model)
        run_until_signalled(Daemon(settings, engine, telemetry, leader), listeners)
    return 0
