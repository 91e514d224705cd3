"""Many requests at once, through the socket, at temperature 0.7, on Spec-Bench's conversations.

    clients   total speed at 1 and 8 clients, beside llama.cpp with 8 slots
    depths    `auto` against every fixed depth, by number of clients
    lone      one client, against another version of mtplxd
    beside    a short request's first token beside a long prefill, against alone

Contestants take turns, and each ratio is the median over the repeats.
"""

import argparse
import itertools
import json
import shlex
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import servers
import spec_bench
import to_gguf

from mtplxd.checkpoints.hub import CPU_MODEL, locate
from mtplxd.tuning.concurrency import total_speed
from mtplxd.tuning.measurement import paired_ratio
from mtplxd.tuning.prompts import background

REPLY = {"max_tokens": 200, "temperature": 0.7, "ignore_eos": True}


def race(args, contestants, clients, requests, first=0):
    """Each contestant's total speed in each repeat. Repeats go on through the 80 prompts."""
    encode = spec_bench.encoder(locate(args.model))
    prompts = spec_bench.sample(args.spec_bench, 80)["conversation"]
    numbered = itertools.islice(enumerate(itertools.cycle(prompts)), first, None)
    speeds, order = defaultdict(list), list(contestants)
    for _ in range(args.repeats):
        work = [(encode(text), seed) for seed, text in itertools.islice(numbered, requests)]
        order.append(order.pop(0))
        for name in order:

            def send(item, server=contestants[name]):
                return server.complete(item[0], seed=item[1], **REPLY).tokens

            speeds[name].append(total_speed(send, work, clients))
    return speeds


def started(stack, starts):
    running = {name: stack.enter_context(start) for name, start in starts.items()}
    for server in running.values():
        server.complete([1, 2, 3], **REPLY)
    return running


def clients(args):
    """The lone client and the eight have servers of their own, so that they can take turns."""
    flags = "-np", "8", "-c", "8192", "--cache-ram", "0", *shlex.split(args.llama_flags)
    with ExitStack() as stack:
        starts = {name: servers.mtplxd("--model", args.model) for name in ("one", "eight")}
        if args.llama_server:
            starts["llama"] = servers.llama_cpp(
                args.llama_server, to_gguf.converted(args.model), *flags
            )
        running, speeds, repeats = started(stack, starts), defaultdict(list), args.repeats
        args.repeats = 1
        for repeat, (name, server) in itertools.product(range(repeats), running.items()):
            count = 1 if name == "one" else 8
            speeds[name] += race(args, {name: server}, count, 16, first=16 * repeat)[name]
    return {name: round(median(each)) for name, each in speeds.items()} | {
        f"eight_against_{name}": round(paired_ratio(speeds["eight"], each), 2)
        for name, each in speeds.items()
        if name != "eight"
    }


def depths(args):
    report = {}
    for count in args.clients:
        with ExitStack() as stack:
            starts = {
                d: servers.mtplxd("--model", args.model, "--depth", d)
                for d in ["auto", *args.depths]
            }
            speeds = race(args, started(stack, starts), count, max(count, 4))
        best = max(args.depths, key=lambda depth: paired_ratio(speeds[depth], speeds["auto"]))
        report[count] = {name: round(median(speeds[name])) for name in starts} | {
            "auto_against_best": round(paired_ratio(speeds["auto"], speeds[best]), 3)
        }
    return report


def lone(args):
    with ExitStack() as stack:
        starts = {"this": servers.mtplxd(), "other": servers.mtplxd(python=args.other_python)}
        speeds = race(args, started(stack, starts), 1, 1)
    ratio = paired_ratio(speeds["this"], speeds["other"])
    return {name: round(median(each)) for name, each in speeds.items()} | {"ratio": round(ratio, 3)}


def beside(args):
    encode = spec_bench.encoder(locate(args.model))
    questions = iter(spec_bench.sample(args.spec_bench, 80)["qa"])
    long = encode(background(20_000))[:2000]

    def first_tokens(count):
        waits = []
        for index in range(count):
            time.sleep(0.5 + 0.137 * index)  # so that they arrive at any point of a chunk
            waits.append(server.complete(encode(next(questions)), 1).seconds)
        return waits

    with servers.mtplxd("--model", args.model) as server, ThreadPoolExecutor() as pool:
        first_tokens(1)
        alone = first_tokens(6)
        reading = pool.submit(server.complete, long, 1)
        together = first_tokens(12)
        assert not reading.done(), "the long prompt was read too soon; use a larger model"
        reading.result()
        alone += first_tokens(6)
    return {
        "alone_seconds": round(median(alone), 3),
        "beside_seconds": round(median(together), 3),
        "ratio": round(median(together) / median(alone), 2),
        "worst_ratio": round(max(together) / median(alone), 2),
        "long_prompt_seconds": round(reading.result().seconds, 1),
    }


def main():
    parts = {each.__name__: each for each in (clients, depths, lone, beside)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--spec-bench", type=Path, required=True, metavar="FILE")
    parser.add_argument("--model", default=CPU_MODEL)
    parser.add_argument("--llama-server", metavar="PROGRAM")
    parser.add_argument("--llama-flags", default="")
    parser.add_argument("--other-python", metavar="PROGRAM", help="one with another mtplxd")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--depths", nargs="+", default=["0", "1", "2", "3"])
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    print(json.dumps(parts[args.part](args), indent=2))


if __name__ == "__main__":
    main()
