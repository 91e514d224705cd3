"""`mtplxd tune`: measure each depth beside plain decoding, and store the best."""

import argparse
import json
import shlex
from contextlib import nullcontext

from mtplxd.cli.measuring import DaemonWatch, add_measuring_flags, numbers, within_maximum
from mtplxd.cli.options import settings_from
from mtplxd.errors import MtplxError, printable
from mtplxd.host.fans import max_fans
from mtplxd.paths import absolute, state_dir
from mtplxd.settings import Settings
from mtplxd.tuning.display import depth_table, note, progress_bar
from mtplxd.tuning.prompts import CODE, PROSE, Prompt, read_prompts
from mtplxd.tuning.verdict import decide, depth_label, inconclusive


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--depths",
        type=numbers(0, 64),
        default="1,2,3",
        metavar="LIST",
        help="The depths to compare with plain decoding (default: %(default)s).",
    )
    parser.add_argument(
        "--prompts",
        type=absolute,
        metavar="FILE",
        help="Your own prompts: one on each line, between lines of ---, or as JSON Lines.",
    )
    parser.add_argument("--dry-run", action="store_true", help="Print the plan; load no weights.")
    parser.add_argument(
        "--max-fans", action="store_true", help="Pin the fans with thermalforge while measuring."
    )
    add_measuring_flags(parser, max_tokens=128, least_repeats=2)


def run(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    prompts = read_prompts(args.prompts) if args.prompts else [*CODE[:2], *PROSE[:2]]
    daemon = DaemonWatch(settings)
    _say_if_another_model(daemon.model, settings)
    if args.dry_run:
        _print_plan(args, settings, len(prompts))
        return 0
    return _tune(args, settings, prompts, daemon)


def _say_if_another_model(served: str | None, settings: Settings) -> None:
    from mtplxd.models.backend import default_model

    tuned = settings.model or default_model()
    if served is not None and absolute(served).resolve() != absolute(tuned).resolve():
        note(
            f"The daemon serves {served}, but this tunes {tuned}. "
            f"To tune the daemon's model, add {shlex.join(['--model', served])}."
        )


def _tune(
    args: argparse.Namespace, settings: Settings, prompts: list[Prompt], daemon: DaemonWatch
) -> int:
    from mtplxd.controller.store import Store
    from mtplxd.host.hardware import detect
    from mtplxd.tuning.harness import open_bench
    from mtplxd.tuning.tune import compare_depths, make_profile

    if daemon.busy_at_start:
        raise MtplxError(
            "The daemon is busy, and would compete for the machine. "
            "Wait for it, or stop it with `mtplxd service stop`, then tune again."
        )
    if daemon.running:
        note("The daemon is running. Send it no requests now, and restart it afterwards.")
    with open_bench(settings) as bench:
        bench.require_head()
        depths = within_maximum(args.depths, bench.info.depths.maximum)
        with max_fans(note) if args.max_fans else nullcontext(), progress_bar("tune") as progress:
            comparison = compare_depths(
                bench,
                depths,
                prompts,
                repeats=args.repeats,
                max_tokens=args.max_tokens,
                progress=progress,
            )
    verdict = decide(comparison.rows, comparison.noise)
    if daemon.competed():
        verdict = inconclusive("the daemon competed for the machine. Stop it, then tune again.")

    stored = None
    if verdict.depth is not None:
        store = Store(bench.info, detect(bench.info.backend))
        store.save_profile(make_profile(bench, comparison, verdict.depth))
        stored = str(store.profile_path)
        note(f"Stored the profile in {stored}")
    if args.json:
        report = {
            "model": bench.info.id,
            "rows": [row.model_dump() for row in comparison.rows],
            "noise": comparison.noise,
            "depth": verdict.depth,
            "verdict": verdict.line,
            "profile": stored,
        }
        print(json.dumps(report, indent=2))
    else:
        print(f"{depth_table(comparison.rows)}\nnoise band ±{comparison.noise:.1%}\n{verdict.line}")
    return 0 if stored else 1


def _print_plan(args: argparse.Namespace, settings: Settings, prompts: int) -> None:
    from mtplxd.host.hardware import detect
    from mtplxd.loader.inspection import inspect
    from mtplxd.models.backend import current_backend, default_model

    found = inspect(settings.model or default_model(), settings)
    if not found.depths.maximum:
        raise MtplxError(f"{found.model} has no usable head to tune. {found.next_step}")
    depths = [0, *within_maximum(args.depths, found.depths.maximum)]
    plan = {
        "model": found.model,
        "head": found.head,
        "hardware": str(detect(current_backend().name)),
        "candidates": [depth_label(depth) for depth in depths],
        "prompts": prompts,
        "repeats": args.repeats,
        "max_tokens": args.max_tokens,
        "tokens_at_most": len(depths) * (1 + prompts * args.repeats) * args.max_tokens,
        "max_fans": args.max_fans,
        "profile_folder": str(state_dir() / "profiles"),
    }
    if args.json:
        print(json.dumps(plan, indent=2))
        return
    for key, value in plan.items():
        shown = ", ".join(value) if isinstance(value, list) else str(value)
        print(f"{key.replace('_', ' '):<16}{printable(shown)}")
    print("[tune] dry run: nothing was measured or stored")
