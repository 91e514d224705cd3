"""How soon, and at what cost to others, does the daemon refuse a request that is past a limit?

    python benchmarks/limits.py [--repeats 5] [--cap-mib 2048] [--model M] [--only NAME]

It starts `mtplxd serve` in a home of its own, under a cap on each process's data segment. It prints
a line of JSON for each input, and exits with 1 on a missed target.
"""

import argparse
import base64
import gzip
import itertools
import json
import resource
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from statistics import median

import httpx2
import psutil
import servers
from soak import repeating

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.hostile import chain_of_references, following, optional_letters
from tests.support.images import declaring, noise

MOST_SECONDS, MOST_MB, MOST_SLOWDOWN = 2, 300, 2
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
_numbers = itertools.count(1000)


def forcing(schema):
    tool = {"type": "function", "function": {"name": "f", "strict": True, "parameters": schema}}
    return {"tools": [tool], "tool_choice": "required"}


def saying(*texts):
    return {"messages": [{"role": "user", "content": text} for text in texts]}


def showing(*files):
    urls = ("data:image/png;base64," + base64.b64encode(file).decode() for file in files)
    return saying([{"type": "image_url", "image_url": {"url": url}} for url in urls])


INPUTS = {
    "1,000 chained $defs": lambda: following(chain_of_references(1000)),
    "40,000 chained $defs": lambda: following(chain_of_references(40_000)),
    "a tool whose $defs double 40 times": lambda: forcing(chain_of_references(40, width=2)),
    "a? 10,000 times, for 32 tokens": lambda: (
        following(optional_letters(10_000)) | {"max_tokens": 32}
    ),
    "a? 60,000 times": lambda: following(optional_letters(60_000)),
    "an enum of 400,000": lambda: following({"enum": [f"v{n}" for n in range(400_000)]}),
    "minItems of a billion": lambda: following({"type": "array", "minItems": 10**9}),
    "a logit_bias of 490,000": lambda: {"logit_bias": dict.fromkeys(range(490_000), 0.5)},
    "a prompt of 8 MB": lambda: saying("word " * 1_600_000),
    "100,000 messages": lambda: saying(*["a"] * 100_000),
    "160,000 parts": lambda: saying([{"type": "text", "text": "a"}] * 160_000),
    "a million values": lambda: {"x": [[]] * 1_000_000},
    "an image: a PNG of a billion pixels": lambda: showing(declaring("PNG", 40_000, 25_000)),
    "an image: a JPEG of a billion pixels": lambda: showing(declaring("JPEG", 40_000, 25_000)),
    "an image: a GIF of a billion pixels": lambda: showing(declaring("GIF", 40_000, 25_000)),
    "an image: a WebP of a billion pixels": lambda: showing(declaring("WEBP", 40_000, 25_000)),
    "an image of 81 million pixels": lambda: showing(declaring("PNG", 9_000, 9_000)),
    "an image of 35 MiB": lambda: showing(noise(0) + bytes(35 * 2**20)),
    "513 images": lambda: showing(*[noise(0)] * 513),
    "images of 51 MiB in all": lambda: showing(*[noise(0) + bytes(17 * 2**20)] * 3),
    "text of 47 MiB that poses as an image": lambda: {
        "messages": [{"role": "tool", "content": {"data": "A" * 47 * 2**20, "note": "🙂"}}]
    },
    "a body of 100 MB": lambda: {"x": "x" * 10**8},
    "100 MB, gzipped": lambda: {"x": "x" * 10**8},
}


def connect(client):
    peer = socket.socket(socket.AF_UNIX)
    peer.connect(client.address)
    return peer


def post(client, body, headers=()):
    """The status and the error's code, and the seconds that they took.

    The body is sent as it is, so that the SDK's encoding of a huge one is not timed.
    """
    transport = httpx2.HTTPTransport(uds=client.address, verify=False)
    timeout = httpx2.Timeout(60, connect=None)  # With a limit, a full backlog would fail at once.
    with httpx2.Client(transport=transport, base_url="http://localhost", timeout=timeout) as http:
        started = time.perf_counter()
        reply = http.post("/v1/chat/completions", content=body, headers=dict(headers))
    code = reply.json().get("error", {}).get("code")
    return f"{reply.status_code} {code or ''}".strip(), time.perf_counter() - started


