"""How soon does the dashboard open, how much CPU does it use, and what does it cost the daemon?

    python benchmarks/dashboard.py [--pairs 6] [--seconds 3] [--size 160x48] [--model M]

It runs `mtplx-tui` on a pseudo-terminal against a daemon in a home of its own, prints JSON, and
exits with 1 on a missed target. The daemon's speed is compared on one repeated request, with the
dashboard open and closed in turns.
"""

import argparse
import json
import os
import sys
import tempfile
import termios
import threading
import time
from contextlib import contextmanager, suppress
from statistics import median

import psutil
from soak import daemon

from mtplxd.tuning.prompts import PROSE

TARGETS = {"open_seconds": 1.0, "share_of_a_core": 0.05, "daemon_slowdown": 0.03}
# The charts appear after two seconds of decoding, and should be part of what is measured.
SETTLE_SECONDS = 3.0


@contextmanager
def dashboard(columns, rows):
    """The process, and the seconds until the daemon's figures were on its screen."""
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (rows, columns))
    environment = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")}
    environment |= {"TERM": "xterm-256color", "COLORTERM": "truecolor"}
    shown = threading.Event()

    def watch():
        with suppress(OSError):
            seen = b""
            while chunk := os.read(screen, 2**16):
                if not shown.is_set() and b"expected_value" in (seen := seen + chunk):
                    shown.set()

    started = time.perf_counter()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with psutil.Popen([sys.executable, "-m", "mtplx_tui"], env=environment, **streams) as process:
        os.close(terminal)
        reader = threading.Thread(target=watch)
        reader.start()
        try:
            if not shown.wait(30):
                sys.exit("The dashboard did not open.")
            yield process, time.perf_counter() - started
            os.write(screen, b"q")
            process.wait(10)
        except BaseException:
            process.kill()
            raise
        finally:
            reader.join()
            os.close(screen)


def decode(client, depth, seconds):
    """Tokens and rounds a second, by the wall clock, over whole requests."""
    rounds, tokens, started = client.stats().totals.rounds, 0, time.perf_counter()
    while (spent := time.perf_counter() - started) < seconds:
        reply = client.chat_completion(
            [{"role": "user", "content": PROSE[0].content}],
            draft_block_size=depth,
            max_tokens=128,
            temperature=0,
            ignore_eos=True,
        )
        tokens += reply["usage"]["completion_tokens"]
    return tokens / spent, (client.stats().totals.rounds - rounds) / spent


def measure(client, args):
    opens, loads, ratios, round_rates = [], [], [], []
    decode(client, args.depth, 1)
    before, _ = decode(client, args.depth, args.seconds)
    for _ in range(args.pairs):
        with dashboard(*map(int, args.size.split("x"))) as (process, opened):
            decode(client, args.depth, SETTLE_SECONDS)
            process.cpu_percent()
            watched, round_rate = decode(client, args.depth, args.seconds)
            loads.append(process.cpu_percent() / 100)
        after, _ = decode(client, args.depth, args.seconds)
        # Against the runs on both sides, which cancels a drift in the machine's speed.
        ratios.append(2 * watched / (before + after))
        opens.append(opened)
        round_rates.append(round_rate)
        before = after
    return {
        "open_seconds": median(opens),
        "share_of_a_core": sum(loads) / len(loads),
        "daemon_slowdown": 1 - median(ratios),
        "rounds_per_second": median(round_rates),
        "each_open_seconds": [round(seconds, 3) for seconds in opens],
        "each_speed_ratio": [round(ratio, 3) for ratio in ratios],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=3.0, help="Of decoding, for each side.")
    parser.add_argument("--size", default="160x48", help="The terminal's columns and rows.")
    parser.add_argument("--depth", type=int, default=1, help="A low one gives the most rounds.")
    parser.add_argument("--model")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="mtplx", dir="/tmp") as home:
        os.environ["MTPLX_HOME"] = home
        with daemon(*(["--model", args.model] if args.model else [])) as (client, _):
            report = {"model": client.health().model, "size": args.size} | measure(client, args)
    missed = [name for name, limit in TARGETS.items() if report[name] >= limit]
    print(json.dumps(report | {"targets": TARGETS, "missed": missed}, indent=2))
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
