"""One request at a time on Spec-Bench: mtplxd beside its own plain decoding and llama.cpp.

speed     decoding and prefill by task; servers are interleaved, and none sees a prompt twice
depths    `auto` against every fixed depth, with n-gram drafts off
edit      the same edit in a new conversation, against the first time
memory    the peak resident memory after a prompt of 4,000 tokens, with the drafter in use
prefill   prompts of exact lengths, from Python's reference manual
start     a second start, until the server is ready
reload    what an idle unload adds to the next request
mlx-lm    stock mlx-lm's speed
"""

import argparse
import inspect
import json
import shlex
import textwrap
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, geometric_mean, median

import servers
import spec_bench
import to_gguf

from mtplxd.checkpoints.hub import CPU_MODEL, locate
from mtplxd.host.logs import configure_logging
from mtplxd.settings import Settings
from mtplxd.tuning.harness import POLICY, fixed, open_bench
from mtplxd.tuning.prompts import background
from mtplxd.tuning.timing import interleaved

WARM_UP = "Tell me about the planets."


def speed(args):
    encode, replies = spec_bench.encoder(locate(args.model), args.thinking), defaultdict(list)
    prompts = spec_bench.sample(args.spec_bench, args.prompts, args.skip)
    with ExitStack() as stack:
        starts = {"mtplxd": servers.mtplxd("--model", args.model)}
        if not args.rivals_only:
            starts["plain"] = servers.mtplxd(
                "--model", args.model, "--head", "none", "--depth", "0"
            )
        starts |= {f"llama.cpp {flags}": llama(args, flags) for flags in args.llama_flags}
        running = {name: stack.enter_context(start) for name, start in starts.items()}
        for server in running.values():
            server.complete(encode(WARM_UP), 48, temperature=args.temperature)

        def complete(name, wave):
            task, prompt = wave
            reply = running[name].complete(prompt, args.max_tokens, temperature=args.temperature)
            replies[name, task].append(reply)

        waves = [(t, encode(prompts[t][i])) for i in range(args.prompts) for t in args.tasks]
        interleaved(complete, running, waves)

    def decoding(name, task):
        found = replies[name, task]
        return sum(each.tokens - 1 for each in found) / sum(each.decode_seconds for each in found)

    report = {}
    for name in running:
        by_task = {task: decoding(name, task) for task in args.tasks}
        found = [reply for task in args.tasks for reply in replies[name, task]]
        long = [reply.prefill_speed for reply in found if reply.usage["prompt_tokens"] > 400]
        report[name] = {task: round(each, 1) for task, each in by_task.items()} | {
            "geometric_mean": round(geometric_mean(by_task.values()), 1),
            "mtplxd_against_it": round(
                geometric_mean(decoding("mtplxd", t) / by_task[t] for t in by_task), 2
            ),
            "prefill_of_long_prompts": round(median(long), 1) if long else None,
            "reply_tokens": sum(reply.tokens for reply in found),
            "share_that_loop": round(fmean(spec_bench.loops(reply.text) for reply in found), 2),
        }
    return report


def depths(args):
    sample = spec_bench.sample(args.spec_bench, args.prompts, args.skip)
    prompts = [text for task in args.tasks for text in sample[task]]
    settings = Settings(model=args.model, temperature=args.temperature)
    with open_bench(settings, 1, args.max_tokens) as bench:
        *others, auto = found = bench.measure([*map(fixed, args.depths), POLICY], prompts)
    return {each.name: round(each.speed, 1) for each in found} | {
        "auto_against_best": round(auto.speed / max(each.speed for each in others), 3),
        "auto_mean_depth": round(auto.mean_depth, 2),
    }


def edit(args):
    """Functions of Python's own `textwrap`, each to be given back with a change."""
    encode, ratios = spec_bench.encoder(locate(args.model)), defaultdict(list)
    functions = textwrap.indent, textwrap.shorten, textwrap.fill, textwrap.wrap
    with servers.mtplxd("--model", args.model) as server:

        def speed_of(text, seed):
            options = {"temperature": args.temperature, "seed": seed}
            return server.complete(encode(text), args.max_tokens, **options).decode_speed

        server.complete(encode(WARM_UP), 48, temperature=args.temperature)
        for function in functions[: args.prompts]:
            asked = (
                f"Add type hints and rename `text` to `passage`:\n\n{inspect.getsource(function)}"
            )
            first = speed_of(asked, 0)
            ratios["reworded"].append(speed_of(f"Here is a task. {asked}", 1) / first)
            ratios["same_words"].append(speed_of(asked, 2) / first)
    return {name: round(geometric_mean(each), 2) for name, each in ratios.items()}


