"""`mtplxd tune`: measure each depth beside plain decoding, and store the best."""

import json
import shlex
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext

from mtplxd.cli.flags import settings_from
from mtplxd.client import MTPLXClient, NotRunningError
from mtplxd.controller.store import Store
from mtplxd.errors import MtplxError, UsageError
from mtplxd.host.hardware import detect
from mtplxd.host.power import max_fans
from mtplxd.host.terminal import note, table
from mtplxd.loader.inspection import inspect
from mtplxd.models.backend import current_backend, default_model
from mtplxd.paths import absolute, socket_path, state_dir
from mtplxd.settings import Settings
from mtplxd.tuning import harness, tune
from mtplxd.tuning.prompts import CODE, PROSE


def run(args: Namespace) -> int:
    settings, prompts = settings_from(args), args.prompts or [*CODE[:2], *PROSE[:2]]
    daemon, model = DaemonWatch(settings), settings.model or default_model()
    if daemon.model is not None and absolute(daemon.model).resolve() != absolute(model).resolve():
        note(
            f"The daemon serves {daemon.model}, but this tunes {model}. "
            f"To tune the daemon's model, add {shlex.join(['--model', daemon.model])}."
        )
    if args.dry_run:
        _dry_run(args, model, settings, len(prompts))
        return 0
    if daemon.busy_at_start:
        raise MtplxError(
            "The daemon is busy, and would compete for the machine. "
            "Wait for it, or stop it with `mtplxd service stop`, then tune again."
        )
    if daemon.running:
        note("The daemon is running. Send it no requests now, and restart it afterwards.")
    with harness.open_bench(settings, args.repeats, args.max_tokens) as bench:
        bench.require_drafter()
        depths = within_maximum(args.depths, bench.info.depths.maximum)
        with max_fans(note) if args.max_fans else nullcontext():
            found = tune.compare_depths(bench, depths, prompts, "tune")
    verdict = tune.decide(found.rows, found.noise)
    if daemon.competed():
        verdict = tune.inconclusive(
            "the daemon competed for the machine. Stop it, then tune again."
        )

    stored = None
    if verdict.depth is not None:
        store = Store(bench.info, detect(bench.info.backend))
        store.save_profile(tune.make_profile(bench, found, verdict.depth))
        stored = str(store.profile_path)
        note(f"Stored the profile in {stored}")
    if args.json:
        report = {
            "model": bench.info.id,
            "rows": [row.model_dump() for row in found.rows],
            "noise": found.noise,
            "depth": verdict.depth,
            "verdict": verdict.line,
            "profile": stored,
        }
        print(json.dumps(report, indent=2))
    else:
        print(f"{tune.depth_table(found.rows)}\nnoise band ±{found.noise:.1%}\n{verdict.line}")
    return 0 if stored else 1


def _dry_run(args: Namespace, model: str, settings: Settings, prompts: int) -> None:
    found = inspect(model, settings)
    if not found.depths.maximum:
        raise MtplxError(f"{found.model} has no usable drafter to tune. {found.next_step}")
    depths = [0, *within_maximum(args.depths, found.depths.maximum)]
    report = {
        "model": found.model,
        "head": found.head,
        "hardware": str(detect(current_backend().name)),
        "candidates": [harness.depth_label(depth) for depth in depths],
        "prompts": prompts,
        "repeats": args.repeats,
        "max_tokens": args.max_tokens,
        "tokens_at_most": len(depths) * (1 + prompts * args.repeats) * args.max_tokens,
        "max_fans": args.max_fans,
        "profile_folder": str(state_dir() / "profiles"),
    }
    if args.json:
        return print(json.dumps(report, indent=2))
    report["candidates"] = ", ".join(map(harness.depth_label, depths))
    print(table([[key.replace("_", " "), str(value)] for key, value in report.items()], (0, 1)))
    print("[tune] dry run: nothing was measured or stored")


def within_maximum(depths: Sequence[int], maximum: int) -> list[int]:
    """Those of the depths, above 0, that the drafter supports."""
    kept = [depth for depth in depths if 0 < depth <= maximum]
    if not kept:
        raise UsageError(f"--depths needs a depth from 1 to {maximum}, this drafter's maximum.")
    if skipped := [str(depth) for depth in depths if depth > maximum]:
        note(f"Skipping depth {', '.join(skipped)}: this drafter's maximum is {maximum}.")
    return kept


class DaemonWatch:
    """Watches for a daemon that uses the machine during a measurement."""

    def __init__(self, settings: Settings) -> None:
        self._client = MTPLXClient(socket_path(settings), timeout=5)
        self.model: str | None = None  # the daemon's default
        self.busy_at_start, self._work = self._look()
        self.running = self.busy_at_start or self._work is not None

    def competed(self) -> bool:
        busy, work = self._look()
        return self.busy_at_start or busy or work != self._work

    def _look(self) -> tuple[bool, tuple[int, int] | None]:
        """Whether the daemon is busy now, and the prompt tokens and rounds that it has done."""
        try:
            stats = self._client.stats()
        except NotRunningError:
            return False, None
        except MtplxError:
            return True, None  # A daemon is there, and cannot say that it is idle.
        self.model = stats.model.id if stats.model else None
        busy = any(
            model.status == "loading" or model.active_requests + model.queued_requests
            for model in stats.models
        )
        totals = [model.totals for model in stats.models]
        return busy, (sum(t.prompt_tokens for t in totals), sum(t.rounds for t in totals))
