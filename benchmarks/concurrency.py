"""Many requests at once, through the socket, at temperature 0.7, on Spec-Bench's conversations.

    clients   total speed at 1 and 8 clients, beside llama.cpp with 8 slots
    depths    `auto` against every fixed depth, by number of clients
    beside    a short request's first token beside a long prefill, against alone

Contestants are interleaved, and each ratio is the median over the repeats.
"""

import argparse
import itertools
import json
import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import servers
import spec_bench
import to_gguf

from mtplxd.checkpoints.hub import CPU_MODEL, locate
from mtplxd.tuning.prompts import background
from mtplxd.tuning.timing import interleaved, paired_ratio

REPLY = {"max_tokens": 200, "temperature": 0.7, "ignore_eos": True}


def waves(args, requests):
    """Seeds and prompts for each repeat. Repeats go on through the 80 prompts."""
    encode = spec_bench.encoder(locate(args.model))
    prompts = spec_bench.sample(args.spec_bench, 80)["conversation"]
    numbered = enumerate(itertools.cycle(map(encode, prompts)))
    return [list(itertools.islice(numbered, requests)) for _ in range(args.repeats)]


def race(starts, clients_by_name, work):
    """Each server's total speed in each wave, with its own number of clients."""
    with ExitStack() as stack:
        running = {name: stack.enter_context(start) for name, start in starts.items()}
        for server in running.values():
            server.complete([1, 2, 3], **REPLY)

        def speed(name, wave):
            return running[name].total_speed(wave, clients_by_name[name], **REPLY)

        return interleaved(speed, running, work)


def clients(args):
    """The lone client and the eight have servers of their own, so that they can be interleaved."""
    starts = {name: servers.mtplxd("--model", args.model) for name in ("one", "eight")}
    if args.llama_server:
        flags = "-np", "8", "-c", "8192", "--cache-ram", "0", *shlex.split(args.llama_flags)
        starts["llama"] = servers.llama_cpp(
            args.llama_server, to_gguf.converted(args.model), *flags
        )
    speeds = race(starts, {"one": 1, "eight": 8, "llama": 8}, waves(args, 16))
    return {name: round(median(each)) for name, each in speeds.items()} | {
        f"eight_against_{name}": round(paired_ratio(speeds["eight"], each), 2)
        for name, each in speeds.items()
        if name != "eight"
    }


def depths(args):
    report, names = {}, ["auto", *args.depths]
    for count in args.clients:
        starts = {name: servers.mtplxd("--model", args.model, "--depth", name) for name in names}
        speeds = race(starts, dict.fromkeys(names, count), waves(args, max(count, 4)))
        best = max(args.depths, key=lambda depth: paired_ratio(speeds[depth], speeds["auto"]))
        report[count] = {name: round(median(speeds[name])) for name in names} | {
            "auto_against_best": round(paired_ratio(speeds["auto"], speeds[best]), 3)
        }
    return report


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
        prefill = pool.submit(server.complete, long, 1)
        together = first_tokens(12)
        assert not prefill.done(), "the long prompt was prefilled too soon; use a larger model"
        prefill.result()
        alone += first_tokens(6)
    return {
        "alone_seconds": round(median(alone), 3),
        "beside_seconds": round(median(together), 3),
        "ratio": round(median(together) / median(alone), 2),
        "worst_ratio": round(max(together) / median(alone), 2),
        "long_prompt_seconds": round(prefill.result().seconds, 1),
    }


def main():
    parts = {each.__name__: each for each in (clients, depths, beside)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--spec-bench", type=Path, required=True, metavar="FILE")
    parser.add_argument("--model", default=CPU_MODEL)
    parser.add_argument("--llama-server", metavar="PROGRAM")
    parser.add_argument("--llama-flags", default="")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--depths", nargs="+", default=["0", "1", "2", "3"])
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    print(json.dumps(parts[args.part](args), indent=2))


if __name__ == "__main__":
    main()
