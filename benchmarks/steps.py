"""Where a daemon's time goes, from a record of each of its steps, at temperature 0.7.

    python benchmarks/steps.py --spec-bench FILE [--model M] [--clients 1 8] [--depths auto 0 3]

One daemon for each depth serves the same waves of Spec-Bench's short prompts. A step's time runs
from the end of the step before, so it holds all that the engine does between two steps.
`--keep FILE` stores the steps, from which the simulation's machines are fitted.
"""

import argparse
import json
import sys
from collections import defaultdict, deque
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import concurrency
import servers

from mtplxd.checkpoints.hub import CPU_MODEL
from mtplxd.host.terminal import table


def serve(file, arguments):
    """Run the daemon, and write a line for each of its steps."""
    from mtplxd.cli import main
    from mtplxd.engine.runner.runner import Runner

    start, finish, batches, ended = Runner.start, Runner.finish, deque(), [0.0]
    running, record = set(), Path(file).open("w", buffering=1)  # noqa: SIM115

    def started(runner, batch):
        batches.append(batch)
        numbers = {each.sequence for each in batch.requests}
        if not numbers & running:  # The engine was idle.
            ended[0] = perf_counter()
        running.clear()
        running.update(numbers)
        start(runner, batch)

    def finished(runner):
        outputs, batch = finish(runner), batches.popleft()
        seconds, ended[0] = perf_counter() - ended[0], perf_counter()
        pairs = list(zip(batch.requests, outputs, strict=True))
        step = {
            "seconds": seconds,
            "sequences": len(pairs),
            "overlapped": batch.overlapped,
            "prefill": sum(len(each.token_ids) for each, _ in pairs if len(each.token_ids) > 1),
            "drafts": [len(out.drafts) for each, out in pairs if each.depth],
            "ngram_drafts": sum(len(each.ngram_drafts) for each, _ in pairs),
            "rows": sum(out.num_verified + 1 for out in outputs),
            "tokens": sum(min(out.num_accepted, out.num_verified) + 1 for out in outputs),
            "context": max(each.position for each, _ in pairs),
        }
        print(json.dumps(step), file=record)
        return outputs

    Runner.start, Runner.finish = started, finished
    main(arguments)


def kind(step, before):
    if step["prefill"]:
        return "prefill"
    if step["drafts"]:
        return "drafter" if before["drafts"] else "drafter, after a step without"
    if step["ngram_drafts"]:
        return "n-grams"
    return "plain, overlapped" if step["overlapped"] else "plain, not overlapped"


def summary(name, steps, clients):
    """A row for each kind of step, among those that had all of the clients."""
    kinds, total = defaultdict(list), sum(step["seconds"] for step in steps)
    for before, step in pairwise(steps):
        kinds[kind(step, before) if step["sequences"] == clients else "fewer clients"].append(step)
    for title, same in sorted(kinds.items()):
        seconds, rows, tokens = (sum(s[key] for s in same) for key in ("seconds", "rows", "tokens"))
        means = [f"{each / len(same):.2f}" for each in (1000 * seconds, rows, tokens)]
        yield [f"{name}: {title}", f"{seconds / total:.1%}", *means, f"{tokens / seconds:.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--spec-bench", type=Path, required=True, metavar="FILE")
    parser.add_argument("--model", default=CPU_MODEL)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--depths", nargs="+", default=["auto", "0"])
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument("--keep", type=Path, metavar="FILE")
    args, kept = parser.parse_args(), []
    for clients in args.clients:
        with TemporaryDirectory() as folder:
            starts = {
                depth: servers.mtplxd(
                    *("--model", args.model, "--depth", depth),
                    program=(sys.executable, __file__, "record", f"{folder}/{depth}"),
                )
                for depth in args.depths
            }
            work = concurrency.waves(args, max(clients, 2))
            concurrency.race(starts, dict.fromkeys(starts, clients), work)
            rows = [
                [f"{clients} clients", "of the time", "ms", "rows", "tokens", "tokens a second"]
            ]
            for depth in args.depths:
                steps = list(map(json.loads, Path(folder, depth).read_text().splitlines()))
                steps = steps[next(n for n, each in enumerate(steps) if each["prefill"] > 3) :]
                rows += summary(depth, steps, clients)
                kept.append({"clients": clients, "depth": depth, "steps": steps})
        print(table(rows), end="\n\n", flush=True)
    if args.keep:
        args.keep.write_text(json.dumps(kept))


if __name__ == "__main__":
    serve(sys.argv[2], sys.argv[3:]) if sys.argv[1:2] == ["record"] else main()
