"""This checkout's mtplxd against another's: speed through the socket, and the start of `--help`.

    python benchmarks/against.py OTHER/.venv/bin/mtplxd --spec-bench FILE [--waves 12]

In each wave both daemons get the same fresh prompts and seeds, at temperature 0.7, and who goes
first alternates. The prompts are from Spec-Bench's four tasks with short ones. Each ratio is this
checkout's speed over the other's, so above 1 is better, as a geometric mean with its 95% interval.
The interval covers the noise between waves, but not that between one daemon's start and the next.
"""

import argparse
import json
import subprocess
import sys
from contextlib import ExitStack
from itertools import cycle, islice
from math import exp, log, sqrt
from pathlib import Path
from statistics import fmean, median, stdev

import servers
import spec_bench

from mtplxd.checkpoints.hub import CPU_MODEL, locate
from mtplxd.tuning.timing import interleaved, seconds_of, student_t


def ratio(tops, bottoms):
    logs = [log(top / bottom) for top, bottom in zip(tops, bottoms, strict=True)]
    mean, error = fmean(logs), student_t(len(logs) - 1) * stdev(logs) / sqrt(len(logs))
    interval = [round(exp(mean + sign * error), 3) for sign in (-1, 1)]
    return {"ratio": round(exp(mean), 3), "interval": interval}


def daemon_speed(args, programs, clients):
    encode, mixed = spec_bench.encoder(locate(args.model)), spec_bench.short(args.spec_bench)
    numbered = enumerate(cycle(map(encode, mixed)))
    waves = [list(islice(numbered, max(clients, 2))) for _ in range(1 + args.waves)]
    fields = {"max_tokens": args.max_tokens, "temperature": 0.7, "ignore_eos": True}
    with ExitStack() as stack:
        starts = [servers.mtplxd("--model", args.model, program=[each]) for each in programs]
        daemons = [stack.enter_context(start) for start in starts]
        speeds = interleaved(
            lambda daemon, work: daemon.total_speed(work, clients, **fields), daemons, waves
        )
    this, other = (each[1:] for each in speeds.values())  # The first wave warms up.
    medians = {"this": round(median(this), 1), "other": round(median(other), 1)}
    return ratio(this, other) | {"tokens_per_second": medians}


def help_speed(args, programs, words):
    def start(index, _):
        command = [programs[index], *words, "--help"]
        return seconds_of(lambda: subprocess.run(command, check=True, capture_output=True))

    seconds = interleaved(start, range(2), range(1 + args.starts))
    this, other = (each[1:] for each in seconds.values())  # The first start may compile.
    medians = {"this": round(1e3 * median(this), 1), "other": round(1e3 * median(other), 1)}
    return ratio(other, this) | {"milliseconds": medians}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("other", metavar="PROGRAM", help="the other checkout's `mtplxd`")
    parser.add_argument("--spec-bench", type=Path, required=True, metavar="FILE")
    parser.add_argument("--model", default=CPU_MODEL)
    parser.add_argument("--clients", type=int, nargs="*", default=[1, 8])
    parser.add_argument("--waves", type=int, default=12)
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--starts", type=int, default=40, help="of `--help`")
    parser.add_argument("--commands", nargs="*", default=[], help="whose `--help` to time as well")
    args = parser.parse_args()
    if min(args.waves, args.starts) < 4:
        parser.error("An interval needs 4 or more waves and starts.")
    programs = [str(Path(sys.executable).with_name("mtplxd")), args.other]
    report = {}
    for words in [[], *([command] for command in args.commands)]:
        report[" ".join([*words, "--help"])] = help_speed(args, programs, words)
    for clients in args.clients:
        report[f"clients: {clients}"] = daemon_speed(args, programs, clients)
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
