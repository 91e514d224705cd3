"""The work of a round that a CPU can count: Python time, graph nodes, host syncs and bytes read.

    python benchmarks/host_time.py [--model M] [--head H] [--mlx-operations] [--json]
    python benchmarks/host_time.py --qwen-4b

Python time is a whole step of the engine's loop, less the time inside MLX's evaluation calls.
"Beyond the target" leaves out building the target's own graph, which plain decoding needs too.
`--mlx-operations` builds the graphs that Metal and CUDA get;
on a CPU it is slow, so use few tokens. As on a GPU, small functions are compiled, which takes g++
and some seconds the first time. The native kernel stands in for Metal's gated delta kernel.

`--qwen-4b` builds those graphs for the layers of a GPU's default model, with narrow matrices so
that they can run. Its drafts are nearly all rejected, which costs Python most. It then counts, at
the true widths, the bytes of the matrices that a round multiplies by, and its longest sorted row.
"GPU idle" is the Python time in which a GPU would have nothing queued, if a plain step took it
15 ms, and a draft a fifteenth of that.
"""

import argparse
import io
import json
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from unittest.mock import patch

import mlx.core as mx
import qwen_4b
from mlx.utils import tree_flatten

from mtplxd import cpu
from mtplxd.controller import DepthController
from mtplxd.engine.request import Request, SamplingParams
from mtplxd.engine.runner import runner
from mtplxd.host.logs import configure_logging
from mtplxd.host.terminal import table
from mtplxd.loader.engines import create_engine
from mtplxd.loader.loading import load_model
from mtplxd.models import backend
from mtplxd.models.halves import Halves
from mtplxd.models.layers.batch import LayerBatch
from mtplxd.models.operations import GpuOperations
from mtplxd.models.trial import Trial
from mtplxd.settings import Settings

PROMPT = "Write a Python function that merges two sorted lists, and explain it."
SAMPLINGS = {
    "greedy": SamplingParams(),
    "sampled": SamplingParams(0.7, top_p=0.95, top_k=20, seed=1),
    # The 4B's own defaults.
    "penalty": SamplingParams(1.0, top_p=0.95, top_k=20, presence_penalty=1.5, seed=1),
}
GPU_SECONDS = {"target": 0.015 / 32, "drafter": 0.015 / 15}  # for each layer
SORTS = ("sort", "argsort", "partition", "argpartition", "topk")  # On Metal, each sorts it all.
COLUMNS = {
    "sampling": ("sampling", ""),
    "depth": ("depth", ""),
    "python_ms": ("Python ms", ".3f"),
    "beyond_target_ms": ("beyond the target", ".3f"),
    "drafting_ms": ("of it drafting", ".3f"),
    "idle_ms": ("GPU idle", ".3f"),
    "graph_nodes": ("graph nodes", ".0f"),
    "host_syncs": ("host syncs", ".0f"),
    "round_mb": ("MB read", ".0f"),
    "draft_mb": ("by a draft", ".0f"),
    "longest_sort": ("longest sort", ""),
}


class Meter:
    """Adds up one round's figures. Counting nodes is slow, so it has runs of its own."""

    def __init__(self):
        self.counts_nodes = False
        self._round = Counter()
        self._rounds = []
        self._started = 0.0
        self._last_product = 0
        self._part = "target"
        self._built = self._queued = self._seen = 0.0  # a GPU's seconds, and the host's clock

    def layer(self, function):
        def call(*args, **kwargs):
            self._built += GPU_SECONDS[self._part]
            return function(*args, **kwargs)

        return call

    def _hand_over(self, syncs):
        """A GPU has worked since the last call, for as long as it had work."""
        passed = perf_counter() - self._seen
        self._round["idle"] += max(0, passed - self._queued)
        self._queued = 0 if syncs else max(0, self._queued - passed) + self._built
        self._built = 0

    def timed(self, name, function):
        def call(*args, **kwargs):
            started, waited = perf_counter(), self._round["waiting"]
            self._part = name if name in GPU_SECONDS else self._part
            result = function(*args, **kwargs)
            self._round[name] += perf_counter() - started - (self._round["waiting"] - waited)
            return result

        return call

    def evaluating(self, function, syncs):
        def call(*arrays):
            self._hand_over(syncs)
            self._round["syncs"] += syncs
            if self.counts_nodes and not syncs:  # every graph is started by async_eval
                graph = io.StringIO()
                mx.export_to_dot(graph, *flat(arrays))
                self._round["nodes"] += graph.getvalue().count("shape=rectangle")
            function(*arrays)
            self._seen = perf_counter()

        return self.timed("waiting", call)

    def product(self, x, weight, scales, biases=None, **packing):
        """Stands in for `mx.quantized_matmul`, and only counts what that would read."""
        self._last_product = weight.nbytes + scales.nbytes + biases.nbytes
        self._round["bytes"] += self._last_product
        return mx.zeros((*x.shape[:-1], len(weight)), x.dtype)

    def without_logits(self, function):
        """The pass for hidden states ends in a product for logits, which is never evaluated."""

        def call(*args):
            hidden = function(*args)
            self._round["bytes"] -= self._last_product
            return hidden

        return call

    def sorting(self, function):
        def call(array, *args, **kwargs):
            self._round["sorted"] = max(self._round["sorted"], array.shape[-1])
            return function(array, *args, **kwargs)

        return call

    def run(self, engine, request, counts_nodes=False):
        self.counts_nodes, self._rounds = counts_nodes, []
        engine.run(request, self._end_round)
        return [figures for depth, figures in self._rounds if depth == request.draft_block_size]

    def _end_round(self, tokens, round):
        if round:
            self._round["python"] = perf_counter() - self._started - self._round["waiting"]
            self._rounds.append((round.depth, self._round))
        self._round, self._started = Counter(), perf_counter()


