"""The blocking client. It uses no event loop, so it works in threads and notebooks alike."""

import json
import os
import socket
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any, Self, cast
from urllib.parse import urlsplit

from mtplxd.client import wire
from mtplxd.schema import routes
from mtplxd.schema.controls import AppliedSettings, DefaultModel, ModelControls
from mtplxd.schema.events import EVENT, Event
from mtplxd.schema.replies import ChatChunk, ChatCompletion, Completion, ModelList
from mtplxd.schema.stats import Health, Stats


class MTPLXClient:
    """Talks to the daemon on its socket, or at `url`. Each call has its own connection.

    `timeout` is the longest silence to wait through; by default a completion has no limit.
    """

    def __init__(
        self,
        socket: str | os.PathLike[str] | None = None,
        *,
        url: str | None = None,
        api_key: str | None = None,
        timeout: float | None = None,
    ) -> None:
        self._endpoint = wire.Endpoint(socket, url, api_key, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """No connection outlives its call, so there is nothing to close."""

    @property
    def address(self) -> str:
        return str(self._endpoint)

    def chat_completion(self, messages: wire.Messages, **fields: Any) -> ChatCompletion:
        """A whole reply. `fields` are the request's, such as max_tokens or draft_block_size."""
        body = wire.whole({"messages": messages, **fields})
        return cast(ChatCompletion, self._json("POST", routes.CHAT, body))

    def stream_chat_completion(
        self, messages: wire.Messages, **fields: Any
    ) -> Generator[ChatChunk, None, None]:
        """Chunks of a reply; the last has the usage. Closing the generator cancels the reply."""
        return self._stream("POST", routes.CHAT, wire.streamed({"messages": messages, **fields}))

    def completion(self, prompt: str | list[int], **fields: Any) -> Completion:
        body = wire.whole({"prompt": prompt, **fields})
        return cast(Completion, self._json("POST", routes.COMPLETIONS, body))

    def stream_completion(
        self, prompt: str | list[int], **fields: Any
    ) -> Generator[Completion, None, None]:
        return self._stream("POST", routes.COMPLETIONS, wire.streamed({"prompt": prompt, **fields}))

    def models(self) -> ModelList:
        return cast(ModelList, self._json("GET", routes.MODELS))

    def model_controls(self, model: str | None = None) -> ModelControls:
        return ModelControls.model_validate(self._json("GET", wire.about(routes.CONTROLS, model)))

    def use(self, model: str) -> DefaultModel:
        """Load a downloaded model and make it the default. Only on the socket."""
        reply = self._json("POST", routes.DEFAULT_MODEL, {"model": model})
        return DefaultModel.model_validate(reply)

    def settings(self) -> AppliedSettings:
        return AppliedSettings.model_validate(self._json("GET", routes.SETTINGS))

    def update_settings(self, **changes: Any) -> AppliedSettings:
        """Apply all of the changes or none. None undoes an earlier live change."""
        return AppliedSettings.model_validate(self._json("PATCH", routes.SETTINGS, changes))

    def health(self) -> Health:
        return Health.model_validate(self._json("GET", routes.HEALTH))

    def stats(self, model: str | None = None) -> Stats:
        return Stats.model_validate(self._json("GET", wire.about(routes.STATS, model)))

    def events(self, model: str | None = None) -> Generator[Event, None, None]:
        """Events as they happen, until the daemon stops."""
        with closing(self._stream("GET", wire.about(routes.EVENTS, model))) as stream:
            yield from map(EVENT.validate_python, stream)

    def _json(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> Any:
        with self._request(method, path, body) as response:
            return json.loads(response.read())

    def _stream(
        self, method: str, path: str, body: Mapping[str, Any] | None = None
    ) -> Generator[Any, None, None]:
        with self._request(method, path, body) as response:
            for line in response:
                if line.startswith(wire.END_OF_STREAM):
                    return
                if (data := wire.event_data(line)) is not None:
                    yield data
        raise self._endpoint.lost()

    @contextmanager
    def _request(
        self, method: str, path: str, body: Mapping[str, Any] | None
    ) -> Iterator[HTTPResponse]:
        endpoint = self._endpoint
        url = urlsplit(endpoint.url)
        kind = HTTPSConnection if url.scheme == "https" else HTTPConnection
        with closing(kind(url.netloc, timeout=endpoint.timeout(path))) as connection:
            self._connect(connection)
            try:
                connection.request(method, url.path + path, wire.encode(body), endpoint.headers)
                with connection.getresponse() as response:
                    endpoint.check_version(path, response.headers)
                    if wire.is_refusal(path, response.status):
                        raise wire.refusal(response.status, response.read())
                    yield response
            except (OSError, HTTPException) as error:
                raise endpoint.lost(error) from error

    def _connect(self, connection: HTTPConnection) -> None:
        try:
            if self._endpoint.socket is None:
                connection.connect()
            else:
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.settimeout(connection.timeout)
                _connect_when_there_is_room(connection.sock, str(self._endpoint.socket))
        except OSError as error:
            raise self._endpoint.unreachable(error) from error


def _connect_when_there_is_room(peer: socket.socket, path: str) -> None:
    """With a timeout set, a Unix socket whose backlog is full fails at once."""
    deadline = time.monotonic() + (peer.gettimeout() or 0)
    while True:
        try:
            return peer.connect(path)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise TimeoutError from None
            time.sleep(0.01)
