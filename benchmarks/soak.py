"""Does the daemon stay right, level and quick under load, and what does the socket cost?

    python benchmarks/soak.py load [--requests 2000] [--clients 8] [--model M | --tiny]
    python benchmarks/soak.py socket [--repeats 9] [--model M]

Each starts `mtplxd serve` in a home of its own, prints JSON, and exits with 1 on a missed target.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

import servers

from mtplxd.checkpoints import hub
from mtplxd.client import APIError, MTPLXClient, NotRunningError
from mtplxd.engine.request import Request
from mtplxd.host.commands import wait_until
from mtplxd.host.logs import configure_logging
from mtplxd.models.backend import default_model
from mtplxd.schema.routes import MESSAGES, RESPONSES
from mtplxd.settings import Settings
from mtplxd.tuning.harness import measuring_engine
from mtplxd.tuning.timing import interleaved

QUESTIONS = [
    "Write a Python function that merges two sorted lists.",
    "Explain why the sky is blue.",
    "Write a SQL query that counts the orders of each customer.",
    "Tell a short story about a lighthouse keeper.",
    "Repeat this line three times: añb 日本語 🙂",
    "Summarise these notes. " + "The meeting moved to Tuesday, and the budget is unchanged. " * 8,
]
CHANGES = {
    "draft_block_size": [0, 1, 2, 3, 99, "auto", None],
    "draft_top_p": [0.5, 0.9, None],
    "context_drafts": [True, False],
    "adaptive_policy": ["expected_value", "none", None],
}
SCHEMA = {"type": "array", "items": {"enum": ["red", "green", 7]}, "minItems": 2}
MISTAKES = [
    {"temperature": -1},
    {"max_tokens": "many"},
    {"logit_bias": {"99999999": 1}},
    {"messages": [], "prompt": []},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "thing"}}}},
    {"stop": ["x"] * 100},
]
RELEASED = Path(__file__).parents[1] / "tests/released"
DISTINCT_REQUESTS = 48
# The model is unloaded up to this many times in a run.
WAVES = 20
HANG_SECONDS = 120
# Small enough to be full after the warm-up, and to be evicting all the time.
PREFIX_CACHE = "32MB"
SMALL_STORE = "from mtplxd import cli; from mtplxd.api import limits; limits.STORE_BYTES = 2**22"


class Scale(NamedTuple):
    """The lengths and times that suit a model's speed."""

    lengths: list[int]
    endless_tokens: int  # of a reply whose client will hang up
    hang_up_seconds: float  # the longest that such a client waits


@contextmanager
def repeating(action, seconds):
    """Call `action` every so often in the background. Its errors surface on the way out."""
    done = threading.Event()

    def loop():
        while not done.wait(seconds):
            action()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(loop)
        try:
            yield
        finally:
            done.set()
        future.result()


def make_request(rng, lengths, with_schema):
    question = rng.choice(QUESTIONS)
    request = {"messages": [{"role": "user", "content": question}]}
    if with_schema:
        request["response_format"] = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    return (request if with_schema or rng.random() < 0.75 else {"prompt": question}) | {
        "max_tokens": rng.choice(lengths),
        "temperature": rng.choice([0, 0.7, 1]),
        "seed": rng.randrange(1000),
        "presence_penalty": rng.choice([0, 0, 1]),
        "stop": rng.choice([[], [], ["."]]),
    }


def text_of(reply):
    parts = [c.get("message") or c.get("delta") or c for c in reply["choices"]]
    return "".join(part.get("content") or part.get("text") or "" for part in parts)


def ask(client, request, **fields):
    call = client.chat_completion if "messages" in request else client.completion
    return text_of(call(**request, **fields))


def ask_streamed(client, request, chunks=None, **fields):
    call = client.stream_chat_completion if "messages" in request else client.stream_completion
    with closing(call(**request, **fields)) as stream:
        return "".join(text_of(c) for _, c in zip(range(chunks or 10**9), stream, strict=False))


