"""`mtplxd bench policies`: the controller beside every fixed depth, on simulated machines."""

import json
from argparse import Namespace
from collections.abc import Iterator, Sequence
from itertools import product
from statistics import fmean

from mtplxd.controller.store import Profile, read_stored
from mtplxd.errors import UsageError
from mtplxd.host.terminal import table
from mtplxd.paths import absolute, state_dir
from mtplxd.tuning.simulation import machines
from mtplxd.tuning.simulation.contest import Contest, contest
from mtplxd.tuning.simulation.machines import MACHINES, WORKLOADS, Machine, Workload


def run(args: Namespace) -> None:
    if args.batches and args.profile is not None:
        raise UsageError("A profile has no costs of batches. Leave out --batches or --profile.")
    if args.batches:
        sized = product(machines.BATCH_MACHINES, machines.BATCH_SIZES)
        workload = machines.BATCH_WORKLOAD
        results = [contest(each, workload, args.tokens, args.seed, n) for each, n in sized]
    else:
        pairs = product(MACHINES, WORKLOADS) if args.profile is None else _tuned(args.profile)
        results = [contest(*each, args.tokens, args.seed) for each in pairs]
    if not (shares := [result.share_of_best for result in results]):
        raise UsageError("No profile is stored yet. Run `mtplxd tune` first.")
    if args.json:
        rows = [result.model_dump() for result in results]
        print(json.dumps({"mean": fmean(shares), "worst": min(shares), "results": rows}, indent=2))
    else:
        print(_table(results))
        print(f"auto / best fixed depth: mean {fmean(shares):.3f}, worst {min(shares):.3f}")


def _tuned(file: str) -> Iterator[tuple[Machine, Workload]]:
    """The machine of this profile, or of each stored one, with each workload."""
    for path in [absolute(file)] if file else sorted((state_dir() / "profiles").glob("*.json")):
        profile = read_stored(path, Profile)
        machine = Machine.of_rounds(profile.model, 1000 * profile.plain_seconds, profile.round_cost)
        yield from product([machine], [Workload("as tuned", [profile.acceptance]), *WORKLOADS])


def _table(results: Sequence[Contest]) -> str:
    depths = max(len(result.fixed) for result in results)
    rows = [["t/s", "AR", *(f"D{depth}" for depth in range(1, depths)), "auto", "of best"]]
    for result in results:
        fixed = [f"{speed:.1f}" for speed in result.fixed] + [""] * (depths - len(result.fixed))
        policy = f"{result.policy:.1f}", f"{result.share_of_best:.3f}"
        rows.append([f"{result.machine}, {result.workload}", *fixed, *policy])
    return table(rows)
