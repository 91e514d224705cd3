"""How soon does the dashboard open, how much CPU does it use, and what does it cost the daemon?

    python benchmarks/dashboard.py [--pairs 20] [--size 160x48] [--model M]

It runs `mtplx-tui` on a pseudo-terminal against a daemon in a home of its own, prints JSON, and
exits with 1 on a missed target.

A machine's speed drifts by more than the cost that is sought, so the daemon's speed is compared in
slices of a second, too short to open the dashboard in. So it stays open, behind a proxy that
follows the daemon only in every other slice. Each new stream starts with extra stats to draw, which
makes the slowdown an upper bound.
"""

import argparse
import json
import os
import select
import socket
import sys
import termios
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from statistics import mean, median, stdev

import psutil
import servers

from mtplxd.schema.routes import EVENTS
from mtplxd.tuning.prompts import PROSE

TARGETS = {"open_seconds": 1.0, "share_of_a_core": 0.05, "daemon_slowdown": 0.03}
# The charts appear after two seconds of decoding, and should be part of what is measured.
SETTLE_SECONDS = 4.0
OPENINGS, CPU_SECONDS, SLICE_SECONDS = 5, 9.0, 0.9


@contextmanager
def dashboard(columns, rows, address):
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
    command = [sys.executable, "-m", "mtplx_tui", "--socket", address]
    with psutil.Popen(command, env=environment, **streams) as process:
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
            [{"role": "user", "content": PROSE[0]}],
            draft_block_size=depth,
            max_tokens=48,
            temperature=0,
            ignore_eos=True,
        )
        tokens += reply["usage"]["completion_tokens"]
    return tokens / spent, (client.stats().totals.rounds - rounds) / spent


class Proxy:
    """Stands between one dashboard and the daemon, and passes on events only when asked to."""

    def __init__(self, daemon_address):
        self._daemon_address = daemon_address
        self.address = f"{daemon_address}.proxy"
        self._server = socket.create_server(self.address, family=socket.AF_UNIX)
        self._server.settimeout(30)
        self._reader = None

    @contextmanager
    def following(self):
        with socket.socket(socket.AF_UNIX) as stream:
            stream.connect(self._daemon_address)
            # HTTP/1.0 has no chunks, so one stream can carry on where another ended.
            stream.sendall(f"GET {EVENTS} HTTP/1.0\r\nHost: localhost\r\n\r\n".encode())
            pump = threading.Thread(target=self._pump, args=(stream.makefile("rb"),))
            pump.start()
            try:
                yield
            finally:
                stream.shutdown(socket.SHUT_RDWR)
                pump.join()

    def is_read(self):
        """Whether the dashboard has stayed connected. It would be knocking again otherwise."""
        return not select.select([self._server], [], [], 0)[0]

    def _pump(self, lines):
        with lines, suppress(ConnectionError):
            headers = b"".join(takewhile(bytes.strip, lines))
            if self._reader is None:
                self._reader, _ = self._server.accept()
                self._reader.sendall(headers + b"\r\n")
            for line in lines:
                if line.endswith(b"\n"):
                    self._reader.sendall(line)


def speed_ratios(client, size, depth, pairs):
    """Each watched slice's speed against the unwatched slices on both sides of it."""
    proxy = Proxy(client.address)
    with ExitStack() as stack:
        with proxy.following():
            stack.enter_context(dashboard(*size, proxy.address))
            decode(client, depth, SETTLE_SECONDS)
        before, _ = decode(client, depth, SLICE_SECONDS)
        for _ in range(pairs):
            with proxy.following():
                watched, _ = decode(client, depth, SLICE_SECONDS)
            after, _ = decode(client, depth, SLICE_SECONDS)
            yield 2 * watched / (before + after)
            before = after
        if not proxy.is_read():
            sys.exit("The dashboard hung up on the proxy.")


def measure(client, args):
    size, opens = [int(part) for part in args.size.split("x")], []
    for _ in range(OPENINGS):
        with dashboard(*size, client.address) as (_, opened):
            opens.append(opened)
    with dashboard(*size, client.address) as (process, _):
        decode(client, args.depth, SETTLE_SECONDS)
        process.cpu_percent()
        _, round_rate = decode(client, args.depth, CPU_SECONDS)
        load = process.cpu_percent() / 100
    ratios = list(speed_ratios(client, size, args.depth, args.pairs))
    return {
        "open_seconds": median(opens),
        "share_of_a_core": load,
        "rounds_per_second": round_rate,
        "daemon_slowdown": 1 - mean(ratios),
        "slowdown_standard_error": stdev(ratios) / len(ratios) ** 0.5,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=int, default=20, help="Of slices; at least 2.")
    parser.add_argument("--size", default="160x48", help="The terminal's columns and rows.")
    parser.add_argument("--depth", type=int, default=1, help="A low one gives the most rounds.")
    parser.add_argument("--model")
    args = parser.parse_args()
    with servers.mtplxd(*(["--model", args.model] if args.model else [])) as daemon:
        report = {"model": daemon.client.health().model, "size": args.size}
        report |= measure(daemon.client, args)
    missed = [name for name, limit in TARGETS.items() if report[name] >= limit]
    print(json.dumps(report | {"targets": TARGETS, "missed": missed}, indent=2))
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
