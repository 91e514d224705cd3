"""A real daemon on a real socket, on a thread of the test's own process."""

import http.client
import json
import socket
import time
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mtplxd.api.daemon.state import Daemon
from mtplxd.api.http.listening import listen
from mtplxd.api.private import serving_on_a_thread
from mtplxd.client import MTPLXClient
from mtplxd.loader.engines import create_engine
from mtplxd.loader.pooling import load_any
from mtplxd.settings import load_settings
from mtplxd.telemetry import Telemetry

HELLO = [{"role": "user", "content": "Hello"}]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


@dataclass
class Running:
    daemon: Daemon
    socket: Path
    url: str | None
    _server: Future

    @property
    def error(self):
        """What ended the server, if it ended by itself."""
        return self._server.exception() if self._server.done() else None

    @property
    def client(self):
        return MTPLXClient(self.socket)

    def openai(self, tcp=False, api_key="unused"):
        import httpx2
        import openai

        transport = httpx2.HTTPTransport(uds=None if tcp else str(self.socket))
        return openai.OpenAI(
            base_url=f"{self.url if tcp else 'http://localhost'}/v1",
            api_key=api_key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(transport=transport, trust_env=False),
        )

    def send(self, method, path, body=None, headers=(), tcp=False):
        """Send a request, and return its connection with the reply unread."""
        if tcp:
            connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=30)
        else:
            connection = http.client.HTTPConnection("localhost")
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(30)
            connection.sock.connect(str(self.socket))
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, data, {"Content-Type": "application/json"} | dict(headers))
        return connection

    def fetch(self, method, path, body=None, headers=(), tcp=False):
        """The response, with its body in `.text` and, if that is JSON, in `.json`."""
        connection = self.send(method, path, body, headers, tcp)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        if "json" in response.headers.get("Content-Type", ""):
            response.json = json.loads(response.text)
        return response


@contextmanager
def running_daemon(load=load_any, *, wait=True, engine_options=None, **flags):
    """Serve `load`'s model with these settings, by default on MTPLX_HOME's socket."""
    settings, telemetry = load_settings(**flags), Telemetry()
    if "models" not in flags and settings.models == "auto":  # or the user's downloads would show
        settings = settings.model_copy(update={"models": None})
    engine = create_engine(settings, telemetry, load=load, **(engine_options or {}))
    daemon = Daemon(settings, engine, telemetry)
    try:
        with listen(settings) as listeners, serving_on_a_thread(daemon, listeners) as server:
            running = Running(daemon, listeners.unix.path, listeners.url, server)
            if wait:
                wait_until(lambda: daemon.chat or running.error, seconds=240)
                if running.error:
                    raise running.error
            yield running
    finally:
        daemon.models.stop(10)
        engine.stop()


class Gate:
    """As a scripted model's `before_pass`, lets only so many passes run."""

    def __init__(self, allowed=0):
        self.passes = []
        self.allowed = allowed

    def __call__(self, tokens):
        self.passes.append(tokens)
        wait_until(lambda: len(self.passes) <= self.allowed)

    def wait_until_held(self):
        wait_until(lambda: len(self.passes) > self.allowed)

    def open(self):
        self.allowed = float("inf")