def memory(args):
    prompt = spec_bench.encoder(locate(args.model))(background(40_000))
    with servers.mtplxd("--model", args.model, "--depth", "3") as server:
        reply = server.complete(prompt[:3950] + prompt[-50:], 16, ignore_eos=True)
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    peak = int(status.split("VmHWM:")[1].split()[0]) * 1024
    return {"peak_gigabytes": round(peak / 1e9, 2), "prefill": round(reply.prefill_speed, 1)}


def prefill(args):
    encode, speeds = spec_bench.encoder(locate(args.model)), defaultdict(list)
    text = encode(background(400_000))
    with ExitStack() as stack:
        starts = {"mtplxd": servers.mtplxd("--model", args.model)}
        starts |= {f"llama.cpp {flags}": llama(args, flags) for flags in args.llama_flags}
        running = {name: stack.enter_context(start) for name, start in starts.items()}
        for server in running.values():
            server.complete(text[-48:], 1)

        def complete(name, wave):
            first, length = wave
            reply = running[name].complete(text[first : first + length], 1)
            speeds[f"{name}, {length} tokens"].append(round(length / reply.seconds, 1))

        # Each starts elsewhere, so that no cache serves it.
        interleaved(complete, running, [(5000 * i, n) for i, n in enumerate(args.lengths, 1)])
    return speeds


def reload(args):
    seconds = defaultdict(list)
    with servers.mtplxd("--model", args.model) as server:
        for token in range(args.prompts):
            server.client.update_settings(idle_unload_seconds=0.1)
            while server.client.health().status != "unloaded":
                time.sleep(0.05)
            server.client.update_settings(idle_unload_seconds="off")
            seconds["idle_megabytes"].append(server.process.memory_info().rss / 1e6)
            after, usual = (server.complete([100 + 2 * token + i], 1).seconds for i in range(2))
            seconds["added_seconds"].append(after - usual)
    return {name: round(median(each), 2) for name, each in seconds.items()}


def start(args):
    seconds = defaultdict(list)
    for _ in range(1 + args.prompts):
        starts = {"mtplxd": servers.mtplxd("--model", args.model)}
        starts |= {f"llama.cpp {flags}": llama(args, flags) for flags in args.llama_flags}
        for name, starting in starts.items():
            with starting as server:
                seconds[name].append(round(server.ready_seconds, 2))
    return {name: {"first": each[0], "later": median(each[1:])} for name, each in seconds.items()}


def mlx_lm(args):
    """As its README has it: the checkpoint as it is stored, on MLX's stock CPU kernels, greedy."""
    import mlx_lm

    folder = locate(args.model)
    prompt = spec_bench.encoder(folder)(spec_bench.sample(args.spec_bench, 1)["qa"][0])
    *_, last = mlx_lm.stream_generate(*mlx_lm.load(str(folder)), prompt, max_tokens=16)
    return {"decoding": round(last.generation_tps, 1), "prefill": round(last.prompt_tps, 1)}


def llama(args, flags):
    """`DRAFT` in the flags stands for the file of the default model."""
    words = [
        str(to_gguf.converted(CPU_MODEL)) if each == "DRAFT" else each
        for each in shlex.split(flags)
    ]
    usual = "-np", "1", "-c", "4096", "--cache-ram", "0"
    return servers.llama_cpp(args.llama_server, to_gguf.converted(args.model), *usual, *words)


def main():
    parts = {
        each.__name__.replace("_", "-"): each
        for each in (speed, depths, edit, memory, prefill, start, reload, mlx_lm)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--spec-bench", type=Path, metavar="FILE")
    parser.add_argument("--model", default=CPU_MODEL)
    parser.add_argument("--llama-server", metavar="PROGRAM")
    parser.add_argument("--llama-flags", action="append", default=[], help="once for each set-up")
    parser.add_argument("--rivals-only", action="store_true", help="leave out plain decoding")
    tasks = *spec_bench.TASKS, spec_bench.OTHER_SCRIPT
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=spec_bench.TASKS)
    parser.add_argument("--thinking", action="store_true", help="for a model that can think")
    parser.add_argument("--prompts", type=int, default=4, help="for each task")
    parser.add_argument("--skip", type=int, default=0, help="prompts, to tune on others")
    parser.add_argument("--lengths", type=int, nargs="+", default=[500, 500, 500, 4000])
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--depths", type=int, nargs="+", default=[1, 2, 3, 4])
    parser.add_argument("--temperature", type=float, default=0.7)
    args = parser.parse_args()
    configure_logging(daemon=False)
    print(json.dumps(parts[args.part](args), indent=2))


if __name__ == "__main__":
    main()
