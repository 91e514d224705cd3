"""What the prefix cache and n-gram drafts give an agent, and what they cost prose.

    python benchmarks/agent_turns.py [--model M] [--repeats 3] [--json]

Each figure is the median ratio of interleaved pairs of greedy runs, under the default policy.
It warns if the two runs of a pair give different tokens.
"""

import argparse
import inspect
import json
import operator
import sys
import textwrap
from statistics import median

from mtplxd.host.logs import configure_logging
from mtplxd.settings import Settings
from mtplxd.tuning.harness import POLICY, Variant, open_bench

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
NGRAMS = Variant("n-grams")
COLD = Variant("no prefix cache")
WARM = Variant("prefix cache", {"prefix_cache_bytes": "auto"})


def second_turn(bench, context_tokens, repeat):
    """The second turn of a conversation, warm and cold."""
    tokenizer = bench.model.tokenizer
    source = tokenizer.encode(inspect.getsource(textwrap) + inspect.getsource(argparse))
    # The number keeps one repeat from finding another's text in the prefix cache.
    code = tokenizer.decode(source[:context_tokens])
    messages = [{"role": "user", "content": f"# {repeat}\n{code}\n\nWhat does this code do?"}]
    answer = tokenizer.decode(bench.run(WARM, bench.request(messages, 32)).completion.tokens)
    messages.append({"role": "assistant", "content": answer})
    messages.append({"role": "user", "content": "Which part would you test first, and why?"})
    return [bench.run(variant, bench.request(messages, 8)) for variant in (WARM, COLD)]


def with_ngrams_and_without(bench, prompts):
    return zip(*(each.runs for each in bench.measure([NGRAMS, POLICY], prompts)), strict=True)


def timings(pairs, name):
    for one, other in pairs:
        if one.completion.tokens != other.completion.tokens:
            print("warning: the two runs of a pair gave different tokens", file=sys.stderr)
        yield [getattr(run.completion.outcome.timings, name) for run in (one, other)]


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

    with open_bench(Settings(model=args.model, temperature=0), args.repeats, args.tokens) as bench:
        edits, prose = (
            list(timings(with_ngrams_and_without(bench, prompts), "decode_tokens_per_second"))
            for prompts in (EDITS, PROSE)
        )
        pairs = [second_turn(bench, args.context_tokens, n) for n in range(args.repeats)]
        turns = list(timings(pairs, "time_to_first_token_seconds"))
    results = {
        "second turn, prefix cache": summary(turns, "s", 10, lambda warm, cold: cold / warm),
        "file edit, n-gram drafts": summary(edits, "t/s", 1.3, operator.truediv),
        "prose, n-gram drafts": summary(prose, "t/s", 0.98, operator.truediv),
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
