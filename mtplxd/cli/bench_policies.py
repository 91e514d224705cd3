"""`mtplxd bench policies`: the controller beside every fixed depth, on simulated machines."""

import argparse
from collections.abc import Sequence
from itertools import product
from statistics import fmean
from typing import TYPE_CHECKING

from mtplxd.cli.measuring import (
    number,
    print_json,
)
from mtplxd.cli.options import add_json_flag
from mtplxd.errors import UsageError, printable
from mtplxd.paths import absolute, state_dir
from mtplxd.tuning.display import table
from mtplxd.tuning.verdict import depth_label

if TYPE_CHECKING:
    from mtplxd.tuning.simulation import Contest


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(benchmark=run)
    parser.add_argument(
        "--profile",
        nargs="?",
        const="",
        metavar="FILE",
        help="Simulate this profile of tune's, or with no FILE all that it has stored.",
    )
    parser.add_argument(
        "--tokens",
        type=number(400, 10**6),
        default=8000,
        metavar="N",
        help="The length of each simulation (default: %(default)s).",
    )
    parser.add_argument("--seed", type=number(0, 10**8), default=0, metavar="N")
    parser.add_argument(
        "--batches", action="store_true", help="Simulate 2 to 16 requests at once instead."
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    from mtplxd.controller.store import Profile, read_stored
    from mtplxd.tuning.simulation import (
        BATCH_MACHINES,
        BATCH_SIZES,
        MACHINES,
        WORKLOADS,
        Machine,
        Workload,
        batch_contest,
        contest,
    )

    if args.batches and args.profile is not None:
        raise UsageError("A profile has no costs of batches. Leave out --batches or --profile.")
    if args.profile is None:
        pairs = list(product(MACHINES, WORKLOADS))
    else:
        pairs, stored = [], sorted((state_dir() / "profiles").glob("*.json"))
        for path in [absolute(args.profile)] if args.profile else stored:
            profile = read_stored(path, Profile)
            machine = Machine(profile.model, 1000 * profile.plain_seconds, profile.round_cost)
            pairs += product([machine], [Workload("as tuned", [profile.acceptance]), *WORKLOADS])
        if not pairs:
            raise UsageError("No profile is stored yet. Run `mtplxd tune` first.")
    if args.batches:
        sized = product(BATCH_MACHINES, BATCH_SIZES)
        results = [batch_contest(*each, args.tokens, args.seed) for each in sized]
    else:
        results = [contest(*each, args.tokens, args.seed) for each in pairs]
    shares = [result.share_of_best for result in results]
    if args.json:
        print_json(results, mean=fmean(shares), worst=min(shares))
    else:
        print(_text(results))
        print(f"auto / best fixed depth: mean {fmean(shares):.3f}, worst {min(shares):.3f}")


def _text(results: Sequence["Contest"]) -> str:
    depths = range(max(len(result.fixed) for result in results))
    rows = [["t/s", *map(depth_label, depths), "auto", "of best"]]
    for result in results:
        fixed = [f"{speed:.1f}" for speed in result.fixed] + [""] * len(depths)
        name = f"{printable(result.machine)}, {result.workload}"
        rows.append(
            [name, *fixed[: len(depths)], f"{result.policy:.1f}", f"{result.share_of_best:.3f}"]
        )
    return table(rows)
