"""What the prefix cache and drafts from the context give an agent, and what they cost prose.

    python benchmarks/agent_turns.py [--model M] [--repeats 3] [--json]

Each figure is the median ratio of interleaved pairs of greedy runs, under the default policy.
It warns if the two runs of a pair write different tokens.
"""

import argparse
import inspect
import json
import operator
import sys
import textwrap
from statistics import median

from mtplxd.chat import Chat
from mtplxd.controller import DepthController, Start
from mtplxd.host.logs import configure_logging
from mtplxd.loader.engines import create_engine
from mtplxd.schema.requests import ChatRequest
from mtplxd.settings import Settings

FILE = '''\
import csv
from pathlib import Path


def load_orders(path):
    """Read the orders of one day from a CSV file."""
    with Path(path).open(newline="") as file:
        return [row for row in csv.DictReader(file) if row["status"] != "cancelled"]


def total_by_customer(orders, tax=0.2):
    totals = {}
    for order in orders:
        amount = float(order["price"]) * int(order["quantity"])
        totals[order["customer"]] = totals.get(order["customer"], 0.0) + amount * (1 + tax)
    return totals


def report(path, limit=10):
    ranked = sorted(total_by_customer(load_orders(path)).items(), key=lambda item: -item[1])
    for customer, total in ranked[:limit]:
        print(f"{customer:<30} {total:>10.2f}")
'''
# A small model rewrites parts of the file that it was asked to repeat, some more than others.
EDITS = [
    f"```python\n{FILE}```\n\nRepeat this whole file, with the default tax changed to 0.25.",
    f"Rewrite this file with the default tax changed to 0.25. Keep everything else the same."
    f"\n\n```python\n{FILE}```",
    f"Here is orders.py:\n\n```python\n{FILE}```\n\n"
    "Rename the function report to print_report and show the complete updated code.",
]
PROSE = [
    "Describe how a river changes on its way from the mountains to the sea.",
    "Write a letter to a friend about your first week in a new city.",
    "Why did the printing press matter so much? Answer in a short essay.",
]


class Bench:
    def __init__(self, engine):
        self._engine = engine
        self._defaults = engine.settings
        self._chat = Chat(
            engine.tokenizer, engine.info, engine.eos_tokens, engine.generation_config
        )

    def request(self, turns, max_tokens):
        roles = ["user", "assistant"] * len(turns)
        messages = [{"role": r, "content": text} for r, text in zip(roles, turns, strict=False)]
        body = ChatRequest.parse({"messages": messages, "temperature": 0, "max_tokens": max_tokens})
        return self._chat.prepare(body, self._defaults, "bench").request

    def run(self, request, **changes):
        self._engine.update(self._defaults.with_changes(changes))
        return self._engine.run(request)

    def second_turn(self, context_tokens):
        """Seconds to the second turn's first token, warm and cold."""
        tokenizer = self._engine.tokenizer
        source = tokenizer.encode(inspect.getsource(textwrap) + inspect.getsource(argparse))
        first = f"{tokenizer.decode(source[:context_tokens])}\n\nWhat does this code do?"
        answer = tokenizer.decode(self.run(self.request([first], 32)).tokens)
        second = self.request([first, answer, "Which part would you test first, and why?"], 8)
        warm, cold = self.run(second), self.run(second, prefix_cache_bytes=0)
        check_same(warm, cold)
        return [run.outcome.timings.time_to_first_token_seconds for run in (warm, cold)]

    def copying(self, prompt, max_tokens, copy_first):
        """Tokens a second with drafts from the context, and with the head alone."""
        request = self.request([prompt], max_tokens)
        order = (copy_first, not copy_first)
        runs = {copies: self.run(request, context_drafts=copies) for copies in order}
        check_same(*runs.values())
        return [runs[copies].outcome.timings.decode_tokens_per_second for copies in (True, False)]


def check_same(one, other):
    if one.tokens != other.tokens:
        print("warning: the two runs of a pair wrote different tokens", file=sys.stderr)


def summary(pairs, unit, target, ratio):
    ratios = [ratio(*pair) for pair in pairs]
    return {
        "with": median(pair[0] for pair in pairs),
        "without": median(pair[1] for pair in pairs),
        "unit": unit,
        "ratio": median(ratios),
        "range": [min(ratios), max(ratios)],
        "target": target,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--context-tokens", type=int, default=4000)
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    configure_logging(daemon=False)

    def fresh_controller(info, settings):
        return DepthController(info.depths.maximum, settings, Start(depth=info.depths.default))

    with create_engine(
        Settings(model=args.model), make_controller=fresh_controller, remembered_tokens=0
    ) as engine:
        bench = Bench(engine)
        for prompt in (EDITS[0], PROSE[0]):  # the controller learns this machine's costs
            bench.copying(prompt, args.tokens, copy_first=True)
        orders = [repeat % 2 == 0 for repeat in range(args.repeats)]
        edits = [bench.copying(text, args.tokens, order) for order in orders for text in EDITS]
        prose = [bench.copying(text, args.tokens, order) for order in orders for text in PROSE]
        turns = [bench.second_turn(args.context_tokens) for _ in orders]
    results = {
        "second turn, prefix cache": summary(turns, "s", 10, lambda warm, cold: cold / warm),
        "file edit, context drafts": summary(edits, "t/s", 1.3, operator.truediv),
        "prose, context drafts": summary(prose, "t/s", 0.98, operator.truediv),
    }
    if args.json:
        print(json.dumps(results))
        return
    for name, result in results.items():
        print(
            "{name:26} with {with:7.2f} {unit:3}  without {without:7.2f} {unit:3}  {ratio:5.2f}× "
            "({range[0]:.2f} to {range[1]:.2f}), target {target}×".format(name=name, **result)
        )


if __name__ == "__main__":
    main()