def ask_in_another_dialect(client, request, rng):
    """A chat's request, as Messages or as Responses. A response is stored, and then used."""
    fields = {name: request[name] for name in ("temperature", "seed", "presence_penalty")}
    fields["cache_salt"] = salt = str(rng.randrange(1000))  # Clients come and go.
    if request["stop"] or rng.random() < 0.5:
        fields |= {"max_tokens": request["max_tokens"], "stop_sequences": request["stop"]}
        reply = client._json("POST", MESSAGES, fields | {"messages": request["messages"]})
        return "".join(block["text"] for block in reply["content"])
    fields["max_output_tokens"] = request["max_tokens"]
    made = client._json("POST", RESPONSES, fields | {"input": request["messages"]})
    if rng.random() < 0.25:
        client._json(
            "POST", RESPONSES, fields | {"input": "Hm", "previous_response_id": made["id"]}
        )
    client._json(rng.choice(["GET", "DELETE"]), f"{RESPONSES}/{made['id']}?cache_salt={salt}")
    return "".join(part["text"] for item in made["output"] for part in item["content"])


def attempt(client, cases, scale, number):
    """Send one request in one of several ways, and say how it went."""
    rng = random.Random(number)
    request, expected = rng.choice(cases)
    depth = {"draft_block_size": rng.choice([None, None, None, 0, 2])}
    if number % 20 == 1:
        try:
            ask(client, request | rng.choice(MISTAKES))
        except APIError as error:
            return "refused" if error.status == 400 else "wrong"
        return "wrong"
    if number % 5 > 2 and "messages" in request and "response_format" not in request:
        return "right" if ask_in_another_dialect(client, request, rng) == expected else "wrong"
    if number % 5:
        text = rng.choice([ask, ask_streamed])(client, request, **depth)
        return "right" if text == expected else "wrong"
    # Long enough that the hang-up comes while there is still work to do.
    endless = request | {"max_tokens": scale.endless_tokens, "stop": []}
    if number % 10:
        text = ask_streamed(client, endless, chunks=rng.randint(1, 3), **depth)
        expected = expected.rstrip("\ufffd")  # max_tokens may have cut a character
        return "cancelled" if text.startswith(expected) or expected.startswith(text) else "wrong"
    free = "response_format" not in request
    with suppress(NotRunningError):
        hasty = MTPLXClient(client.address, timeout=rng.uniform(0.03, 1) * scale.hang_up_seconds)
        ask(hasty, endless, ignore_eos=free)
    return "cancelled"


def settled(client, process):
    """The memory, open files, threads and processes of the idle daemon and all that it started."""
    wait_for(lambda: not client.stats().running_requests)
    time.sleep(2.5)  # An idle engine hands back its free buffers after a second.
    family = [process, *process.children(recursive=True)]
    return {
        "memory_mb": round(sum(each.memory_info().rss for each in family) / 1e6, 1),
        "descriptors": sum(each.num_fds() for each in family),
        "threads": sum(each.num_threads() for each in family),
        "processes": len(family),
    }


def wait_for(condition):
    if not wait_until(condition, HANG_SECONDS):
        sys.exit("The daemon hangs.")


def unload(client):
    client.update_settings(idle_unload_seconds=0.01)
    wait_for(lambda: client.health().status == "unloaded")
    client.update_settings(idle_unload_seconds=None)


