"""The default model beside llama.cpp and stock mlx-lm, on the same prompts and cores.

All take turns on each prompt, and each ratio is the median over the repeats. The prompts are
those of `mtplxd tune`, which no head was trained on.
"""

import argparse
import json
import shlex
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import llama_cpp
import mlx_lm

from mtplxd.cpu.library import threads
from mtplxd.engine.messages import Request
from mtplxd.host.logs import configure_logging
from mtplxd.models.hub import locate
from mtplxd.settings import Settings
from mtplxd.tuning.harness import Bench, Variant, fixed, open_bench
from mtplxd.tuning.measurement import paired_ratio
from mtplxd.tuning.prompts import KINDS, PROSE, Prompt

REPLY_TOKENS, PREFILL_TOKENS = 200, 512
# Stock MLX is too slow for whole replies.
STOCK_REPLY_TOKENS, STOCK_PREFILL_TOKENS = 8, 32

# Runs a request. Returns tokens and seconds, first of prefill and then of decoding.
Runner = Callable[[Request], tuple[int, float, int, float]]


def ours(bench: Bench, variant: Variant, request: Request) -> tuple[int, float, int, float]:
    completion = bench.run(variant, request)
    timings, decoded = completion.outcome.timings, len(completion.tokens) - 1
    prefill = len(request.prompt) / timings.prefill_tokens_per_second
    return len(request.prompt), prefill, decoded, decoded / (timings.decode_tokens_per_second or 1)


def llama(server: llama_cpp.Server, request: Request) -> tuple[int, float, int, float]:
    reply = server.complete(request.prompt, request.max_tokens, request.sampling.temperature)
    found = reply["timings"]
    # Its count includes the first token, which its time does not.
    return (
        found["prompt_n"],
        found["prompt_ms"] / 1e3,
        found["predicted_n"] - 1,
        found["predicted_ms"] / 1e3,
    )


def stock(loaded: tuple, request: Request) -> tuple[int, float, int, float]:
    prompt, most = (
        request.prompt[-STOCK_PREFILL_TOKENS:],
        min(request.max_tokens, STOCK_REPLY_TOKENS),
    )
    *_, last = mlx_lm.stream_generate(*loaded, list(prompt), max_tokens=most)
    return (
        len(prompt),
        len(prompt) / last.prompt_tps,
        last.generation_tokens - 1,
        last.generation_tokens / last.generation_tps,
    )


def race(
    runners: dict[str, Runner], requests: list[Request], repeats: int, prefill: bool
) -> dict[str, dict[str, float]]:
    """Each runner's speed, and its ratios to llama.cpp and to plain decoding."""
    speeds, order = defaultdict(list), list(runners)
    for _ in range(repeats):
        totals = {name: [0.0, 0.0] for name in runners}
        for request in requests:
            order.append(order.pop(0))
            for name in order:
                if name == "mlx-lm" and request is not requests[0]:
                    continue
                found = runners[name](request)
                tokens, seconds = found[:2] if prefill else found[2:]
                totals[name][0] += tokens
                totals[name][1] += seconds
        for name, (tokens, seconds) in totals.items():
            speeds[name].append(tokens / seconds)

    def ratio(name: str, base: str) -> float:
        return round(paired_ratio(speeds[name], speeds[base]), 2)

    return {
        name: {"tokens_per_second": round(statistics.median(speeds[name]), 1)}
        | {f"to {base}": ratio(name, base) for base in runners if base.startswith(("llama", "AR"))}
        for name in runners
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--llama-server",
        action="append",
        required=True,
        metavar="PROGRAM",
        help="give it more than once to compare builds",
    )
    parser.add_argument("--llama-flags", default="--flash-attn on --device none --no-mmap")
    parser.add_argument("--depths", type=int, nargs="*", default=[], help="fixed depths to add")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-mlx-lm", action="store_true")
    args = parser.parse_args()
    configure_logging(daemon=False)

    with ExitStack() as stack:
        bench = stack.enter_context(open_bench(Settings(temperature=args.temperature)))
        folder = locate(bench.info.id)
        variants = [Variant("default"), *map(fixed, [0, *args.depths])]
        runners: dict[str, Runner] = {each.name: partial(ours, bench, each) for each in variants}
        for number, program in enumerate(args.llama_server, 1):
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            server = llama_cpp.serving(
                program, folder, scratch, threads(), shlex.split(args.llama_flags)
            )
            runners[f"llama.cpp {number}"] = partial(llama, stack.enter_context(server))
        if not args.no_mlx_lm:
            runners["mlx-lm"] = partial(stock, mlx_lm.load(str(folder)))
        warm_up = bench.request(Prompt("Tell me about the planets."), REPLY_TOKENS)
        for runner in runners.values():
            runner(warm_up)

        report = {}
        for kind, prompts in KINDS.items():
            requests = [
                bench.request(each, REPLY_TOKENS, seed) for seed, each in enumerate(prompts)
            ]
            report[kind] = race(runners, requests, args.repeats, prefill=False)
        padded = [bench.request(Prompt(each.content, PREFILL_TOKENS), 1) for each in PROSE[:3]]
        readers = {name: run for name, run in runners.items() if not name.startswith("D")}
        report["prefill"] = race(readers, padded, args.repeats, prefill=True)
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