def hang_up(client, body):
    with ExitStack() as held:
        for _ in range(6):
            head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}"
            held.enter_context(connect(client)).sendall(f"{head}\r\n\r\n".encode() + body)
        time.sleep(0.3)
    time.sleep(0.2)
    return "hung up", 0.0


def stay_silent(client):
    with ExitStack() as held:
        for _ in range(2100):
            held.enter_context(connect(client))
        time.sleep(0.3)
    return "closed", 0.0


def first_token(client):
    """The time for a short prompt whose own words are not cached."""
    question = f"{next(_numbers)} is my number. Say hello."
    return post(client, json.dumps(HELLO | saying(question)))[1]


def health(client):
    started = time.perf_counter()
    client.health()
    time.sleep(0.005)
    return time.perf_counter() - started - 0.005


def beside(hostile, probe):
    """What came of the hostile input, and the probe's times for as long as it lasted."""
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(hostile)
        times = [probe()]
        while not running.done():
            times.append(probe())
        return running.result(), times


def resident_mb(process, zygotes):
    """A sandbox starts out sharing all that its zygote has."""
    total = process.memory_info().rss
    for zygote in zygotes:
        total += (shared := zygote.memory_info().rss)
        for pid in Path(f"/proc/{zygote.pid}/task/{zygote.pid}/children").read_text().split():
            with suppress(psutil.Error):
                total += max(0, psutil.Process(int(pid)).memory_info().rss - shared)
    return total / 1e6


def measure(client, hostile, memory, resting_mb, repeats):
    outcomes, alone, hindered, sizes = [], [], [], [memory()]
    for _ in range(repeats):
        alone += [first_token(client) for _ in range(4)]
        outcome, times = beside(hostile, partial(first_token, client))
        outcomes.append(outcome)
        hindered += times
    # Apart, because looking so often takes time from the first tokens.
    with repeating(lambda: sizes.append(memory()), 0.003):
        outcome, waits = beside(hostile, partial(health, client))
    answers, seconds = zip(*outcomes, outcome, strict=True)
    report = {
        "answer": ", ".join(sorted(set(answers))),
        "slowest_seconds": round(max(seconds), 2),
        "peak_mb": round(max(sizes) - resting_mb),
        "usual_first_token_ms": round(1e3 * median(alone)),
        "first_token_ratio": round(median(hindered) / median(alone), 2),
        "worst_first_token_ratio": round(max(hindered) / median(alone), 2),
        "slowest_health_ms": round(1e3 * max(waits)),
    }
    return report | {
        "passed": max(seconds) <= MOST_SECONDS
        and report["peak_mb"] <= MOST_MB
        and report["first_token_ratio"] <= MOST_SLOWDOWN
        and not any(answer.startswith("5") for answer in answers)
    }


def hostile_inputs(client):
    for name, fields in INPUTS.items():
        body = json.dumps(HELLO | fields(), separators=",:").encode()
        if name.endswith("gzipped"):
            yield name, partial(post, client, gzip.compress(body), {"Content-Encoding": "gzip"})
        else:
            yield name, partial(post, client, body)
    slow = json.dumps(HELLO | following(optional_letters(10_000))).encode()
    yield "six slow schemas that hang up", partial(hang_up, client, slow)
    yield "2,100 silent connections", partial(stay_silent, client)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cap-mib", type=int, default=2048)
    parser.add_argument("--only", default="", help="Inputs whose name holds this text.")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (args.cap_mib * 2**20,) * 2)
    flags = ["--prefix-cache-bytes", "32MB", *(["--model", args.model] if args.model else [])]
    passed = True
    with servers.mtplxd(*flags) as daemon:
        client, process = daemon.client, daemon.process
        assert post(client, json.dumps(HELLO | following({"type": "boolean"})))[0] == "200"
        for _ in range(20):
            first_token(client)
        memory = partial(resident_mb, process, process.children())
        time.sleep(2.5)  # An idle engine hands back its free buffers.
        resting_mb = memory()
        for name, hostile in hostile_inputs(client):
            if args.only in name:
                report = measure(client, hostile, memory, resting_mb, args.repeats)
                print(json.dumps({"input": name, **report}), flush=True)
                passed &= report["passed"]
        time.sleep(2.5)
        print(json.dumps({"idle_mb_before": round(resting_mb), "idle_mb_after": round(memory())}))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
