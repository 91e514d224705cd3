"""What the depth controller costs, and how near it comes to the best fixed depth.

    python benchmarks/controller.py overhead       microseconds a round
    python benchmarks/controller.py auto           auto / the best fixed depth, on code and prose
    python benchmarks/controller.py random-head    auto with a head of random weights / no drafter
    python benchmarks/controller.py curves         the simulation on random cost curves

The real-model runs are greedy and interleaved, with no profile and no n-gram drafts.
The controller has seen one reply when timing starts.
"""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path
from random import Random
from statistics import fmean, median
from time import perf_counter

import mlx.core as mx

from mtplxd.controller import DepthController
from mtplxd.drafters.discovery import SHIPPED_HEADS
from mtplxd.host.logs import configure_logging
from mtplxd.settings import Settings
from mtplxd.tuning.benchmarks import depth_grid
from mtplxd.tuning.harness import NO_DRAFTER, POLICY, open_bench
from mtplxd.tuning.prompts import KINDS
from mtplxd.tuning.simulation.contest import contest
from mtplxd.tuning.simulation.machines import WORKLOADS, Machine
from mtplxd.tuning.timing import paired_ratio


def overhead(args):
    """A lone request's `choose` and `observe`."""
    return {"microseconds": median(_microseconds(2000) for _ in range(9))}


def _microseconds(rounds):
    random = Random(0)
    outcomes = [(random.randrange(5), random.lognormvariate(0, 0.1)) for _ in range(rounds)]
    policy = DepthController(max_depth=6).start_request()
    started = perf_counter()
    for right, noise in outcomes:
        depth = policy.choose(500)
        seconds = 0.005 * (1 + 0.15 * depth) * noise
        policy.observe(depth=depth, accepted=min(right, depth), seconds=seconds, context_tokens=500)
    return 1e6 * (perf_counter() - started) / rounds


def auto(args):
    report = {}
    for kind in args.kinds:
        with _bench(args, args.head) as bench:
            bench.require_drafter()
            depths = args.depths or range(bench.info.depths.maximum + 1)
            grid = depth_grid(bench, kind, KINDS[kind][: args.prompts], 0, depths)
        report[kind] = {
            "auto_over_best_fixed": grid.policy_share_of_best,
            "mean_depth": grid.cells[-1].mean_depth,
            "tokens_per_second": {cell.name: round(cell.speed, 1) for cell in grid.cells},
            "round_ms": {cell.name: round(cell.verify_ms, 2) for cell in grid.cells},
        }
    return report


def random_head(args):
    prompts = [prompt for kind in args.kinds for prompt in KINDS[kind][: args.prompts]]
    with tempfile.TemporaryDirectory() as folder:
        _scramble_head(args.head, Path(folder))
        with _bench(args, folder) as bench:
            plain, policy = bench.measure([NO_DRAFTER, POLICY], prompts)
    return {
        "auto_over_plain": paired_ratio(policy.speeds, plain.speeds),
        "plain_tokens_per_second": plain.speed,
        "mean_depth": policy.mean_depth,
        "acceptance": policy.acceptance,
    }


def _bench(args, head):
    settings = Settings(model=args.model, head=head, temperature=0)
    return open_bench(settings, args.repeats, args.max_tokens)


def _scramble_head(head, folder):
    """A copy of a trained head with the weights of each matrix shuffled. It costs the same."""
    shutil.copytree(head or SHIPPED_HEADS / "smollm2-135m-instruct", folder, dirs_exist_ok=True)
    mx.random.seed(0)
    tensors = {
        name: mx.random.permutation(tensor.flatten()).reshape(tensor.shape)
        if tensor.ndim > 1
        else tensor
        for name, tensor in mx.load(str(folder / "model.safetensors")).items()
    }
    mx.eval(tensors)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)


def curves(args):
    """Curves with slopes, cliffs and dips drawn at random, under each built-in workload."""
    shares = []
    for seed in range(args.seed, args.seed + args.curves):
        random, costs = Random(seed), [1.0]
        slope = random.uniform(0.05, 0.6)
        for _ in range(random.randint(3, 6)):
            step = random.choices([slope, slope + 0.8, -slope / 2], [8, 1, 1])[0]
            costs.append(max(1.05, costs[-1] + step * random.uniform(0.7, 1.3)))
        machine = Machine.of_rounds(f"random {seed}", 10.0, costs)
        shares += [contest(machine, each, 2400, seed).share_of_best for each in WORKLOADS]
    below = sum(share < 0.97 for share in shares)
    return {"runs": len(shares), "mean": fmean(shares), "worst": min(shares), "below_0.97": below}


def main():
    benchmarks = {"overhead": overhead, "auto": auto, "random-head": random_head, "curves": curves}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--model")
    parser.add_argument("--head", help="For random-head, a folder written by train-head.")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--depths", nargs="+", type=int)
    parser.add_argument("--prompts", type=int, default=6, help="Of each kind.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--curves", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ["MTPLX_HOME"] = home
        configure_logging(daemon=False)
        print(json.dumps(benchmarks[args.benchmark](args), indent=2))


if __name__ == "__main__":
    main()
