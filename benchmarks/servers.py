"""The servers that benchmarks compare, each in a process of its own, on a socket of its own."""

import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from mtplxd.cpu.library import threads
from mtplxd.paths import state_dir


class Reply(NamedTuple):
    text: str
    tokens: int
    seconds: float  # from sending to receiving
    decode_seconds: float  # from the first token to the last, by the server's own clock
    prefill_speed: float
    usage: dict[str, Any]


class Server:
    """Both kinds take token ids at /v1/completions, so they get the very same prompts."""

    def __init__(self, address: Path) -> None:
        self._address = address
        self.ready_seconds = 0.0

    def complete(self, prompt: Sequence[int], max_tokens: int, **fields: object) -> Reply:
        started = time.perf_counter()
        body = {"prompt": list(prompt), "max_tokens": max_tokens, "seed": 1} | fields
        found = self.call("POST", "/v1/completions", body)
        seconds, timings, usage = time.perf_counter() - started, found["timings"], found["usage"]
        tokens, choice = usage["completion_tokens"], found["choices"][0]
        if "predicted_ms" in timings:  # llama.cpp, whose count has the end token in it
            decoding, prefill = timings["predicted_ms"] / 1e3, timings["prompt_per_second"]
        else:
            tokens += choice["finish_reason"] == "stop"
            decoding = (tokens - 1) / (timings["decode_tokens_per_second"] or 1)
            prefill = timings["prefill_tokens_per_second"]
        return Reply(choice["text"], tokens, seconds, decoding, prefill, usage)

    def call(self, method: str, path: str, body: object = None) -> Any:
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.connect(str(self._address))
            headers = {"Content-Type": "application/json"}
            connection.request(method, path, json.dumps(body) if body else None, headers)
            reply = connection.getresponse()
            if reply.status != 200:
                raise ConnectionError(reply.read().decode())
            return json.load(reply)


@contextmanager
def mtplxd(*flags: str, python: str = sys.executable, home: Path | None = None) -> Iterator[Server]:
    """With no `home`, it knows nothing of earlier runs, but for the weights that they quantized."""
    with tempfile.TemporaryDirectory() as fresh:
        home = home or Path(fresh)
        (weights := state_dir() / "weights").mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (home / "weights").symlink_to(weights)
        command = [python, "-m", "mtplxd", "serve", *flags]
        with _serving(command, home / "mtplxd.sock", {"MTPLX_HOME": str(home)}) as server:
            yield server


@contextmanager
def llama_cpp(program: str, model: Path, *flags: str) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as home:
        address = Path(home) / "llama.sock"
        command = [program, "-m", str(model), "--host", str(address), "-t", str(threads()), *flags]
        with _serving(command, address, {}) as server:
            yield server


@contextmanager
def _serving(command: list[str], address: Path, variables: dict[str, str]) -> Iterator[Server]:
    server, started = Server(address), time.perf_counter()
    options = {"env": os.environ | variables, "cwd": address.parent}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, **options) as process,
    ):
        try:
            while not server.ready_seconds:
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read())
                time.sleep(0.02)
                with suppress(OSError):
                    server.call("GET", "/health")
                    server.ready_seconds = time.perf_counter() - started
            yield server
        finally:
            process.terminate()