def flat(trees):
    return [array for _, array in tree_flatten(trees)]


class GpuGraphs(GpuOperations):
    """A GPU's operations, with the native kernel in place of Metal's gated delta kernel."""

    def gated_delta(self, inputs, state):
        output, state = cpu.native().gated_delta(*(x.astype(mx.float32) for x in inputs), state)
        return output.astype(inputs[0].dtype), state


@contextmanager
def metered_engine(meter, model, mlx_operations):
    def load(settings):
        model = load_model(settings)
        for name in ("forward", "logits"):
            setattr(model.target, name, meter.timed("target", getattr(model.target, name)))
        return model

    settings = Settings(**model, context_drafts=False)
    with ExitStack() as stack:
        if mlx_operations and cpu.active():
            as_on_a_gpu = replace(backend.CPU_STOCK, operations=GpuGraphs())
            stack.enter_context(patch.object(backend, "CPU_NATIVE", as_on_a_gpu))
        engine = create_engine(
            settings,
            load=load,
            make_controller=lambda info, _: DepthController(info.depths.maximum),
        )
        stack.enter_context(engine)
        stack.enter_context(patch.object(mx, "eval", meter.evaluating(mx.eval, 1)))
        stack.enter_context(patch.object(mx, "async_eval", meter.evaluating(mx.async_eval, 0)))
        stack.enter_context(patch.object(runner, "draft", meter.timed("drafter", runner.draft)))
        for name in ("append", "each"):  # of an attention layer, and of a recurrent one
            stack.enter_context(
                patch.object(LayerBatch, name, meter.layer(getattr(LayerBatch, name)))
            )
        yield engine


def requests(engine, tokens):
    prompt = engine.tokenizer.encode(PROMPT)
    for name, sampling in SAMPLINGS.items():
        for depth in sorted({min(depth, engine.info.depths.maximum) for depth in (0, 1, 3)}):
            yield name, Request("host", prompt, tokens, sampling, depth, ignore_eos=True)


def measure(model, tokens, mlx_operations):
    meter = Meter()
    with metered_engine(meter, model, mlx_operations) as engine:
        for name, request in requests(engine, tokens):
            counted = meter.run(engine, replace(request, max_tokens=8), counts_nodes=True)
            timed = meter.run(engine, request)
            yield {
                "backend": engine.info.backend,
                "sampling": name,
                "depth": request.draft_block_size,
                "python_ms": 1000 * median(each["python"] for each in timed),
                "beyond_target_ms": 1000 * median(r["python"] - r["target"] for r in timed),
                "drafting_ms": 1000 * median(each["drafter"] for each in timed),
                # Plain steps overlap, so their sync does not wait for all that is queued.
                "idle_ms": 1000 * median(r["idle"] for r in timed) * bool(request.draft_block_size),
                "graph_nodes": median(each["nodes"] for each in counted),
                "host_syncs": median(each["syncs"] for each in timed),
            }


def count_reads(model):
    meter = Meter()
    mx.disable_compile()  # A compiled function would be counted only when it is traced.
    with ExitStack() as stack:
        stack.enter_context(patch.object(mx, "quantized_matmul", meter.product))
        # Weights of zeros would fail the trial, and run on the fallback path.
        stack.enter_context(patch.object(Trial, "packed_error", return_value=0))
        stack.enter_context(patch.object(Halves, "hidden", meter.without_logits(Halves.hidden)))
        for name in SORTS:
            stack.enter_context(patch.object(mx, name, meter.sorting(getattr(mx, name))))
        engine = stack.enter_context(metered_engine(meter, model, mlx_operations=True))
        for _, request in requests(engine, 0):
            depth = request.draft_block_size
            rounds = meter.run(engine, replace(request, max_tokens=2 * depth + 4))
            read = rounds[1]["bytes"] / 1e6  # The first also prefills the drafter.
            if not depth:
                plain = read
            yield {
                "round_mb": read,
                "draft_mb": (read - plain) / (depth or 1),
                "longest_sort": max(each["sorted"] for each in rounds),
            }


def measure_the_4b(tokens):
    with TemporaryDirectory() as folder:
        rows = list(measure(qwen_4b.write(Path(folder, "narrow"), wide=False), tokens, True))
        reads = list(count_reads(qwen_4b.write(Path(folder, "wide"), wide=True)))
    return [row | read for row, read in zip(rows, reads, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model")
    parser.add_argument("--head")
    parser.add_argument("--tokens", type=int, help="in a reply: 100, or 24 for the 4B")
    parser.add_argument("--mlx-operations", action="store_true")
    parser.add_argument("--qwen-4b", action="store_true")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    configure_logging(daemon=False)
    if args.qwen_4b:
        rows = measure_the_4b(args.tokens or 24)
    else:
        model = {"model": args.model, "head": args.head}
        rows = list(measure(model, args.tokens or 100, args.mlx_operations))
    if args.json:
        print(json.dumps(rows))
        return
    columns = {key: column for key, column in COLUMNS.items() if key in rows[0]}
    print(f"Medians for each round, on {rows[0]['backend']}")
    cells = [[f"{row[key]:{form}}" for key, (_, form) in columns.items()] for row in rows]
    print(table([[title for title, _ in columns.values()], *cells]))


if __name__ == "__main__":
    main()
