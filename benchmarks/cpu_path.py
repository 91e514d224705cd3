"""A model on this CPU: rows, memory floor, context, a busy core, perplexity, keys of 8 bits."""

import argparse
import json
import math
import re
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np
import psutil
import to_gguf

from mtplxd.cpu.library import threads
from mtplxd.host.logs import configure_logging
from mtplxd.loader.loading import load_model
from mtplxd.models.protocols import Cache, ForwardBatch, LoadedModel, Span
from mtplxd.settings import Settings
from mtplxd.tuning.harness import Variant, fixed, open_bench
from mtplxd.tuning.prompts import CODE, PROSE, background
from mtplxd.tuning.timing import interleaved, seconds_of

VARIANTS = [fixed(0), Variant("default")]


def forward(model: LoadedModel, tokens: mx.array, cache: Cache, may_roll_back=False) -> mx.array:
    span = Span(cache, len(tokens), may_roll_back)
    return model.target.forward(ForwardBatch.appending([span], tokens))


def verify(model: LoadedModel, cache: Cache, count: int) -> None:
    mx.eval(model.target.logits(forward(model, mx.arange(count), cache, True)))
    cache.rollback(count)


def time_steps(steps: dict[str, Callable[[], object]], repeats: int) -> dict[str, np.ndarray]:
    seconds = interleaved(lambda name, _: seconds_of(steps[name]), steps, range(repeats))
    return {name: np.array(times) for name, times in seconds.items()}


def perplexity_of(model: LoadedModel, text: str, count: int) -> float:
    tokens, losses = mx.array(model.tokenizer.encode(text)[: count * 512]), []
    for passage in tokens.reshape(count, 512):
        hidden = forward(model, passage[:-1], model.target.new_cache())
        logits = model.target.logits(hidden[256:])
        chosen = mx.take_along_axis(logits, passage[257:, None], axis=1)[:, 0]
        losses.append((model.backend.operations.softmax(logits)[1][:, 0] - chosen).mean().item())
    return round(math.exp(statistics.fmean(losses)), 3)


def rows(args: argparse.Namespace) -> dict[str, object]:
    """A verifying pass by its rows, and one row against reading as many bytes and no more."""
    model = load_model(Settings(model=args.model, head="none", quantize=args.quantize[-1]))
    target, cache = model.target, model.target.new_cache()
    mx.eval(forward(model, mx.arange(128), cache))
    size = model.info.weight_bytes + target.cache_bytes(128)
    shares = [np.ones(size // 8 // threads(), np.int64) for _ in range(threads())]

    with ThreadPoolExecutor(threads()) as pool:
        steps = {str(n): partial(verify, model, cache, n) for n in (1, 2, 3, 4, 6, 8, 12, 24)}
        steps["floor"] = lambda: list(pool.map(np.bitwise_or.reduce, shares))
        seconds = time_steps(steps, 10 * args.repeats)
    one = seconds["1"]
    return {
        "one_row_ms": round(1e3 * np.median(one), 2),
        "gigabytes_per_second": round(size / np.median(seconds["floor"]) / 1e9, 1),
        "to_one_row": {name: round(np.median(times / one), 2) for name, times in seconds.items()},
    }


def context(args: argparse.Namespace) -> dict[str, object]:
    """Speed and the process's memory, by the length of the prompt."""
    report = {}
    with open_bench(Settings(model=args.model, temperature=0), args.repeats) as bench:
        for length in (500, 2000, 5000):
            found = bench.measure(VARIANTS, [CODE[0], PROSE[1]], padded_to=length)
            report[str(length)] = {each.name: round(each.speed) for each in found} | {
                "prefill": round(statistics.median(found[-1].prefill_speeds)),
                "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000,
            }
    return report


def busy(args: argparse.Namespace) -> dict[str, object]:
    """Speed while another process computes without pause, as a share of the usual speed."""
    ratios: dict[str, list[float]] = {each.name: [] for each in VARIANTS}
    with open_bench(Settings(model=args.model, temperature=0), repeats=1) as bench:
        neighbour = psutil.Process(subprocess.Popen([sys.executable, "-c", "while True: pass"]).pid)
        try:
            for _ in range(args.repeats):
                found = []
                for switch in (neighbour.suspend, neighbour.resume):
                    switch()
                    found.append(bench.measure(VARIANTS, CODE[:2]))
                for usual, hindered in zip(*found, strict=True):
                    ratios[usual.name].append(hindered.speed / usual.speed)
        finally:
            neighbour.kill()
    return {name: round(statistics.median(each), 2) for name, each in ratios.items()}


def perplexity(args: argparse.Namespace) -> dict[str, object]:
    """Of the later halves of 512-token passages of Python's reference manual, as llama.cpp scores.

    With --llama-cpp, the same for its Q4_0, as llama-quantize makes it.
    """
    report, count = {}, 8 * args.repeats
    text = background(count * 4096)
    for quantize in args.quantize:
        model = load_model(Settings(model=args.model, head="none", quantize=quantize))
        report[quantize] = perplexity_of(model, text, count)
    if args.llama_cpp:
        with tempfile.TemporaryDirectory() as folder:
            small, passages = Path(folder) / "q4_0.gguf", Path(folder) / "text"
            passages.write_text(text)
            whole = to_gguf.converted(model.info.id, "F16")
            run = partial(subprocess.run, check=True, capture_output=True, text=True)
            run([args.llama_cpp / "llama-quantize", whole, small, "Q4_0"])
            options = ["-f", passages, "-c", "512", "--chunks", str(count), "--no-escape"]
            done = run([args.llama_cpp / "llama-perplexity", "-m", small, *options])
            report["llama.cpp Q4_0"] = float(
                re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)[-1]
            )
    return report


def kv_bits(args: argparse.Namespace) -> dict[str, object]:
    """kv_bits=8 against auto: perplexity, then a cache's size and a pass's time at 5,000 tokens.

    The long cache repeats the rows of 250 tokens, as time does not depend on what they hold.
    """
    count, sizes = 2 * args.repeats, (1, 4, 48)
    report, steps = {"perplexity": {}, "cache_megabytes": {}}, {}
    for bits in ("auto", "8"):
        model = load_model(Settings(model=args.model, head="none", kv_bits=bits))
        report["perplexity"][bits] = perplexity_of(model, background(count * 4096), count)
        short, cache = model.target.new_cache(), model.target.new_cache()
        mx.eval(forward(model, mx.arange(250), short))
        while cache.offset < 5000:
            cache.restore_rows(short.export_rows(0, 250))
        report["cache_megabytes"][bits] = round(cache.nbytes / 1e6, 1)
        steps |= {f"{n} {bits}": partial(verify, model, cache, n) for n in sizes}
    seconds = time_steps(dict(sorted(steps.items())), 5 * args.repeats)
    return report | {
        "auto_ms_by_rows": {n: round(1e3 * np.median(seconds[f"{n} auto"]), 1) for n in sizes},
        "time_to_auto": {
            n: round(np.median(seconds[f"{n} 8"] / seconds[f"{n} auto"]), 2) for n in sizes
        },
    }


if __name__ == "__main__":
    parts = {each.__name__: each for each in (rows, context, busy, perplexity, kv_bits)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--model")
    parser.add_argument("--quantize", nargs="+", default=["none", "4", "8"])
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="of its programs")
    args = parser.parse_args()
    configure_logging(daemon=False)
    print(json.dumps(parts[args.part](args), indent=2))