def measure_load(args, flags):
    rng, latencies, running = random.Random(0), [], []
    scale = (
        Scale([1, 2, 3, 4, 6], 24, 0.05) if args.tiny else Scale([1, 4, 8, 16, 32, 48], 2000, 0.3)
    )

    def probe():
        started = time.perf_counter()
        assert client.health().status in ("ready", "unloaded")
        latencies.append(time.perf_counter() - started)

    def change():
        running.append(client.stats().active_requests)
        client.update_settings(**{name: rng.choice(values) for name, values in CHANGES.items()})

    def run(numbers, waves):
        results, send = Counter(), partial(attempt, client, cases, scale)
        size = -(-len(numbers) // waves)
        pause = 2 if args.tiny else 0.3  # Beside a tiny model, these calls are much of the work.
        with (
            repeating(change, pause),
            repeating(probe, pause / 6),
            ThreadPoolExecutor(args.clients) as p,
        ):
            for start in range(0, len(numbers), size):
                unload(client)
                wave = numbers[start : start + size]
                replies = p.map(send, wave)
                results.update(next(replies) for _ in wave[::2])
                for name in (twin, model):  # The model is listed, so its engine lasts the run.
                    client.use(name)
                    results.update(islice(replies, len(wave) // 10))
                results.update(replies)
                print(dict(results), settled(client, process), file=sys.stderr, flush=True)
        return results

    model = f"{RELEASED}/target" if args.tiny else args.model or default_model()
    flags = [*flags, f"--models={model}", f"--prefix-cache-bytes={PREFIX_CACHE}"]
    program = [sys.executable, "-P", "-c", f"{SMALL_STORE}; exit(cli.main())"]
    with tempfile.TemporaryDirectory() as twin, servers.mtplxd(*flags, program=program) as daemon:
        shutil.copytree(hub.locate(model), twin, dirs_exist_ok=True)
        # A request that hangs raises, and ends the run.
        client, process = MTPLXClient(daemon.client.address, timeout=HANG_SECONDS), daemon.process
        requests = [make_request(rng, scale.lengths, n < 2) for n in range(DISTINCT_REQUESTS)]
        cases = [(request, ask(client, request, draft_block_size=0)) for request in requests]
        # The stored responses and the remembered replies take about 10,000 to reach their limits.
        warm_up = run(range(-max(50, args.requests // 10), 0), waves=2)
        before = settled(client, process)
        started = time.perf_counter()
        results = run(range(args.requests), min(WAVES, -(-args.requests // 500)))
        seconds = time.perf_counter() - started
        after = settled(client, process)
        totals, cpu_seconds = client.stats().totals, sum(process.cpu_times()[:2])
    wrong = warm_up["wrong"] + results["wrong"] + totals.requests.get("error", 0)
    slowest_percent = quantiles(latencies, n=100)[-1]
    memory_ratio = after["memory_mb"] / before["memory_mb"]
    return {
        "results": results,
        "wrong_or_failed": wrong,
        "seconds": round(seconds),
        "daemon_cpu_seconds": round(cpu_seconds),
        "daemon_saw": totals.requests,
        "most_running_at_once": max(running),
        **{name: [before[name], after[name]] for name in before},
        "memory_ratio": round(memory_ratio, 3),
        "health_ms": {
            "p50": round(median(latencies) * 1e3, 1),
            "p99": round(slowest_percent * 1e3, 1),
        },
        "passed": not wrong
        and memory_ratio <= 1.03
        and all(after[name] <= before[name] for name in ("descriptors", "threads", "processes"))
        # With a tiny model the event loop is the bottleneck, so health checks queue too.
        and (args.tiny or slowest_percent <= 0.05),
    }


def measure_socket(args, flags):
    """Decode speed by the caller's clock, from the first token to the last, at a fixed depth."""

    def in_process():
        times = []
        request = Request("speed", prompt, args.tokens, draft_block_size=3, ignore_eos=True)
        engine.run(request, lambda *_: times or times.append(time.perf_counter()))
        return time.perf_counter() - times[0]

    def streamed():
        fields = {"temperature": 0, "draft_block_size": 3, "ignore_eos": True}
        chunks = client.stream_completion(prompt, max_tokens=args.tokens, **fields)
        times = [time.perf_counter() for _ in chunks]
        return times[-1] - times[0]

    def watched():
        with closing(client.events()) as events, repeating(lambda: next(events), 0):
            return streamed()

    configure_logging(daemon=False)
    ways = [in_process, streamed, watched]
    settings = Settings(model=args.model)
    with servers.mtplxd(*flags) as daemon, measuring_engine(settings) as engine:
        client = daemon.client
        prompt = engine.tokenizer.encode(f'def merge(left, right):\n    """{QUESTIONS[0]}')
        found = interleaved(lambda way, _: way(), ways, range(1 + args.repeats))
    seconds = {way: each[1:] for way, each in found.items()}  # The first warms up.
    report = {
        "in_process_tokens_per_second": round((args.tokens - 1) / median(seconds[in_process]), 1)
    }
    for way in (streamed, watched):
        ratios = [a / b for a, b in zip(seconds[in_process], seconds[way], strict=True)]
        report[way.__name__] = {
            "ratio": round(median(ratios), 3),
            "range": [round(min(ratios), 3), round(max(ratios), 3)],
        }
    return report | {"passed": report["streamed"]["ratio"] >= 0.97}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["load", "socket"])
    parser.add_argument("--model")
    parser.add_argument("--tiny", action="store_true", help="A tiny model, and shorter replies.")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--tokens", type=int, default=200)
    args = parser.parse_args()
    flags = ["--model", args.model] if args.model else []
    if args.tiny:
        flags = [f"--model={RELEASED}/target", f"--head={RELEASED}/b924d13/head"]
    report = (measure_load if args.what == "load" else measure_socket)(args, flags)
    print(json.dumps(report, indent=2))
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
