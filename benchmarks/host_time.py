"""Python time and graph nodes for each round: the part of a GPU's round that a CPU can count.

    python benchmarks/host_time.py [--model M] [--head H] [--mlx-operations] [--json]

Python time is a whole turn of the engine's loop, less the time inside MLX's evaluation calls.
"Beyond the trunk" leaves out building the trunk's own graph, which plain decoding needs too.
`--mlx-operations` builds the graphs that Metal and CUDA get;
on a CPU it is slow, so use few tokens. As on a GPU, small functions are compiled, which takes g++
and some seconds the first time. The native kernel stands in for Metal's gated delta kernel.
"""

import argparse
import io
import json
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from statistics import median
from time import perf_counter
from unittest.mock import patch

import mlx.core as mx
from mlx.utils import tree_flatten

from mtplxd import cpu
from mtplxd.controller import DepthController
from mtplxd.engine.drafting import Drafts
from mtplxd.engine.messages import Request, Sampling
from mtplxd.engine.worker import Engine
from mtplxd.host.logs import configure_logging
from mtplxd.models import backend
from mtplxd.models.loading import load_model
from mtplxd.models.operations import GpuOperations
from mtplxd.settings import Settings

PROMPT = "Write a Python function that merges two sorted lists, and explain it."
SAMPLINGS = {"greedy": Sampling(), "sampled": Sampling(0.7, top_p=0.95, top_k=20, seed=1)}


class Meter:
    """Adds up one round's figures. Counting nodes is slow, so it has runs of its own."""

    def __init__(self):
        self.counts_nodes = False
        self._round = Counter()
        self._rounds = []
        self._started = 0.0

    def timed(self, name, function):
        def call(*args, **kwargs):
            started, waited = perf_counter(), self._round["waiting"]
            result = function(*args, **kwargs)
            self._round[name] += perf_counter() - started - (self._round["waiting"] - waited)
            return result

        return call

    def evaluating(self, function, syncs):
        def call(*arrays):
            self._round["syncs"] += syncs
            if self.counts_nodes and not syncs:  # every graph is started by async_eval
                graph = io.StringIO()
                mx.export_to_dot(graph, *flat(arrays))
                self._round["nodes"] += graph.getvalue().count("shape=rectangle")
            function(*arrays)

        return self.timed("waiting", call)

    def run(self, engine, request, counts_nodes):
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
    def gated_delta(self, inputs, state):
        output, state = cpu.native().gated_delta(*(x.astype(mx.float32) for x in inputs), state)
        return output.astype(inputs[0].dtype), state


def measure(args):
    meter = Meter()

    def load(settings):
        model = load_model(settings)
        for name in ("forward", "logits"):
            setattr(model.trunk, name, meter.timed("trunk", getattr(model.trunk, name)))
        return model

    settings = Settings(model=args.model, head=args.head, context_drafts=False)
    with ExitStack() as stack:
        if args.mlx_operations and cpu.active():
            as_on_a_gpu = replace(backend.CPU_STOCK, operations=GpuGraphs())
            stack.enter_context(patch.object(backend, "CPU_NATIVE", as_on_a_gpu))
        engine = Engine(settings, lambda info, _: DepthController(info.depths.maximum), load=load)
        stack.enter_context(engine)
        stack.enter_context(patch.object(mx, "eval", meter.evaluating(mx.eval, 1)))
        stack.enter_context(patch.object(mx, "async_eval", meter.evaluating(mx.async_eval, 0)))
        stack.enter_context(patch.object(Drafts, "__init__", meter.timed("head", Drafts.__init__)))
        prompt = engine.tokenizer.encode(PROMPT)
        for name, sampling in SAMPLINGS.items():
            for depth in sorted({min(depth, engine.info.depths.maximum) for depth in (0, 1, 3)}):
                request = Request("host", prompt, args.tokens, sampling, depth, ignore_eos=True)
                timed = meter.run(engine, request, counts_nodes=False)
                counted = meter.run(engine, replace(request, max_tokens=8), counts_nodes=True)
                yield {
                    "backend": engine.info.backend,
                    "sampling": name,
                    "depth": depth,
                    "python_ms": 1000 * median(each["python"] for each in timed),
                    "beyond_trunk_ms": 1000 * median(r["python"] - r["trunk"] for r in timed),
                    "drafting_ms": 1000 * median(each["head"] for each in timed),
                    "graph_nodes": median(each["nodes"] for each in counted),
                    "host_syncs": median(each["syncs"] for each in timed),
                }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model")
    parser.add_argument("--head")
    parser.add_argument("--tokens", type=int, default=100)
    parser.add_argument("--mlx-operations", action="store_true")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    configure_logging(daemon=False)
    rows = list(measure(args))
    if args.json:
        print(json.dumps(rows))
        return
    print(f"Medians for each round, on {rows[0]['backend']}")
    print("sampling  depth  Python ms  beyond the trunk  of it drafting  graph nodes  host syncs")
    for row in rows:
        print(
            "{sampling:8}  {depth:5}  {python_ms:9.3f}  {beyond_trunk_ms:16.3f}  "
            "{drafting_ms:14.3f}  {graph_nodes:11.0f}  {host_syncs:10.0f}".format(**row)
        )


if __name__ == "__main__":
    main()
