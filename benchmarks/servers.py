"""The servers that benchmarks measure, each in a process of its own, on a socket of its own."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
import psutil

from mtplxd.client import MTPLXClient, NotRunningError
from mtplxd.cpu.library import threads
from mtplxd.paths import state_dir
from mtplxd.tuning.timing import total_speed

# -P keeps the working directory's own mtplxd out of the way.
THIS_MTPLXD = (sys.executable, "-P", "-m", "mtplxd")


class Reply(NamedTuple):
    """One completion and its timings, in the same terms for every kind of server."""

    text: str
    tokens: int
    seconds: float  # from sending to receiving
    decode_seconds: float  # from the first token to the last, by the server's own clock
    prefill_speed: float
    usage: dict[str, Any]

    @property
    def decode_speed(self) -> float:
        return (self.tokens - 1) / self.decode_seconds


class Server:
    """A running server. Every kind takes token ids, so that all get the very same prompts."""

    process: psutil.Popen
    ready_seconds: float

    def complete(self, prompt: Sequence[int], max_tokens: int, **fields: object) -> Reply:
        started = time.perf_counter()
        found = self._completion(prompt=list(prompt), max_tokens=max_tokens, **{"seed": 1} | fields)
        seconds, text = time.perf_counter() - started, found["choices"][0]["text"]
        tokens, decode_seconds, prefill_speed = self._figures(found)
        return Reply(text, tokens, seconds, decode_seconds, prefill_speed, found["usage"])

    def total_speed(self, work: Sequence[tuple[int, list[int]]], clients: int, **fields) -> float:
        """Tokens a second when so many clients share these seeds and prompts."""
        return total_speed(
            lambda item: self.complete(item[1], seed=item[0], **fields).tokens, work, clients
        )


class Daemon(Server):
    """An mtplxd daemon, reached through the SDK."""

    def __init__(self, address: Path) -> None:
        self.client = MTPLXClient(address)
        self._completion = self.client.completion

    def is_ready(self) -> bool:
        return self.client.health().status == "ready"

    def _figures(self, found: Any) -> tuple[int, float, float]:
        timings, has_end_token = found["timings"], found["choices"][0]["finish_reason"] == "stop"
        tokens = found["usage"]["completion_tokens"] + has_end_token
        decode_seconds = (tokens - 1) / (timings["decode_tokens_per_second"] or 1)
        return tokens, decode_seconds, timings["prefill_tokens_per_second"]


class LlamaServer(Server):
    """llama.cpp's server, which the SDK would refuse as not being mtplxd."""

    def __init__(self, address: Path) -> None:
        # It closes some connections after a reply, so none is used twice.
        limits = httpx2.Limits(max_keepalive_connections=0)
        transport = httpx2.HTTPTransport(uds=str(address), limits=limits)
        self._http = httpx2.Client(transport=transport, base_url="http://localhost", timeout=None)

    def is_ready(self) -> bool:
        return self._http.get("/health").is_success

    def _completion(self, **body: object) -> Any:
        return self._http.post("/v1/completions", json=body).raise_for_status().json()

    def _figures(self, found: Any) -> tuple[int, float, float]:
        timings, tokens = (
            found["timings"],
            found["usage"]["completion_tokens"],
        )  # with the end token
        return tokens, timings["predicted_ms"] / 1e3, timings["prompt_per_second"]


@contextmanager
def mtplxd(
    *flags: str,
    program: Sequence[str] = THIS_MTPLXD,
    home: Path | None = None,
    reuses_weights: bool = True,
) -> Iterator[Daemon]:
    """With no `home`, it knows nothing of earlier runs, but for the weights that they quantized."""
    with tempfile.TemporaryDirectory(dir="/tmp") as fresh:  # A socket's path must be short.
        home = home or Path(fresh)
        if reuses_weights:
            (weights := state_dir() / "weights").mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                (home / "weights").symlink_to(weights)
        daemon = Daemon(home / "mtplxd.sock")
        with _running(daemon, [*program, "serve", *flags], MTPLX_HOME=str(home)):
            yield daemon


@contextmanager
def llama_cpp(program: str, model: Path, *flags: str) -> Iterator[LlamaServer]:
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        server = LlamaServer(address := Path(home) / "llama.sock")
        command = [program, "-m", str(model), "--host", str(address), "-t", str(threads()), *flags]
        with _running(server, command):
            yield server


@contextmanager
def _running(server: Daemon | LlamaServer, command: list[str], **variables: str) -> Iterator[None]:
    shell = {name: value for name, value in os.environ.items() if not name.startswith("MTPLX_")}
    started = time.perf_counter()
    with (
        tempfile.TemporaryFile("w+") as log,
        psutil.Popen(command, stdout=log, stderr=log, env=shell | variables) as server.process,
    ):
        try:
            while not _answers(server):
                if server.process.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read())
                time.sleep(0.02)
            server.ready_seconds = time.perf_counter() - started
            yield
        finally:
            with suppress(psutil.NoSuchProcess):
                server.process.terminate()


def _answers(server: Daemon | LlamaServer) -> bool:
    try:
        return server.is_ready()
    except (NotRunningError, httpx2.TransportError):
        return False
