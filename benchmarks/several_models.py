"""What does a second model cost the replies of the first, while it loads and while it decodes?

    python benchmarks/several_models.py --prompts question.jsonl [--model M] [--other M]

It starts `mtplxd serve` in a home of its own, so the second model is quantized as it loads. The
prompts are Spec-Bench's conversations, at temperature 0. It prints one line of JSON.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import servers
from spec_bench import sample

from mtplxd.tuning.timing import seconds_of

TOKENS = 200


def chunk_times(client, model, prompt, until=lambda: False, max_tokens=TOKENS):
    times, messages = [], [{"role": "user", "content": prompt}]
    fields = {"model": model, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    for _ in client.stream_chat_completion(messages, **fields):
        times.append(time.perf_counter())
        if until():
            break
    return times


def longest_gap_ms(times):
    return round(1e3 * max(later - earlier for earlier, later in pairwise(times[1:])))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--other", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    args = parser.parse_args()
    prompts, models = sample(args.prompts, 3)["conversation"], [args.model, args.other]
    # A repeated prompt must find neither its state nor its reply at hand.
    flags = ["--prefix-cache-bytes", "0", "--no-context-drafts", "--models", args.other]
    with servers.mtplxd("--model", args.model, *flags, reuses_weights=False) as daemon:
        client = daemon.client
        report = {"usual_gap_ms": longest_gap_ms(chunk_times(client, args.model, prompts[0]))}
        with ThreadPoolExecutor() as pool:
            loading = pool.submit(seconds_of, lambda: client.model_controls(args.other))
            times = chunk_times(client, args.model, prompts[0], loading.done, max_tokens=4000)
            report["gap_during_load_ms"] = longest_gap_ms(times)
            report["load_seconds"] = round(loading.result(), 1)
            in_a_row = at_once = 0.0
            for prompt in prompts:

                def decode(model, prompt=prompt):
                    return chunk_times(client, model, prompt)

                in_a_row += seconds_of(lambda: list(map(decode, models)))
                at_once += seconds_of(lambda: list(pool.map(decode, models)))
        report["time_at_once_over_in_a_row"] = round(at_once / in_a_row, 2)
    print(json.dumps(report))


if __name__ == "__main__":
    main()
