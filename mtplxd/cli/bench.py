"""`mtplxd bench`: speed by depth and by clients, prefill, and the policy simulated."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING

from mtplxd.cli import bench_concurrency, bench_policies
from mtplxd.cli.measuring import (
    DaemonWatch,
    add_measuring_flags,
    number,
    numbers,
    print_json,
    within_maximum,
)
from mtplxd.cli.options import settings_from
from mtplxd.errors import UsageError
from mtplxd.paths import absolute
from mtplxd.tuning.display import note, percent, plus_minus, progress_bar, table
from mtplxd.tuning.prompts import KINDS, read_prompts

if TYPE_CHECKING:
    from mtplxd.tuning.grid import Grid
    from mtplxd.tuning.harness import Bench
    from mtplxd.tuning.prefill import PrefillRow

_CHART_WIDTH = 20
_LONGEST = 10**7


def configure(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)

    def add(name: str, about: str) -> argparse.ArgumentParser:
        return benchmarks.add_parser(name, help=about, description=f"{about}.")

    grid = add("depth-grid", "Speed at every depth and under the policy")
    grid.set_defaults(benchmark=_depth_grid)
    grid.add_argument("--depths", type=numbers(0, 64), metavar="LIST", help="Default: all.")
    grid.add_argument(
        "--contexts",
        type=numbers(0, _LONGEST),
        metavar="LIST",
        help="Lengths to which prompts are padded; 0 leaves them (default: 0,2048).",
    )
    grid.add_argument("--prompts", type=absolute, metavar="FILE", help="Your own, as for tune.")
    grid.add_argument(
        "--prompts-per-kind",
        type=number(1, min(map(len, KINDS.values()))),
        default=2,
        metavar="N",
        help="How many of the built-in code and prose prompts to use (default: %(default)s).",
    )
    add_measuring_flags(grid, max_tokens=128)

    prefill = add("prefill", "Prefill and decode speed and memory, with the head and without")
    prefill.set_defaults(benchmark=_prefill)
    prefill.add_argument(
        "--lengths",
        type=numbers(1, _LONGEST),
        metavar="LIST",
        help="Prompt lengths in tokens (default: 512,2048,4096).",
    )
    add_measuring_flags(prefill, max_tokens=64)

    bench_concurrency.configure(add("concurrency", "Total speed and latency by number of clients"))

    about = "The controller beside every fixed depth, on simulated machines"
    bench_policies.configure(add("policies", about))


def run(args: argparse.Namespace) -> int:
    args.benchmark(args)
    return 0


def _depth_grid(args: argparse.Namespace) -> None:
    from mtplxd.tuning.grid import depth_grid

    built_in = {kind: prompts[: args.prompts_per_kind] for kind, prompts in KINDS.items()}
    kinds = {"your prompts": tuple(read_prompts(args.prompts))} if args.prompts else built_in
    grids = []
    with _bench(args) as bench:
        bench.require_head()
        maximum = bench.info.depths.maximum
        depths = within_maximum(args.depths or range(maximum + 1), maximum)
        for context, kind in product(_that_fit(args.contexts or [0, 2048], bench, args), kinds):
            prompts = [replace(prompt, context_tokens=context) for prompt in kinds[kind]]
            with progress_bar(f"{kind} {context or ''}".strip()) as progress:
                grid = depth_grid(
                    bench,
                    kind,
                    prompts,
                    depths,
                    repeats=args.repeats,
                    max_tokens=args.max_tokens,
                    progress=progress,
                )
            grids.append(grid)
            if not args.json:
                print(_grid_text(grid), end="\n\n", flush=True)
    if args.json:
        print_json(grids, model=bench.info.model_dump())


def _prefill(args: argparse.Namespace) -> None:
    from mtplxd.tuning.prefill import prefill_row

    rows = []
    with _bench(args) as bench:
        for length in _that_fit(args.lengths or [512, 2048, 4096], bench, args):
            with progress_bar(f"prefill {length}") as progress:
                rows.append(
                    prefill_row(
                        bench,
                        length,
                        repeats=args.repeats,
                        max_tokens=args.max_tokens,
                        progress=progress,
                    )
                )
    if args.json:
        print_json(rows, model=bench.info.model_dump())
    else:
        print(_prefill_text(rows))


@contextmanager
def _bench(args: argparse.Namespace) -> Iterator["Bench"]:
    from mtplxd.tuning.harness import open_bench

    settings = settings_from(args)
    daemon = DaemonWatch(settings)
    with open_bench(settings) as bench:
        yield bench
    if daemon.competed():
        note("The daemon competed for the machine, so these figures are too low.")


def _that_fit(lengths: Sequence[int], bench: "Bench", args: argparse.Namespace) -> list[int]:
    limit = bench.info.context_length
    kept = [length for length in lengths if length + args.max_tokens <= limit]
    reason = f"with the reply, it is more than this model's context of {limit} tokens"
    if not kept:
        raise UsageError(f"A prompt of {lengths[0]} tokens is too long: {reason}.")
    for length in lengths[len(kept) :]:
        note(f"Skipping length {length}: {reason}.")
    return kept


def _grid_text(grid: "Grid") -> str:
    fastest = max(cell.speedup for cell in grid.cells)
    rows = [["depth", "t/s", "spread", "vs AR", "accepted", "verify ms", ""]]
    for cell in grid.cells:
        chart = ("█" * round(_CHART_WIDTH * cell.speedup / fastest)).ljust(_CHART_WIDTH)
        if cell.depth is None:
            chart += f" mean depth {cell.mean_depth:.1f}"
        elif cell.depth == grid.inflection:
            chart += " ◀ inflection"
        figures = [f"{cell.speed:.1f}", plus_minus(cell.spread), f"{cell.speedup:.2f}×"]
        rows.append([cell.name, *figures, percent(cell.acceptance), f"{cell.verify_ms:.1f}", chart])
    summary = f"auto reaches {grid.policy_share_of_best:.3f} of the best fixed depth"
    if grid.inflection is None:
        summary += "; no inflection, as each further draft gains 5% or more"
    title = f"{grid.kind}, {grid.context_tokens} tokens of context"
    return f"{title}\n{table(rows, ragged_end=True)}\n{summary}"


def _prefill_text(results: Sequence["PrefillRow"]) -> str:
    rows = [["prompt", "head", "prefill t/s", "vs no head", "decode t/s", "peak MiB"]]
    for row in results:
        for head, side, ratio in (
            ("no", row.without_head, 1),
            ("yes", row.with_head, row.prefill_ratio),
        ):
            if side:
                prefill = [f"{side.prefill_tokens_per_second:.0f}", f"{ratio:.3f}×"]
                rest = [f"{side.decode_tokens_per_second:.1f}", f"{side.peak_bytes / 2**20:.0f}"]
                rows.append([str(row.prompt_tokens), head, *prefill, *rest])
    return table(rows)
