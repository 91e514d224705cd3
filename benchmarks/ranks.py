"""One model on two ranks with a core each: memory, the gain from drafting, and traffic.

It needs Linux, two cores and no other traffic on the loopback interface.
"""

import argparse
import json
import os
import socket
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import geometric_mean
from unittest.mock import patch

import numpy as np
import psutil
import servers
import spec_bench

from mtplxd.checkpoints.hub import locate

# `mtplxd` on one core, with its collective calls counted in a file.
RANK = f"""#!{sys.executable}
import os, sys
rank = int(os.environ["MLX_RANK"])
os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
import mlx.core as mx, numpy as np
from mtplxd.cli import main
calls = np.memmap(os.environ["CALLS_FILE"], np.int64, "r+")
def counted(call):
    def count(*args, **kwargs):
        calls[rank] += 1
        return call(*args, **kwargs)
    return count
for name in ("all_sum", "all_gather", "send", "recv_like"):
    setattr(mx.distributed, name, counted(getattr(mx.distributed, name)))
sys.exit(main(sys.argv[1:]))
"""


@contextmanager
def two_ranks(*flags):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        taken = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
        hosts = [[f"127.0.0.1:{each.getsockname()[1]}"] for each in taken]
        for each in taken:
            each.close()
        (hostfile := Path(folder) / "hosts.json").write_text(json.dumps(hosts))
        calls = np.memmap(Path(folder) / "calls", np.int64, "w+", shape=2)
        shared = {"MLX_HOSTFILE": str(hostfile), "CALLS_FILE": str(calls.filename)}
        (program := Path(folder) / "rank").write_text(RANK)
        program.chmod(0o700)
        stack.enter_context(patch.dict(os.environ, shared, MLX_RANK="0"))
        follower = psutil.Popen([program, "serve", *flags], env=os.environ | {"MLX_RANK": "1"})
        stack.callback(follower.terminate)
        yield stack.enter_context(servers.mtplxd(*flags, program=[str(program)])), calls


def peak_megabytes():
    """Of each process that this one has started, the oldest first."""
    children = sorted(psutil.Process().children(), key=lambda child: child.pid)
    statuses = [Path(f"/proc/{child.pid}/status").read_text() for child in children]
    return [round(int(each.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6) for each in statuses]


def traffic(server, calls, prompt, depth):
    """Of a reply whose prompt is cached, so that nearly all of it is rounds."""

    def counts():
        sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        return np.array([calls[0], sent, server.client.stats().totals.rounds])

    before = counts()
    server.complete(prompt, 48, temperature=0, ignore_eos=True, draft_block_size=depth)
    made, sent, steps = counts() - before + [0, 0, 1]  # The first token's pass is no round.
    return {"calls": round(made / steps, 1), "kilobytes_both_ways": round(sent / steps / 1e3)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spec-bench", type=Path, metavar="FILE", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--tasks", nargs="+", choices=spec_bench.TASKS, default=spec_bench.TASKS)
    parser.add_argument("--skip", type=int, default=0, help="prompts, to tune on others")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=0.7)
    args = parser.parse_args()
    encode = spec_bench.encoder(locate(args.model))
    sample = spec_bench.sample(args.spec_bench, 1, args.skip)
    prompts = {task: encode(sample[task][0]) for task in args.tasks}
    warm_up = encode("Tell me about the planets.")

    def speed(server, prompt, **fields):
        reply = server.complete(prompt, args.max_tokens, temperature=args.temperature, **fields)
        return round(reply.decode_speed, 1)

    with servers.mtplxd("--model", args.model) as server:
        speed(server, warm_up)
        speeds = {task: {"one_process": speed(server, prompt)} for task, prompt in prompts.items()}
        for prompt in prompts.values():  # as the ranks will, so that the peaks compare
            speed(server, prompt, draft_block_size=0)
        peaks = {"one_process": peak_megabytes()[0]}
    with two_ranks("--model", args.model) as (server, calls):
        speed(server, warm_up)
        for task, prompt in prompts.items():  # Drafting first, or n-grams would match.
            speeds[task]["drafting"] = speed(server, prompt)
            speeds[task]["plain"] = speed(server, prompt, draft_block_size=0)
        peaks |= dict(zip(("rank_1", "rank_0"), peak_megabytes(), strict=True))
        server.client.update_settings(context_drafts=False)
        rounds = {f"depth_{depth}": traffic(server, calls, warm_up, depth) for depth in (0, 3)}
    means = {
        name: round(geometric_mean(each[name] for each in speeds.values()), 1)
        for name in ("one_process", "drafting", "plain")
    }
    report = {
        "tokens_per_second": speeds | {"geometric_mean": means},
        "gain_from_drafting": round(means["drafting"] / means["plain"], 2),
        "peak_megabytes": peaks,
        "rank_1_against_one_process": round(peaks["rank_1"] / peaks["one_process"], 2),
        "each_round": rounds,
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
