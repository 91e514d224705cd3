"""Many requests at once, through the socket, at temperature 0.7, on Spec-Bench's short prompts.

    clients   total speed at 1 and 8 clients, beside llama.cpp with 8 slots
    scaling   total speed of plain decoding by number of clients, against the first number
    depths    `auto` against every fixed depth, by number of clients
    beside    a short request's first token beside a long prefill, against alone

Contestants are interleaved, and each ratio is over the repeats.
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
from against import ratio

from mtplxd.checkpoints.hub import CPU_MODEL, locate
from mtplxd.tuning.prompts import background
from mtplxd.tuning.timing import interleaved, paired_ratio

REPLY = {"max_tokens": 200, "temperature": 0.7, "ignore_eos": True}


def waves(args, requests):
    """Seeds and prompts for each repeat. Repeats go on through 320 prompts."""
    encode, prompts = spec_bench.encoder(locate(args.model)), spec_bench.short(args.spec_bench)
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


def scaling(args):
    plain = "--model", args.model, "--head", "none", "--depth", "0"
    with servers.mtplxd(*plain) as server:
        fresh, reply = iter(waves(args, sum(args.clients))), REPLY | {"max_tokens": args.max_tokens}
        work = [iter(next(fresh)) for _ in range(args.repeats)]
        server.complete(spec_bench.encoder(locate(args.model))("Hello."), 4)
        speeds = interleaved(
            lambda n, wave: server.total_speed([*itertools.islice(wave, n)], n, **reply),
            args.clients,
            work,
        )
    first = speeds[args.clients[0]]
    return {n: [round(median(s), 1), round(paired_ratio(s, first), 2)] for n, s in speeds.items()}


def depths(args):
    """Each row starts new servers, and counts from their first step. "plain" loads no drafter."""
    flags = {name: ("--depth", name) for name in ("auto", *args.depths)}
    if "plain" in flags:
        flags["plain"] = "--head", "none", "--depth", "0"
    shared = "--model", args.model, "--context-drafts", args.context_drafts
    for count in args.clients:
        with ExitStack() as stack:
            running = {n: stack.enter_context(servers.mtplxd(*shared, *flags[n])) for n in flags}
            yield {"clients": count} | against_auto(args, running, count)


def against_auto(args, running, count):
    reply = REPLY | {"max_tokens": args.max_tokens}
    seconds, changes = [0.0], {}  # of auto's waves; its running time at each change of depth

    def speed(name, wave):
        started = time.time()
        found = running[name].total_speed(wave, count, **reply)
        if name == "auto":
            for each in running[name].client.stats().decisions:
                changes.setdefault(each.time, sum(seconds) + each.time - started)
            seconds.append(time.time() - started)
        return found

    speeds = interleaved(speed, running, waves(args, count))
    return {name: round(median(each), 1) for name, each in speeds.items()} | {
        "auto_against": {name: ratio(speeds["auto"], speeds[name]) for name in args.depths},
        "auto_seconds": round(sum(seconds)),
        "changes_after_10_seconds": sum(each > 10 for each in changes.values()),
    }


def beside(args):
    encode = spec_bench.encoder(locate(args.model))
    questions = iter(spec_bench.sample(args.spec_bench, 80)["qa"])
    long = encode(background(40_000))[:4000]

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
    parts = {each.__name__: each for each in (clients, scaling, depths, beside)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--spec-bench", type=Path, required=True, metavar="FILE")
    parser.add_argument("--model", default=CPU_MODEL)
    parser.add_argument("--llama-server", metavar="PROGRAM")
    parser.add_argument("--llama-flags", default="")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--depths", nargs="+", default=["plain", "1", "2", "3"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--max-tokens", type=int, default=200, help="for `depths` and `scaling`")
    parser.add_argument("--context-drafts", default="on", help="for `depths`")
    args = parser.parse_args()
    report = parts[args.part](args)
    for row in [report] if isinstance(report, dict) else report:
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
